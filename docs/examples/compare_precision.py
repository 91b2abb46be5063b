"""Train one model in several forms of storage, and compare the held-out losses."""

import argparse
import statistics
from functools import partial

import corpus
import numpy as np
from byte_model import CONTEXT, ByteModel, initial_weights
from matplotlib import rc_context
from matplotlib.figure import Figure

import clopt
from clopt import schedules

RANDOM = {"master_bits": 16, "stochastic_rounding": True}
FORMS = {
    "float32": ("float32", {}),
    "float32-bfloat16": ("float32", {"state_dtype": "bfloat16"}),
    "float32-int8": ("float32", {"state_dtype": "int8"}),
    "float32-int4": ("float32", {"state_dtype": "int4"}),
    "14-byte": ("bfloat16", {}),
    "14-byte-float16": ("float16", {}),  # with a LossScaler
    "10-byte": ("bfloat16", {"state_dtype": "bfloat16"}),
    "9-byte": ("bfloat16", {"master_bits": 24, "state_dtype": "float16"}),
    "plain-bfloat16": ("bfloat16", {"master_bits": 16, "state_dtype": "bfloat16"}),
    "7-byte": ("bfloat16", {"master_bits": 24, "state_dtype": "int8"}),
    "6-byte": ("bfloat16", RANDOM | {"state_dtype": "int8"}),
    "3-byte": ("bfloat16", RANDOM | {"state_dtype": "int4"}),  # with gradient release, else 5
}


def demo(dtype, options, seed, steps, lr):
    """The held-out loss at 20 points."""
    steps = steps or 4000
    training, held_out = corpus.split(corpus.read(), CONTEXT + 1)
    model, rng, losses = ByteModel(), np.random.default_rng(seed), {}
    held_out = corpus.batch(held_out, 8192, rng)
    params = clopt.to_device({name: w.astype(dtype) for name, w in initial_weights(seed).items()})
    grads = clopt.zeros_like(params)
    scaler = clopt.LossScaler() if dtype == "float16" else None
    optimizer = clopt.AdamW(
        params, schedules.cosine(lr, steps), weight_decay=0.1, scaler=scaler, seed=seed, **options
    )
    for step in range(1, steps + 1):
        # The model's kernels know only float32, so weights and gradients are converted around them.
        clopt.zero_grads(model.params | {f"d_{name}": g for name, g in model.grads.items()})
        clopt.accumulate(model.params, params)
        windows = corpus.batch(training, 256, rng)
        logits = model.forward(windows[:, :-1])
        clopt.cross_entropy(logits, windows[:, -1].astype(np.int32), grad=logits, scaler=scaler)
        model.backward(logits)
        clopt.accumulate(grads, model.grads)
        optimizer.step(grads, zero_grads=True)
        if step % max(steps // 20, 1) == 0:
            losses[step] = float(model.loss(held_out))
    return losses


def distilgpt2(dtype, options, seed, steps, _):
    """The held-out loss before and after."""
    import torch
    from finetune import Float32Products, finetune

    from clopt.torch import AdamW

    extra = {"scaler": clopt.LossScaler()} if dtype == "float16" else {"gradient_release": True}
    kind, steps = partial(AdamW, seed=seed, **extra, **options), steps or 50
    with Float32Products():
        before, after, _ = finetune(kind, getattr(torch, dtype), steps, seed)
    return {0: before, steps: after}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "forms",
    nargs="*",
    default=["float32", "plain-bfloat16", "7-byte", "3-byte"],
    help=f"all, or some of {', '.join(FORMS)}",
)
parser.add_argument("--distilgpt2", action="store_true", help="and not the demo's model")
parser.add_argument("--seeds", type=int, default=1)
parser.add_argument("--steps", type=int, help="default: 4000, and 50 for distilgpt2")
parser.add_argument("--lr", type=float, default=1e-3, help="the demo's")
parser.add_argument("--plot", default="precision.svg", help="for the first seed's curves")
arguments = parser.parse_args()

train = distilgpt2 if arguments.distilgpt2 else demo
figure = Figure(figsize=(6.4, 3.6), layout="constrained")
axes = figure.subplots()
for k, name in enumerate(FORMS if arguments.forms == ["all"] else arguments.forms):
    curves = [
        train(*FORMS[name], seed, arguments.steps, arguments.lr) for seed in range(arguments.seeds)
    ]
    axes.plot(list(curves[0]), list(curves[0].values()), "-" if k < 2 else "--", label=name)
    last = [curve[max(curve)] for curve in curves]
    each = " ".join(f"{loss:.4f}" for loss in last)
    print(f"{name}: by seed {each}; held-out loss {statistics.mean(last):.4f}", flush=True)
axes.set(xlabel="step", ylabel="held-out loss")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
with rc_context({"svg.fonttype": "none"}):
    figure.savefig(arguments.plot)
