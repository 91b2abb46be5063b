"""Micro-batches of different sizes that add up to exactly one large batch.

Averaging each micro-batch's mean would weigh a row of a small one more than a row of a large
one. So sum the losses, and divide once, by the number of rows, as the step reads the gradients.
"""

import corpus
import numpy as np
from byte_model import CONTEXT, ByteModel

import clopt


def step(micro_batches):
    model = ByteModel()
    totals = clopt.zeros_like(model.params)
    for windows in micro_batches:
        logits = model.forward(windows[:, :-1])
        clopt.cross_entropy(logits, windows[:, -1].astype(np.int32), grad=logits, reduction="sum")
        model.backward(logits)
        clopt.accumulate(totals, model.grads)
        clopt.zero_grads(model.grads)
    rows = sum(map(len, micro_batches))
    optimizer = clopt.SGD(model.params, 1.0, max_grad_norm=1.0)
    result = optimizer.step(totals, grad_scale=1 / rows, zero_grads=True)
    print(
        f"{[len(windows) for windows in micro_batches]} rows: gradient norm {result.grad_norm:.5f}"
    )
    return np.concatenate([weight.get().ravel() for weight in model.params.values()])


windows = corpus.batch(corpus.split(corpus.read(), CONTEXT + 1)[0], 256, np.random.default_rng(0))
difference = np.abs(step([windows]) - step(np.split(windows, [3, 60]))).max()
print(f"greatest difference in a weight: {difference:.1e}")
