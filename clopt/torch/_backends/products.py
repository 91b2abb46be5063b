"""torch's own batched matrix products, as commands of a plan."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from clopt._devices.device import Buffer, Device, Outcome
from clopt._devices.opencl import OpenCLDevice
from clopt._devices.profile import Profile
from clopt._dtypes import BFLOAT16, FLOAT32, DType
from clopt._launch.plan import Plan
from clopt._ops.iteration import Place, Product
from clopt._ops.products import Buffers, Products, Stack
from clopt.torch import _views as views
from clopt.torch._backends.vendors import VENDORS

_LEAST_BLOCK = 1024  # On an H100, smaller blocks of a Gram matrix lose more than they save.


class TorchProducts(Products):
    """For a card's stream, or a CPU that works on the host's memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def dtype(self, profile: Profile, wide: DType) -> DType:
        return BFLOAT16 if wide == FLOAT32 and _has_bfloat16(self._device) else wide

    def dtype_of_runs(self, dtype: DType) -> DType | None:
        vendor = VENDORS.get(self._device.type)
        has_float16 = vendor is not None and vendor.multiplies_subnormal_float16
        return super().dtype_of_runs(dtype) if dtype != BFLOAT16 or has_float16 else None

    def allocate(self, device: Device, nbytes: int) -> Buffer:
        if isinstance(device, OpenCLDevice):
            return device.wrap(torch.zeros(nbytes, dtype=torch.uint8, device="cpu").numpy())
        return device.zeros(nbytes)

    def add(
        self, plan: Plan, stacks: Sequence[Stack], buffers: Buffers, products: Sequence[Product]
    ) -> None:
        for stack in stacks:
            places = {place for each in products for place in (each.left, each.right, each.out)}
            tensors = {place: _tensor(buffers, place, stack) for place in places}
            plan.commands.append(partial(_multiply, plan.device, products, tensors))


def _tensor(buffers: Buffers, place: Place, stack: Stack) -> torch.Tensor:
    buffer, start = buffers.at(place, stack)
    memory = buffer.owner if hasattr(buffer, "owner") else torch.from_numpy(buffer.hostbuf)
    rows = stack.length if place in ("source", "target") else stack.width
    numbers: torch.Tensor = memory.view(views.TORCH_DTYPES[buffers.dtype])[start:]
    return numbers[: stack.matrices * rows * stack.width].view(stack.matrices, rows, stack.width)


def _multiply(
    device: Device, products: Sequence[Product], tensors: Mapping[Place, torch.Tensor]
) -> Outcome:
    """One run. It only reads the source, so is safe to repeat. `out` keeps autocast off."""
    if isinstance(device, OpenCLDevice):
        device.wait()
    with torch.inference_mode(), _summing_in_float32():  # The tensors may be of inference mode.
        for kind, *places, coefficients in products:
            left, right, out = (tensors[place] for place in places)
            if coefficients:
                a, b, c = coefficients
                torch.baddbmm(left, left, right, beta=b, alpha=c, out=out)
                out.diagonal(0, 1, 2).add_(a)  # Adding a X to the last product would copy X.
            elif kind == "gram":
                _gram(left, out)
            else:
                torch.bmm(left if kind == "apply" else left.mT, right, out=out)
    return device.marker()()


def _gram(tall: torch.Tensor, out: torch.Tensor) -> None:
    """For a large one, make only the blocks on and below the diagonal, and copy the others."""
    _, length, width = tall.shape
    blocks = min(max(width // _LEAST_BLOCK, 1), 4) if length >= 2 * width else 1
    side = -(-width // (8 * blocks)) * 8
    for start in range(0, width, side):
        band, upto = slice(start, start + side), slice(start + side)
        torch.bmm(tall[..., band].mT, tall[..., upto], out=out[:, band, upto])
        if start:
            out[:, :start, band].copy_(out[:, band, :start].mT)


@contextmanager
def _summing_in_float32() -> Iterator[None]:
    """A program may have let cuBLAS sum in float16. A run would magnify those errors."""
    matmul = torch.backends.cuda.matmul
    allowed = matmul.allow_fp16_accumulation
    try:
        matmul.allow_fp16_accumulation = False
        yield
    finally:
        matmul.allow_fp16_accumulation = allowed


def _has_bfloat16(device: torch.device) -> bool:
    """Whether its products are fast. Without instructions for them, float32 is far faster."""
    if vendor := VENDORS.get(device.type):
        return vendor.has_bfloat16(device)
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())
