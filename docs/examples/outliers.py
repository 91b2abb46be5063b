"""Fit a linear model in which some gradients are far larger than their neighbours.

It prints each state_dtype's excess loss. Real language models have such features.
"""

import argparse

import numpy as np

import clopt

STEPS, FEATURES, OUTPUTS, BATCH = 1500, 256, 16, 64


def excess_loss(name, state_dtype, larger=1, decades=0, seed=0, lr=1e-3, **options):
    """One feature in 32 is `larger`, and each gradient has a factor within so many `decades`."""
    rng, shape = np.random.default_rng(seed), (OUTPUTS, FEATURES)
    scale = np.resize(np.float32([larger] + [1] * 31), FEATURES)
    factors = 10 ** (decades * rng.random(shape, "f"))
    right, weight = 0.1 * rng.standard_normal(shape, "f") / scale, np.zeros(shape, "f")
    optimizer = getattr(clopt, name)([weight], lr, state_dtype=state_dtype, **options)
    for step in range(STEPS):
        x = rng.standard_normal((BATCH, FEATURES), "f") * scale
        error = x @ (weight - right).T + 0.1 * rng.standard_normal((BATCH, OUTPUTS), "f")
        optimizer.lr = lr * (1 - step / STEPS) ** 2
        optimizer.step([error.T @ x / BATCH * factors])
    return float(np.square((weight - right) * scale).sum(1).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizer", nargs="?", default="Adam")
    name, forms = parser.parse_args().optimizer, (None, "int8", "int4")
    cases = [*({"larger": x} for x in (1, 10, 100, 1000)), *({"decades": x} for x in (2, 4, 6))]
    print(f"{'':18}", *(f"{form or 'float32':>8}" for form in forms))
    for case in cases:
        means = (np.mean([excess_loss(name, f, seed=s, **case) for s in range(3)]) for f in forms)
        print(f"{case!s:18}", *(f"{mean:8.4f}" for mean in means))
