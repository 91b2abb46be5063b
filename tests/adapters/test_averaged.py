"""The weights hold their average for a while, through every interface."""

from functools import partial

import numpy as np
import pytest
import torch
from streams import stream  # noqa: F401
from support import BF16, _on_host, normal
from tinygrad import Context, Tensor

import clopt
import clopt.tinygrad
import clopt.torch
from clopt._tinygrad import drivers

# ruff: noqa: F811

OPTIONS = {"lr": 1.0, "ema_decay": 0.75}
START = normal([(3, 5), (7,)])


def check(optimizer, step, read, tolerance=1e-6):
    """Only the first weight is stepped, with a gradient of ones."""
    step()
    before = read()
    with pytest.raises(KeyError), optimizer.averaged():
        np.testing.assert_allclose(read()[0], START[0] - 0.25, atol=tolerance)
        np.testing.assert_array_equal(read()[1], before[1])
        load = partial(optimizer.load_state_dict, optimizer.state_dict())
        for refused in (step, load, optimizer.averaged().__enter__):
            with pytest.raises(clopt.Error, match="hold their average"):
                refused()
        np.testing.assert_allclose(read()[0], START[0] - 0.25, atol=tolerance)
        raise KeyError
    np.testing.assert_equal(read(), before)
    step()
    np.testing.assert_allclose(read()[0], START[0] - 2, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("place", [list, clopt.to_device])
def test_arrays(host_memory, place, dtype):
    weights = place([np.asfortranarray(w.astype(dtype)).copy("F") for w in START])
    optimizer = clopt.SGD(weights, **OPTIONS)
    check(
        optimizer,
        lambda: optimizer.step([np.ones((3, 5), dtype), None]),
        lambda: [_on_host(w).astype(float) for w in weights],
        1e-6 if dtype == np.float32 else 0.03,
    )


def check_torch(device, **options):
    weights = [torch.tensor(w, device=device, requires_grad=True) for w in START]
    optimizer = clopt.torch.SGD(weights, **OPTIONS, **options)
    weights[0].grad = torch.ones_like(weights[0])
    check(optimizer, optimizer.step, lambda: [np.array(w.tolist()) for w in weights])


@pytest.mark.parametrize("offload", [False, True])
def test_torch(offload):
    check_torch("cpu", offload=offload)


def test_torch_on_a_stream(stream):
    check_torch(stream.device)


def test_tinygrad():
    drivers.offer(clopt.default_queue())
    weights = [Tensor(w, device="CL") for w in START]
    optimizer = clopt.tinygrad.SGD(weights, **OPTIONS)
    weights[0].grad = Tensor(np.ones((3, 5), np.float32), device="CL").realize()
    with Context(TRAINING=1):
        check(optimizer, optimizer.step, lambda: [w.numpy() for w in weights])


def test_without_an_average():
    with pytest.raises(ValueError, match="ema_decay"), clopt.SGD([np.ones(1)]).averaged():
        pass
