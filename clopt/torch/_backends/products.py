"""torch's own batched matrix products, as commands of a plan."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from clopt._devices.device import Buffer, Device, Outcome
from clopt._devices.opencl import OpenCLDevice
from clopt._devices.profile import Profile
from clopt._dtypes import BFLOAT16, FLOAT32, DType
from clopt._launch.plan import Plan
from clopt._ops.products import Buffers, Products, Stack
from clopt.torch import _views as views
from clopt.torch._backends.vendors import VENDORS


class TorchProducts(Products):
    """For a card's stream, or a CPU that works on the host's memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def dtype(self, profile: Profile, wide: DType) -> DType:
        return BFLOAT16 if wide == FLOAT32 and _has_bfloat16(self._device) else wide

    def allocate(self, device: Device, nbytes: int) -> Buffer:
        if isinstance(device, OpenCLDevice):
            return device.wrap(torch.zeros(nbytes, dtype=torch.uint8, device="cpu").numpy())
        return device.zeros(nbytes)

    def add(
        self, plan: Plan, stacks: Sequence[Stack], buffers: Buffers, coefficients: Sequence[float]
    ) -> None:
        device, kind = plan.device, views.TORCH_DTYPES[buffers.dtype]
        memory = [_bytes(buffer).view(kind) for buffer in buffers[1:]]
        for count, length, width, tall_at, square_at in stacks:
            source, target = (
                each[tall_at:][: count * length * width].view(count, length, width)
                for each in memory[:2]
            )
            gram, polynomial = (
                each[square_at:][: count * width**2].view(count, width, width)
                for each in memory[2:]
            )
            iterate = partial(_iterate, source, target, gram, polynomial, coefficients)
            plan.commands.append(partial(_in_turn, device, iterate))


def _bytes(buffer: Any) -> torch.Tensor:
    return buffer.owner if hasattr(buffer, "owner") else torch.from_numpy(buffer.hostbuf)


def _in_turn(device: Device, work: Callable[[], None]) -> Outcome:
    if isinstance(device, OpenCLDevice):
        device.wait()
    work()
    return device.marker()()


def _iterate(
    source: torch.Tensor,
    target: torch.Tensor,
    gram: torch.Tensor,
    polynomial: torch.Tensor,
    coefficients: Sequence[float],
) -> None:
    """One iteration. It only reads `source`, so is safe to repeat. `out` keeps autocast off."""
    a, b, c = coefficients
    with torch.inference_mode():  # The tensors may have been made in it.
        torch.bmm(source.mT, source, out=gram)
        torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial)
        polynomial.diagonal(0, 1, 2).add_(a)  # Adding a X to the last product would copy X.
        torch.bmm(source, polynomial, out=target)


def _has_bfloat16(device: torch.device) -> bool:
    """Whether its products are fast. Without instructions for them, float32 is far faster."""
    if vendor := VENDORS.get(device.type):
        return vendor.has_bfloat16(device)
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())
