"""The core's loss kernels, on torch's tensors. `HEADS` are those that follow an output layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clopt import _checks
from clopt._losses import heads
from clopt._losses.call import Reduction
from clopt._losses.chain import chain
from clopt._losses.cross_entropy import Options, cross_entropy_on
from clopt.torch._backends import table

INSTEAD = "use torch.nn.functional.cross_entropy there"

Tensors = Mapping[str, Tensor | None]  # by the names that the core's kernels give them


class Settings(NamedTuple):
    """All of a call but its tensors, as the user gave it."""

    head: str
    dtype: torch.dtype  # of the logits
    reduction: Reduction
    ignore_index: int
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float | None = None
    temperature: float = 1.0
    beta: float = 0.0
    entropy: bool = False
    top1: bool = False

    def options(self) -> Options:
        """Those of cross-entropy. Raises for any setting that is out of range."""
        _checks.number("temperature", self.temperature, _checks.POSITIVE)
        _checks.number("beta", self.beta, "[0, 1]")
        own = self.reduction, self.ignore_index, self.label_smoothing, self.z_loss, self.softcap
        return Options.checked(*own)

    def empty_results(self, rows: Tensor) -> dict[str, Tensor]:
        """Memory for what a call returns. `rows` has a row for each row of the logits."""
        real, by_row = torch.promote_types(self.dtype, torch.float32), self.reduction == "none"
        dtypes = {"losses" if by_row else "loss": real}
        if self.entropy:
            dtypes["entropy"] = real
        if self.top1:
            dtypes["top1"] = torch.bool
        shape = rows.shape[:-1] if by_row else ()
        return {name: rows.new_empty(shape, dtype=dtype) for name, dtype in dtypes.items()}


def _launch(kernel: Callable[..., None], tensors: Tensors, *numbers: Any) -> None:
    given = {name: tensor.resolve_neg() for name, tensor in tensors.items() if tensor is not None}
    device = table.device_at(given["logits"].device, INSTEAD)
    kernel(
        device, *numbers, **dict(zip(given, table.arrays_of(device, given.values()), strict=True))
    )


def cross_entropy(settings: Settings, tensors: Tensors) -> None:
    renamed = {"loss" if name == "losses" else name: tensor for name, tensor in tensors.items()}
    _launch(cross_entropy_on, renamed, settings.options())


def _cross_entropy_head(settings: Settings, classes: int, tensors: dict[str, Tensor]) -> None:
    unpadded = {name: tensors[name][:, :classes] for name in ("logits", "grad") if name in tensors}
    cross_entropy(settings, tensors | unpadded)


def _log_probs_head(settings: Settings, classes: int, tensors: dict[str, Tensor]) -> None:
    if "top1" in tensors:
        tensors["top1"] = tensors["top1"].view(torch.uint8)
    options = settings.options()
    numbers = options.ignore_index, float(settings.temperature), options.softcap
    _launch(heads.log_probs_on, tensors, classes, *numbers)


def _distillation_head(settings: Settings, classes: int, tensors: dict[str, Tensor]) -> None:
    numbers = settings.ignore_index, float(settings.temperature), float(settings.beta)
    _launch(heads.distillation_on, tensors, classes, *numbers, settings.reduction)


# Each gets a chunk's logits, whose rows are padded beyond the classes.
HEADS = {
    "cross_entropy": _cross_entropy_head,
    "log_probs": _log_probs_head,
    "distillation": _distillation_head,
}


def multiply(grads: Sequence[Tensor], upstream: Tensor) -> None:
    device = table.device_at(upstream.device, INSTEAD)
    upstream = upstream.resolve_neg()
    factor, *arrays = table.arrays_of(device, [upstream, *grads])
    chain(device, factor, arrays)
