"""Sharded weights in the core's terms, and their state as DTensors."""

from typing import Any

import numpy as np
import torch
from torch import distributed as dist

from clopt._params.param import RESIDUAL, Param
from clopt._rules.tensor_rule import TensorRule
from clopt._tensors.layout import c_order, dense_strides
from clopt._tensors.shards import Cut, Shard
from clopt.torch import _views as views
from clopt.torch._sharding.groups import Group

# The axes that a state of each level does not have.
_SUMMED = {"element": (), "row": (-1,), "column": (-2,), "matrix": (-2, -1)}


def mesh_groups(param: Any, replicated: bool) -> tuple[Group, ...]:
    """The groups along which a DTensor is replicated, or else those along which it is not."""
    placements = enumerate(param.placements if views.is_distributed(param) else ())
    axes = [axis for axis, placement in placements if placement.is_replicate() == replicated]
    return tuple(Group(param.device_mesh.get_group(axis)) for axis in axes)


def flattened(param: torch.Tensor) -> bool:
    """Whether FSDP (not FSDP2) has flattened and sharded the parameter, and so lost its shape."""
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)


def is_sharded(param: torch.Tensor) -> bool:
    return bool(mesh_groups(param, replicated=False) or flattened(param))


def shard_of(param: Any) -> Shard | None:
    """For a sharded weight. None unless it is cut along its axes, into parts in C order."""
    if flattened(param) or any(placement.is_partial() for placement in param.placements):
        return None
    if param.is_complex() or not views.local(param).is_contiguous():
        return None
    mesh, groups = param.device_mesh, mesh_groups(param, replicated=False)
    axes = [None if p.is_replicate() else p.dim - param.ndim for p in param.placements]
    cuts = tuple(map(Cut, (axis for axis in axes if axis is not None), groups))
    team = groups[0] if len(groups) == 1 else None
    if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
        team = Group(dist.group.WORLD)  # Replicas then share the work, and do not repeat it.
    place_of = {int(rank): place for place, rank in np.ndenumerate(mesh.mesh.cpu().numpy())}
    places = tuple(place_of[rank] for rank in team.members) if team else ()
    return Shard(tuple(param.shape), cuts, tuple(zip(axes, mesh.shape, strict=True)), team, places)


def require_shardable(param: Param, as_matrix: TensorRule | None, optimizer: str) -> None:
    """Refuse what cannot be done for this kind of shard. A flat one may have been a matrix."""
    label, rule, shard = param.weight.label, param.rule, param.shard
    if shard is None:
        kind = (
            "flattened by FSDP"
            if as_matrix
            else "a partial sum, or a shard that is complex or not in C order"
        )
        remedy = "use FSDP2's fully_shard, DDP or ZeroRedundancyOptimizer"
        if rule.iteration or (as_matrix and as_matrix.iteration):
            raise ValueError(
                f"{label} is {kind}, and {optimizer} needs each matrix whole; {remedy}"
            )
        if rule.sums:
            raise ValueError(
                f"{label} is {kind}, and {optimizer} needs sums over the whole tensor; {remedy}"
            )
        if any(state.format.block > 1 for state in rule.states):
            raise ValueError(
                f"{label} is {kind}, so its checkpoint cannot hold the block scales of this "
                f"state_dtype; use 'bfloat16', or {remedy}"
            )
    elif param.is_gathered and not _can_gather(param, shard):
        raise ValueError(
            f"{label} cannot be gathered for {optimizer}. It must be divided as torch.chunk would. "
            "On several axes of a mesh, that mesh must have all ranks, and an axis of the weight "
            "that is cut twice must divide evenly. Give its group use_muon=False"
        )


def _can_gather(param: Param, shard: Shard) -> bool:
    """FSDP2 cuts what tensor parallelism has cut, in the opposite order to the mesh's axes.

    If the parts are equal, that only permutes a matrix's rows, which changes no result.
    """
    if shard.team is None:
        return False
    parts, axes = shard.parts(), [cut.axis for cut in shard.cuts]
    twice = {axis for axis in axes if axes.count(axis) > 1}
    even = all(len({part.shape[axis] for part in parts}) == 1 for axis in twice)
    return even and parts[shard.team.rank].shape == param.weight.layout.shape


def visible(weight: torch.Tensor, param: Param, key: str, tensor: torch.Tensor) -> torch.Tensor:
    """An array of this weight's state, as torch keeps it: complex or a DTensor if the weight is."""
    state = param.states.get(key)
    is_wide = tensor.dtype in (torch.float32, torch.float64)
    if weight.is_complex() and state and state.per == "element" and is_wide:
        tensor = torch.view_as_complex(tensor)
    if not views.is_distributed(weight):
        return tensor
    if key == RESIDUAL:
        return like(weight, gatherable(tensor))
    if state is None or state.per not in _SUMMED or tensor.dtype == torch.int32:  # packed codes
        return tensor
    return like(weight, tensor, _SUMMED[state.per])


def gatherable(tensor: torch.Tensor) -> torch.Tensor:
    """Neither gloo nor NCCL can gather int16, so its bits go as bfloat16."""
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor


def like(param: Any, part: torch.Tensor, summed: tuple[int, ...] = ()) -> torch.Tensor:
    """This rank's part of a tensor, as a DTensor that is sharded like the parameter.

    Along the axes that are `summed`, it has a length of 1 and is the same on all ranks.
    """
    from torch.distributed.tensor import DTensor, Replicate  # See `views.is_distributed`.

    spec, shape, placements = param._spec, list(part.shape), []
    for placement in spec.placements:
        axis = getattr(placement, "dim", None)
        is_summed = axis is not None and axis - param.ndim in summed
        placements.append(Replicate() if is_summed else placement)
        if axis is not None and not is_summed:
            shape[axis] = param.shape[axis]
    meta, whole = spec.tensor_meta._replace(dtype=part.dtype), tuple(shape)
    if whole != param.shape:
        meta = meta._replace(shape=torch.Size(whole), stride=dense_strides(whole, c_order(whole)))
    # from_local would move offloaded state to the mesh's device, away from where it is stepped.
    spec = type(spec)(spec.mesh, tuple(placements), meta)
    return DTensor(part, spec, requires_grad=False)


def own_gradient(label: str, param: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """This rank's part of a gradient. Call it with autograd off."""
    if getattr(grad, "placements", None) != getattr(param, "placements", None):
        raise ValueError(f"{label} is not sharded as its weight is; redistribute it first")
    part = views.own_part(grad)
    if hasattr(part, "trigger_wait"):  # It is the pending result of a collective, with no memory.
        part = part.trigger_wait()
    # Ranks must agree on which tensors share a kernel, and a part of one row has any order.
    in_c_order = views.is_distributed(param) and views.local(param).is_contiguous()
    return part.contiguous() if in_c_order else part
