"""torch's tensors by address: one launch a pass, and cheap checks that still miss nothing."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
import torch
from support import counted, python
from torch.testing._internal.two_tensor import TwoTensor

import clopt
import clopt.torch
from clopt._devices import choice
from clopt._devices.opencl import OpenCLDevice, device_of
from clopt.torch import _views

WAYS = {"by-address": {}, "offload": {"offload": True}}


@pytest.fixture
def direct(shape):
    """A queue in each launch shape, whose kernels take the host's addresses."""
    queue = cl.CommandQueue((host := choice.host_queue()).context, host.device)
    if not device_of(host).profile.uses_host_memory:
        pytest.skip("needs a CPU runtime that takes addresses")
    device_of(queue, replace(device_of(shape).profile, uses_host_memory=True))
    return queue


def steady(**options):
    """An optimizer that has come to trust what it sees."""
    params = [torch.zeros(2, 2, requires_grad=True) for _ in range(2)]
    optimizer = clopt.torch.SGD(params, 1.0, **options)
    for _ in range(3):
        for param in params:
            param.grad = torch.zeros(2, 2)
        optimizer.step()
    return params, optimizer


@pytest.mark.core
@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_one_launch_a_pass_and_addresses_sent_when_they_change(direct, monkeypatch, kind):
    launches = counted(monkeypatch, cl, "enqueue_nd_range_kernel")
    params = [torch.zeros(k % 70) for k in range(1, 301) if k % 70]
    sets = [[torch.full_like(p, value) for p in params] for value in (1, 2)]
    if kind == "torch":
        optimizer = clopt.torch.SGD(params, 1.0, max_grad_norm=1e9, queue=direct)
    else:
        optimizer = clopt.SGD([p.numpy() for p in params], 1.0, max_grad_norm=1e9, queue=direct)

    def step(grads):
        if kind == "numpy":
            return optimizer.step([grad.numpy() for grad in grads])
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.detach()
        return optimizer.step()

    step(sets[0])
    uploads, described = (
        counted(monkeypatch, OpenCLDevice, "upload"),
        counted(monkeypatch, _views, "layout"),
    )
    for grads, sent in ((sets[0], 0), (sets[1], 1), (sets[1], 1), (sets[0], 2)):
        step(grads)
        assert len(uploads) == sent
    assert [call[1].function_name for call in launches] == [
        "norm",
        "total",
        "advance",
        "update",
    ] * 5
    assert not described
    assert torch.cat(params).unique().tolist() == [-7]


VALUES = torch.arange(4.0).view(2, 2) + 1
ODD_GRADIENTS = {
    "transposed": lambda: VALUES.t().contiguous().t(),
    "with gaps": lambda: VALUES.repeat_interleave(3, 1)[:, ::3],
    "broadcast": lambda: VALUES[0].expand(2, 2),
    "negated lazily": lambda: VALUES._neg_view(),
    "unaligned": lambda: (
        torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).view(2, 2).copy_(VALUES)
    ),
    "zeros with no memory": lambda: torch._efficientzerotensor(2, 2),
    "absent": lambda: None,
}


@pytest.mark.parametrize("name", ODD_GRADIENTS)
def test_a_gradient_unlike_the_last(direct, name):
    (first, second), optimizer = steady(queue=direct)
    first.grad = second.grad = grad = ODD_GRADIENTS[name]()
    optimizer.step()
    first.grad, second.grad = VALUES.clone(), ODD_GRADIENTS[name]()
    optimizer.step()
    moved = torch.zeros(2, 2) if grad is None else torch.zeros(2, 2) - grad
    assert (first.tolist(), second.tolist()) == ((moved - VALUES).tolist(), (2 * moved).tolist())


def test_a_gradient_that_is_another_weight_is_read_before_that_moves(direct):
    (first, second), optimizer = steady(queue=direct)
    first.data += 1
    second.data += 5
    first.grad, second.grad = second.detach(), first.detach()
    optimizer.step()
    assert (first.unique().item(), second.unique().item()) == (-4, 4)


