import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, device, host, normal

import clopt

SHAPE = (301, 70)
LOSSES = {
    "mse_loss": ({}, F.mse_loss),
    "half_squared_error": ({}, lambda *pair, reduction: F.mse_loss(*pair, reduction=reduction) / 2),
    "l1_loss": ({}, F.l1_loss),
    "huber_loss": ({"delta": 0.7}, F.huber_loss),
    "bce_with_logits": ({"pos_weight": 2.5}, F.binary_cross_entropy_with_logits),
}


def check(name, reduction, dtype="float32", place=clopt.to_device, tolerance=2e-6, **changes):
    options, function = LOSSES[name][0] | changes, LOSSES[name][1]
    pred, upstream = normal([SHAPE] * 2, 0, dtype, scale=3)
    target = np.asfortranarray(np.random.default_rng(1).random(SHAPE).astype(dtype))
    pred[0, :3] = [target[0, 0], 90, -90]
    x, factor = torch.tensor(host(pred), requires_grad=True), 100.0
    theirs = {k: torch.tensor(v).double() if k == "pos_weight" else v for k, v in options.items()}
    loss = function(x, torch.tensor(host(target)), reduction=reduction, **theirs)
    (loss * (torch.tensor(host(upstream)) if reduction == "none" else factor)).sum().backward()
    ours = {k: place(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    scale, grad = place(upstream) if reduction == "none" else factor, place(pred)
    got = getattr(clopt, name)(
        grad, place(target), grad=grad, reduction=reduction, grad_scale=scale, **ours
    )
    assert reduction != "none" or type(got) is type(grad)
    np.testing.assert_allclose(host(got) if loss.ndim else float(got), loss.detach(), 2e-6, 1e-7)
    np.testing.assert_allclose(host(grad), x.grad, tolerance, tolerance * x.grad.abs().max().item())


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_matches_torch(shape, name, reduction):
    check(name, reduction)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_dtypes(dtype):
    check("bce_with_logits", "mean", dtype, tolerance=1e-12 if dtype == "float64" else 4e-3)


@pytest.mark.core
def test_numpy_arrays_and_a_weight_for_each_class(host_memory):
    weights = np.linspace(0, 3, 2 * SHAPE[1], dtype=np.float32)[::2]
    check("bce_with_logits", "none", place=lambda array: array, pos_weight=weights)


def test_a_weight_for_each_row_on_the_device():
    check("bce_with_logits", "sum", pos_weight=np.linspace(0, 3, SHAPE[0], dtype="f")[:, None])


def test_infinite_logits_that_are_right_cost_nothing():
    pred = device([np.inf, -np.inf])
    assert float(clopt.bce_with_logits(pred, device([1, 0]), grad=pred)) == 0
    assert not host(pred).any()


def test_bad_input():
    pred = device(np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"target has shape \(3,\)"):
        clopt.mse_loss(pred, device([1, 2, 3]))
    with pytest.raises(ValueError, match="delta"):
        clopt.huber_loss(pred, pred, delta=0)
    with pytest.raises(ValueError, match="pos_weight"):
        clopt.bce_with_logits(pred, pred, pos_weight=device([1, 2]))
    with pytest.raises(TypeError, match="pred is a list"):
        clopt.l1_loss([1.0], pred)
    assert float(clopt.l1_loss(device([]), device([]))) == 0
