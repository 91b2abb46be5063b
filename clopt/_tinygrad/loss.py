"""Cross-entropy in tinygrad's schedule: one call for the loss, and one for its gradient."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from tinygrad import Device, Tensor, dtypes

from clopt import _checks
from clopt._devices.driver import guard
from clopt._devices.opencl import device_of
from clopt._losses.call import Reduction
from clopt._losses.cross_entropy import Options, cross_entropy_on
from clopt._tinygrad import internals
from clopt._tinygrad.internals import Handle, Stub

_FLOATS = (dtypes.float32, dtypes.float64, dtypes.float16, dtypes.bfloat16)
_INDICES = (dtypes.int64, dtypes.int32)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    weight: Tensor | Sequence[float] | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`clopt.cross_entropy`, with classes on the last axis, as a differentiable tensor.

    Only the logits get a gradient. A class out of range gives its row a NaN loss and gradient.
    """
    options = Options.checked(reduction, ignore_index, label_smoothing, z_loss, softcap)
    device = _device_of(logits)
    real = dtypes.float64 if logits.dtype == dtypes.float64 else dtypes.float32
    if isinstance(weight, list | tuple):
        weight = Tensor(list(weight), dtype=real, device=device)
    if (
        isinstance(targets, Tensor)
        and dtypes.is_int(targets.dtype)
        and targets.dtype not in _INDICES
    ):
        targets = targets.cast(dtypes.int64)  # as tinygrad's own data sets' uint8
    inputs = _checked(device, logits=logits, targets=targets, weight=weight)
    rows = logits.shape[:-1]
    shape = rows if reduction == "none" else ()
    if not logits.numel():  # tinygrad has no buffer for nothing.
        return logits.cast(real).sum(-1 if reduction == "none" else None)

    def schedule(written: dict[str, Tensor], read: dict[str, Tensor]) -> Tensor:
        forms = tuple((name, t.shape, t.dtype) for name, t in (written | read).items())
        stub = _stub(device, options, forms)
        return stub.schedule(list(written.values()), list(read.values()))[0]

    def empty_loss() -> Tensor:
        return Tensor.empty(shape, dtype=real, device=device)

    def gradient(upstream: Tensor, *read: Tensor) -> Tensor:
        # tinygrad cannot say earlier whether anyone wants it, so the logits are read again.
        grad = Tensor.empty(logits.shape, dtype=logits.dtype, device=device)
        factors = {"upstream": upstream.cast(real).expand(rows).clone(device)}
        read_again = dict(zip(inputs, read, strict=True)) | factors
        return schedule({"grad": grad, "loss": empty_loss()}, read_again)

    loss = schedule({"loss": empty_loss()}, inputs)
    return internals.with_gradient(loss, logits, list(inputs.values()), gradient)


def _device_of(logits: Tensor) -> str:
    if not isinstance(logits, Tensor):
        raise TypeError(f"logits is a {type(logits).__name__}; pass a tinygrad Tensor")
    device = logits.device or Device.DEFAULT  # A constant has none.
    if not isinstance(device, str) or device.split(":")[0] != "CL":
        raise ValueError(
            f"logits is on {device}, and must be on one OpenCL device; run with DEV=CL"
        )
    return device


def _checked(device: str, **given: Any) -> dict[str, Tensor]:
    """Each in memory of its own. The kernels' checks would come only when the loss is realized."""
    tensors = {name: t for name, t in given.items() if name != "weight" or t is not None}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tinygrad Tensor")
        if tensor.device not in (device, None):
            raise ValueError(f"{name} is on {tensor.device} and logits on {device}; move it there")
        if not all(isinstance(length, int) for length in tensor.shape):
            raise ValueError(f"{name} has a symbolic shape; pad it to a fixed one")
        allowed = _INDICES + _FLOATS if name == "targets" else _FLOATS
        if tensor.dtype not in allowed:
            names = ", ".join(internals.numpy_dtype(dtype).name for dtype in allowed)
            raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to one of {names}")
    shape = tensors["logits"].shape
    if not (shape and shape[-1]):
        raise ValueError(f"logits has shape {shape}, but needs a last axis, of classes")
    targets = tensors["targets"]
    _checks.shape(
        "targets", targets.shape, shape if targets.dtype in _FLOATS else shape[:-1], "logits"
    )
    if "weight" in tensors:
        _checks.shape("weight", tensors["weight"].shape, shape[-1:], "logits")
    return {name: t.contiguous() if t.device else t.clone(device) for name, t in tensors.items()}


@cache  # A TinyJit may replay it at any later time.
def _stub(device: str, options: Options, forms: tuple[tuple[str, Any, Any], ...]) -> Stub:
    with guard:
        queue = internals.queue_of(device)

    def run(handles: Sequence[Handle]) -> None:
        arrays = {
            name: internals.array_of(queue, handle, shape, internals.numpy_dtype(dtype))
            for (name, shape, dtype), handle in zip(forms, handles, strict=True)
        }
        cross_entropy_on(device_of(queue), options, **arrays)

    return Stub(run)
