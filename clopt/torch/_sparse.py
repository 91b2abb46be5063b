"""torch's sparse COO gradients, as the indices and values that the core takes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from clopt._ops.rows import Lookups
from clopt._optim.strays import StrayIndexError, require_in_range
from clopt.torch import _views as views


class TensorRows(NamedTuple):
    """Contiguous tensors, on the gradient's device."""

    values: torch.Tensor
    indices: torch.Tensor
    is_checked: bool

    @property
    def lookups(self) -> Lookups:
        return Lookups(len(self.indices), tuple(self.values.shape[1:]), self.is_checked)

    def with_memory(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The values and the indices. Empty ones have no address, which a launch needs."""
        values, indices = (t if t.numel() else t.new_zeros(1) for t in (self.values, self.indices))
        return values, indices


def taken_apart(sparse: Mapping[int, TensorRows]) -> tuple[list[torch.Tensor], dict[int, Lookups]]:
    """What `WithRows` needs: each gradient's values and indices in turn, and its lookups."""
    tensors = [tensor for rows in sparse.values() for tensor in rows.with_memory()]
    return tensors, {index: rows.lookups for index, rows in sparse.items()}


def rows_of(label: str, param: torch.Tensor, grad: torch.Tensor, on_host: bool) -> TensorRows:
    """With `on_host`, they are first copied there. It is only there that indices are checked."""
    if views.is_distributed(param):
        raise ValueError(f"{label} is sparse, and its weight is a DTensor; pass a dense gradient")
    if grad.device != param.device or grad.shape != param.shape:
        raise ValueError(
            f"{label} has shape {tuple(grad.shape)} on {grad.device}, and its weight "
            f"{tuple(param.shape)} on {param.device}; they must be the same"
        )
    values, indices = views.local(grad._values().resolve_conj()), grad._indices()
    views.require_plain(label, values)
    if on_host:
        values, indices = values.cpu(), indices.cpu()
    lengths = grad.shape[: len(indices)]
    if on_host and indices.numel():
        for along, length in zip(indices, lengths, strict=True):
            least, greatest = along.aminmax()
            require_in_range(label, int(least), int(greatest), length)
    flat = indices[0] if len(indices) == 1 else _flattened(indices, lengths)
    if len(flat) != len(values):
        raise StrayIndexError(f"{label} has {len(flat)} indices, and values for {len(values)}")
    return TensorRows(values.resolve_neg().contiguous(), flat.contiguous(), on_host)


def _flattened(indices: torch.Tensor, lengths: torch.Size) -> torch.Tensor:
    """One index over several axes. If any of those is out of range, so is the result."""
    flat = indices.new_zeros(indices.shape[1])
    inside = torch.ones_like(flat, dtype=torch.bool)
    for along, length in zip(indices, lengths, strict=True):
        flat, inside = flat * length + along, inside & (along >= 0) & (along < length)
    return flat.masked_fill(~inside, -1)
