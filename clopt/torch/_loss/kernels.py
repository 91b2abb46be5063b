"""The core's loss kernels, on torch's tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clopt._losses.call import Reduction
from clopt._losses.chain import chain
from clopt._losses.cross_entropy import Options, cross_entropy_on
from clopt.torch._backends import table

INSTEAD = "use torch.nn.functional.cross_entropy there"


class Settings(NamedTuple):
    """All of a call but its tensors, as the user gave it."""

    dtype: torch.dtype  # of the logits
    reduction: Reduction
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None

    def options(self) -> Options:
        return Options.checked(*self[1:])

    def empty_loss(self, rows: Tensor) -> Tensor:
        """Memory for the loss. `rows` is any tensor that has a row for each row of the logits."""
        shape = rows.shape[:-1] if self.reduction == "none" else ()
        return rows.new_empty(shape, dtype=torch.promote_types(self.dtype, torch.float32))


def cross_entropy(options: Options, logits: Tensor, **others: Tensor | None) -> None:
    """Launch the loss. `others` are the tensors that `cross_entropy_on` takes by keyword."""
    tensors = {
        n: t.resolve_neg() for n, t in ({"logits": logits} | others).items() if t is not None
    }
    device = table.device_at(logits.device, INSTEAD)
    arrays = table.arrays_of(device, tensors.values())
    cross_entropy_on(device, options, **dict(zip(tensors, arrays, strict=True)))


def multiply(grads: Sequence[Tensor], upstream: Tensor) -> None:
    device = table.device_at(upstream.device, INSTEAD)
    upstream = upstream.resolve_neg()
    factor, *arrays = table.arrays_of(device, [upstream, *grads])
    chain(device, factor, arrays)
