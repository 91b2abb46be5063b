"""Train a byte-level language model, with weights, gradients and the step on the device."""

import argparse
import sys
import time

import corpus
import numpy as np
from byte_model import CONTEXT, ByteModel

import clopt
from clopt import schedules

BATCH = 256


def train(training, held_out, steps):
    model, rng, start = ByteModel(), np.random.default_rng(0), time.perf_counter()
    lr = schedules.warmup(schedules.cosine(1e-2, steps), steps // 50)
    optimizer = clopt.AdamW(model.params, lr, weight_decay=0.1, max_grad_norm=1.0)
    held_out = corpus.batch(held_out, 8192, rng)
    print(f"{len(training):,} bytes of text, on {model.queue.device.name}\n")
    print(" step    loss  held out  grad norm  seconds")
    for step in range(1, steps + 1):
        windows = corpus.batch(training, BATCH, rng)
        logits = model.forward(windows[:, :-1])
        loss = clopt.cross_entropy(logits, windows[:, -1].astype(np.int32), grad=logits)
        model.backward(logits)
        result = optimizer.step(model.grads, zero_grads=True)
        if step == 1 or step % max(steps // 10, 1) == 0:  # Only reading a number waits.
            figures = f"{loss:7.3f} {model.loss(held_out):9.3f} {result.grad_norm:10.3f}"
            print(f"{step:5} {figures} {time.perf_counter() - start:8.1f}", flush=True)
    return model.sample(training[0, :CONTEXT], 400, rng)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="any text; default: Python's language reference")
    parser.add_argument("--encoding", help="default: Unicode is recognized, the rest is Latin-1")
    parser.add_argument("--steps", type=int, help="default: up to 6000, fewer for a short text")
    arguments = parser.parse_args()
    try:
        training, held_out = corpus.split(
            corpus.read(arguments.file, arguments.encoding), CONTEXT + 1
        )
        steps = arguments.steps or min(6000, 20 + 5 * len(training) // BATCH)
        sample = train(training, held_out, steps).decode(errors="replace")
    except (OSError, LookupError, ValueError, clopt.Error) as error:
        sys.exit(f"train_text: {error}")
    sys.stdout.reconfigure(errors="replace")
    print("\nA sample:\n" + "".join(c if c.isprintable() or c == "\n" else " " for c in sample))


if __name__ == "__main__":
    main()
