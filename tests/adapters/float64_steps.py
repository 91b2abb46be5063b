"""A few steps through clopt.torch against float64, for each route from OpenCL C to a card."""

import numpy as np
import pytest
import table
import torch
from support import FORMATS, THREE_BYTES

import clopt.torch

SHAPES = [(3, 5), (2100,), (), (9, 20)]
STORED = FORMATS | {"bfloat16-16-int4": ("bfloat16", THREE_BYTES)}


def tensors(arrays, dtype, device="cpu"):
    return [x if x is None else torch.tensor(np.float64(x)).to(device, dtype) for x in arrays]


def trained(name, options, dtype="float32", device="cpu"):
    """The weights after the steps that `table.reference` takes."""
    kind, lr = getattr(torch, dtype), options["lr"]
    params = tensors(table.weights(SHAPES, dtype), kind, device)
    optimizer = getattr(clopt.torch, name)([p.requires_grad_() for p in params], **options)
    for step in range(table.STEPS):
        grads = tensors(table.gradients(step, SHAPES, dtype), kind, device)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.lr = table.rate(lr, step)
        optimizer.step()
    return [p.detach().cpu().double().numpy() for p in params]


def error_of(got, wanted, dtype="float32"):
    """As a share of the distance that the weights should have moved."""
    got, wanted, start = (
        np.concatenate([np.float64(x).ravel() for x in each])
        for each in (got, wanted, table.weights(SHAPES, dtype))
    )
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted - start)


@pytest.fixture
def few_steps(monkeypatch):
    monkeypatch.setattr(table, "STEPS", 4)


def check_optimizer(name, device="cpu"):
    options = table.options_of(name)
    most = 0.03 if name == "Muon" else 1e-4  # On most cards, its products are in bfloat16.
    got = trained(name, options, device=device)
    assert error_of(got, table.reference(name, options, SHAPES)) < most


def check_format_with_clipping(format_name, device="cpu"):
    (dtype, storage), options = STORED[format_name], {"lr": 0.5, "weight_decay": 0.1}
    got = trained("AdamW", options | storage | {"max_grad_norm": 1}, dtype, device)
    wanted = table.reference("AdamW", options, SHAPES, dtype, max_norm=1)
    by_state = {"bfloat16": 0.005, "int8": 0.02, "int4": 0.2}.get(storage.get("state_dtype"), 0)
    by_weights = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 0.01}[dtype]
    assert error_of(got, wanted, dtype) < by_state + by_weights