@pytest.mark.parametrize("way", WAYS)
def test_the_gradient_of_a_flat_function_is_zeros(way):
    optimizer = clopt.torch.AdamW([p := torch.ones(3, requires_grad=True)], 1.0, **WAYS[way])
    for _ in range(2):
        optimizer.zero_grad()
        torch.sgn(p).sum().backward()
        optimizer.step()
    assert (p.tolist(), optimizer.steps) == (pytest.approx([0.99**2] * 3), 2)


def freed(offset):
    tensor = torch.ones(offset + 4)[offset:].view(2, 2)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "hollow", [lambda: freed(0), lambda: freed(2**18), lambda: TwoTensor(VALUES, VALUES)]
)
def test_tensors_without_memory_are_refused(way, hollow):
    with pytest.raises(ValueError, match=r"params\[0\] has no memory"):
        clopt.torch.SGD([hollow()], **WAYS[way])
    (first, second), optimizer = steady(**WAYS[way])
    first.grad, second.grad = VALUES, hollow()
    with pytest.raises(ValueError, match=r"grads\[1\] has no memory"):
        optimizer.step()
    second.grad = VALUES
    second.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"params\[1\] has no memory"):
        optimizer.step()
    assert not first.any()


def test_a_gradient_that_has_changed_its_shape_is_refused():
    (first, _), optimizer = steady()
    first.grad.data = first.grad.view(4)
    with pytest.raises(ValueError, match=r"grads\[0\] has shape"):
        optimizer.step()


HOLDS = {
    "the state": lambda optimizer, p: (optimizer.state, lambda held: held[p]["momentum_buffer"]),
    "an entry": lambda optimizer, p: (optimizer.state[p], lambda held: held["momentum_buffer"]),
    "a tensor": lambda optimizer, p: (optimizer.state[p]["momentum_buffer"], lambda held: held),
    "a state dict": lambda optimizer, _: (
        optimizer.state_dict(),
        lambda held: held["state"][0]["momentum_buffer"],
    ),
    "nothing": lambda optimizer, p: (None, lambda _: optimizer.state[p]["momentum_buffer"]),
}


@pytest.mark.parametrize("what", HOLDS)
def test_an_edit_is_followed_through_a_reference_that_was_kept(what):
    (first, _), optimizer = steady(momentum=0.5)
    held, tensor_in = HOLDS[what](optimizer, first)
    for _ in range(3):
        optimizer.step()
    tensor_in(held).data = VALUES.clone()
    optimizer.step()
    assert first.equal(-VALUES / 2)


def test_offload_needs_a_cpu_driver_or_a_named_device(monkeypatch):
    class Gpu:
        type, name = cl.device_type.GPU, "Only GPU"

    named = choice.host_queue()
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    monkeypatch.setattr(choice, "_host_queue", lambda: type("Queue", (), {"device": Gpu}))
    with pytest.raises(clopt.DeviceError, match=r"would sit on Only GPU.*queue="):
        steady(offload=True)
    assert steady(offload=True, queue=named)[1].steps == 3


WITHOUT_DISTRIBUTED = """
import sys, torch, torch._dynamo
for name in [name for name in sys.modules if name.startswith("torch.distributed")]:
    sys.modules[name] = None
sys.modules["torch.distributed.tensor"] = None
import clopt.torch
optimizer = clopt.torch.SGD([p := torch.zeros(1)], 2.0, momentum=0.5, max_grad_norm=9)
p.grad = torch.ones(1)
optimizer.step()
optimizer.load_state_dict(optimizer.state_dict())
print(p.item())
"""


def test_a_torch_that_was_built_without_distributed():
    assert python("-c", WITHOUT_DISTRIBUTED).stdout.strip() == "-2.0"


def test_a_process_group_is_one():
    with pytest.raises(TypeError, match="process_group must be"):
        steady(process_group=np.arange(2))
