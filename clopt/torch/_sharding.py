"""Training in which each rank steps only a part of the model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from clopt._devices.device import Buffer, Device, raw
from clopt._dtypes import DType
from clopt._params.backend import SumAcross
from clopt._params.param import Param
from clopt._rules.tensor_rule import TensorRule
from clopt.torch import _views as views
from clopt.torch._backends.array import TensorArray


class Ranks:
    """Holds a process group among the settings, so that a copy of the optimizer shares it."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __deepcopy__(self, _: object) -> "Ranks":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("an optimizer with a process_group cannot be pickled; use state_dict()")


def ranks_of(group: object) -> Ranks | None:
    if group is None:
        return None
    if not (torch.distributed.is_available() and isinstance(group, torch.distributed.ProcessGroup)):
        raise TypeError(
            f"process_group must be a ProcessGroup that this rank is in, or None, not {group!r}"
        )
    return Ranks(group)


def _shard_groups(param: Any) -> tuple[Any, ...]:
    placements = enumerate(param.placements if views.is_distributed(param) else ())
    return tuple(param.device_mesh.get_group(k) for k, p in placements if not p.is_replicate())


def flattened(param: torch.Tensor) -> bool:
    """Whether FSDP (not FSDP2) has flattened and sharded the parameter, and so lost its shape."""
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)


def _members(group: Any) -> set[int]:
    return set(torch.distributed.get_process_group_ranks(group))


def _copied_within(param: Any, ranks: set[int]) -> bool:
    """Whether another of these ranks is known to hold the same numbers."""
    if views.is_distributed(param):
        axes = [k for k, placement in enumerate(param.placements) if placement.is_replicate()]
        return any(len(_members(param.device_mesh.get_group(k)) & ranks) > 1 for k in axes)
    # FSDP's NO_SHARD leaves a weight its shape, and a flat one its whole size.
    whole = getattr(param, "_unpadded_unsharded_size", None)
    unsharded = param.ndim > 1 or (param.shape == whole and param.numel() > 1)
    return len(ranks) > 1 and flattened(param) and unsharded


def sum_across(params: Sequence[torch.Tensor], zero: Any, given: Ranks | None) -> SumAcross | None:
    """How to add up every rank's squares, each once, so that all clip and skip alike."""
    need = "sums over all tensors, for max_grad_norm, scaler, skip_nonfinite or Prodigy, need"
    ranks = _members(given.group) if given else set()
    kinds = {(_shard_groups(param), flattened(param)) for param in params}
    if len(kinds) > 1:
        raise ValueError(
            f"{need} all weights to be sharded alike, as fully_shard on the whole model does; "
            "else leave them out and clip with torch"
        )
    shard_groups, flat = kinds.pop() if kinds else ((), False)
    if flat and not given:
        raise ValueError(f"{need} FSDP's ranks; pass process_group=model.process_group")
    if given and any(_copied_within(param, ranks) for param in params):
        raise ValueError(
            f"{need} each weight once, and ranks of process_group hold copies; name only ranks "
            "that hold other weights, or use DDP where nothing is sharded"
        )
    known = [*shard_groups, *([] if zero is None else [zero])]
    groups = [group for group in known if not _members(group) <= ranks]
    groups += [given.group] if given else []
    return partial(_all_reduce, groups) if groups else None


def _all_reduce(
    groups: Sequence[Any], device: Device, buffer: Buffer, count: int, dtype: DType
) -> None:
    if isinstance(array := device.array(buffer, count, dtype), TensorArray):
        for group in groups:
            torch.distributed.all_reduce(array.tensor, group=group)
        return
    device.download(buffer, 0, raw(sums := np.empty(count, dtype)))
    device.wait()
    for group in groups:
        on_host = "gloo" in torch.distributed.get_backend(group)
        where = None if on_host else torch.accelerator.current_accelerator()
        total = torch.from_numpy(sums).to(where or "cpu")
        torch.distributed.all_reduce(total, group=group)
        sums[:] = total.cpu().numpy()
    device.write(buffer, 0, raw(sums))


def arrived(grad: torch.Tensor) -> torch.Tensor:
    """Wait for a gradient that is still the pending result of a collective, and has no memory."""
    return grad.trigger_wait() if hasattr(grad, "trigger_wait") else grad


def is_sharded(param: torch.Tensor) -> bool:
    return bool(_shard_groups(param) or flattened(param))


def require_shardable(param: Param, as_matrix: TensorRule | None, optimizer: str) -> None:
    """Refuse a rule or a format that needs a whole tensor. A flat one may have been a matrix."""
    label, remedy = (
        param.weight.label,
        "use DDP or ZeroRedundancyOptimizer, which keep tensors whole",
    )
    if param.rule.iteration or (as_matrix and as_matrix.iteration):
        raise ValueError(f"{label} is sharded, and {optimizer} needs each matrix whole; {remedy}")
    if any(section.reductions and section.level != "optimizer" for section in param.rule.sections):
        raise ValueError(
            f"{label} is sharded, and {optimizer} needs sums over the whole tensor; {remedy}"
        )
    if any(state.format.block > 1 for state in param.rule.states):
        raise ValueError(
            f"{label} is sharded, and a sharded checkpoint cannot hold the block scales of this "
            "state_dtype; use 'bfloat16'"
        )


def like(param: Any, shard: torch.Tensor) -> torch.Tensor:
    """This rank's part of a state, as a DTensor that is sharded like the parameter."""
    if not views.is_distributed(param):
        return shard
    if shard.dtype == torch.int16:  # Neither gloo nor NCCL can gather that.
        shard = shard.view(torch.bfloat16)
    spec = param._spec
    meta = spec.tensor_meta._replace(dtype=shard.dtype)
    # from_local would move offloaded state to the mesh's device, away from where it is stepped.
    sharded: torch.Tensor = type(param)(
        shard, type(spec)(spec.mesh, spec.placements, meta), requires_grad=False
    )
    return sharded


def require_reduced(label: str, param: torch.Tensor, grad: torch.Tensor) -> None:
    if getattr(grad, "placements", None) != getattr(param, "placements", None):
        raise ValueError(f"{label} is not sharded as its weight is; redistribute it first")
