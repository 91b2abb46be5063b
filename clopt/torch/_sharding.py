"""Training in which each rank steps only a part of the model."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.tensor import DTensor

from clopt._optim.adapter import Param

SumAcross = Callable[[NDArray[Any]], None]


def zero_group() -> Any:
    """The process group of the ZeroRedundancyOptimizer that is constructing us, if one is.

    It hands each rank some whole tensors, and tells the optimizer nothing. Left at that, every
    rank would clip by the norm of its own share.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(caller).__mro__):
            return getattr(caller, "process_group", None)
    return None


def _shard_groups(param: torch.Tensor) -> tuple[Any, ...]:
    if not isinstance(param, DTensor):
        return ()
    placements = enumerate(param.placements)
    return tuple(param.device_mesh.get_group(k) for k, p in placements if not p.is_replicate())


def _flattened(param: torch.Tensor) -> bool:
    """Whether the first FSDP has cut it up, which leaves no trace of how."""
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)


def sum_across(params: Sequence[torch.Tensor], zero: Any) -> SumAcross | None:
    """How to add up every rank's squares, so that all clip and skip alike."""
    kinds = {_shard_groups(param) for param in params}
    if len(kinds) > 1 or any(map(_flattened, params)):
        raise ValueError(
            "max_grad_norm, scaler and skip_nonfinite need all weights to be sharded alike, as "
            "fully_shard on the whole model does; else leave them out and clip with torch"
        )
    groups = [*(kinds.pop() if kinds else ()), *([] if zero is None else [zero])]
    return partial(_all_reduce, groups) if groups else None


def _all_reduce(groups: Sequence[Any], sums: NDArray[Any]) -> None:
    for group in groups:
        on_host = "gloo" in dist.get_backend(group) or not torch.accelerator.is_available()
        total = torch.from_numpy(sums).to(
            "cpu" if on_host else torch.accelerator.current_accelerator()
        )
        dist.all_reduce(total, group=group)
        sums[:] = total.cpu().numpy()


def is_sharded(param: torch.Tensor) -> bool:
    return bool(_shard_groups(param) or _flattened(param))


def require_shardable(param: Param, optimizer: str) -> None:
    label = param.weight.label
    if any(section.reductions for section in param.rule.sections):
        raise ValueError(
            f"{label} is sharded, and {optimizer} needs sums over the whole tensor; use DDP or "
            "ZeroRedundancyOptimizer, which keep tensors whole"
        )
    if any(state.format.block > 1 for state in param.rule.states):
        raise ValueError(
            f"{label} is sharded, and a sharded checkpoint cannot hold the block scales of this "
            "state_dtype; use 'bfloat16'"
        )


def like(param: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """State for each element, sharded as its weight is."""
    if not isinstance(param, DTensor):
        return shard
    if shard.dtype == torch.int16:  # Neither gloo nor NCCL can gather that.
        shard = shard.view(torch.bfloat16)
    spec: Any = param._spec
    meta = spec.tensor_meta._replace(dtype=shard.dtype)
    # from_local would move offloaded state to the mesh's device, away from where it is stepped.
    return DTensor(shard, type(spec)(spec.mesh, spec.placements, meta), requires_grad=False)


def require_reduced(label: str, param: torch.Tensor, grad: torch.Tensor) -> None:
    if getattr(grad, "placements", None) != getattr(param, "placements", None):
        raise ValueError(f"{label} is not sharded as its weight is; redistribute it first")
