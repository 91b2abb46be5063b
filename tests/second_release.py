"""The runs with which commit cde6b84 wrote tests/fixtures/cde6b84. Never write those again.

Each saved after five steps. `later` in its file holds the weights after three more.
"""

import torch
from support import ROOT, THREE_BYTES, normal
from tinygrad import Tensor

import clopt
import clopt.tinygrad
import clopt.torch

FIXTURES = ROOT / "tests" / "fixtures" / "cde6b84"
SHAPES = [(6, 10), (70,), (4, 3, 5)]

# The optimizer, the weights' dtype, and the keywords.
RUNS = {
    "float32": ("AdamW", "float32", {"lr": 0.05}),
    "int4": ("AdamW", "bfloat16", {"lr": 0.05, **THREE_BYTES}),
    "adamax-int4": ("Adamax", "float32", {"lr": 0.05, "state_dtype": "int4"}),
    "muon": ("Muon", "float32", {"lr": 0.05}),
    "prodigy": ("Prodigy", "float32", {"d0": 0.01}),
    "adopt": ("ADOPT", "float32", {"lr": 0.05, "caution": True}),
}


def gradients(step):
    """They share a direction, without which Prodigy's estimate would not grow."""
    return [a + b for a, b in zip(normal(SHAPES, 1), normal(SHAPES, 2 + step), strict=True)]


def core_run(name, weights=None, **more):
    kind, dtype, options = RUNS[name]
    params = [w.astype(dtype) for w in weights or normal(SHAPES)]
    return params, getattr(clopt, kind)(params, **options | more)


def core_steps(optimizer, steps):
    for step in steps:
        optimizer.step(gradients(step))


def torch_run(name, **more):
    kind, dtype, options = RUNS[name]
    model = torch.nn.ParameterList(map(torch.tensor, normal(SHAPES))).to(getattr(torch, dtype))
    return model, getattr(clopt.torch, kind)(model.named_parameters(), **options | more)


def torch_steps(model, optimizer, steps):
    for step in steps:
        for param, grad in zip(model, gradients(step), strict=True):
            param.grad = torch.tensor(grad).to(param.dtype)
        optimizer.step()


def tinygrad_run(name, **more):
    kind, dtype, options = RUNS[name]
    params = [Tensor(w).cast(dtype) for w in normal(SHAPES)]
    return getattr(clopt.tinygrad, kind)(params, **options | more)


def tinygrad_steps(optimizer, steps):
    for step in steps:
        for param, grad in zip(optimizer.params, gradients(step), strict=True):
            param.grad = Tensor(grad)
        optimizer.step()
