"""Train the demo's model in float32, in plain bfloat16 and in 7 bytes, and draw the curves."""

import argparse

import corpus
import numpy as np
from byte_model import CONTEXT, ByteModel, initial_weights
from matplotlib import rc_context
from matplotlib.figure import Figure

import clopt
from clopt import schedules

FORMS = {
    "float32, 16 bytes": ("float32", {}),
    "plain bfloat16, 8 bytes": ("bfloat16", {"master_bits": 16, "state_dtype": "bfloat16"}),
    "24 bits and int8 state, 7 bytes": ("bfloat16", {"master_bits": 24, "state_dtype": "int8"}),
}


def curve(dtype, options, steps, lr):
    """The held-out loss at 20 points."""
    training, held_out = corpus.split(corpus.read(), CONTEXT + 1)
    model, rng, losses = ByteModel(), np.random.default_rng(0), {}
    held_out = corpus.batch(held_out, 8192, rng)
    params = clopt.to_device({name: w.astype(dtype) for name, w in initial_weights().items()})
    grads = clopt.zeros_like(params)
    optimizer = clopt.AdamW(params, schedules.cosine(lr, steps), weight_decay=0.1, **options)
    for step in range(1, steps + 1):
        # The model's kernels know only float32, so weights and gradients are converted around them.
        clopt.zero_grads(model.params | {f"d_{name}": g for name, g in model.grads.items()})
        clopt.accumulate(model.params, params)
        windows = corpus.batch(training, 256, rng)
        logits = model.forward(windows[:, :-1])
        clopt.cross_entropy(logits, windows[:, -1].astype(np.int32), grad=logits)
        model.backward(logits)
        clopt.accumulate(grads, model.grads)
        optimizer.step(grads, zero_grads=True)
        if step % max(steps // 20, 1) == 0:
            losses[step] = float(model.loss(held_out))
    return losses


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=4000)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--plot", default="precision.svg")
arguments = parser.parse_args()

figure = Figure(figsize=(6.4, 3.6), layout="constrained")
axes = figure.subplots()
for (name, form), style in zip(FORMS.items(), ("-", "-", "--"), strict=True):
    losses = curve(*form, arguments.steps, arguments.lr)
    axes.plot(list(losses), list(losses.values()), style, label=name)
    print(f"{name}: held-out loss {list(losses.values())[-1]:.4f}", flush=True)
axes.set(xlabel="step", ylabel="held-out loss, nats a byte")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
with rc_context({"svg.fonttype": "none"}):
    figure.savefig(arguments.plot)
