"""Over which ranks a sum over all tensors is added up, so that all of them clip and skip alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from clopt._devices.device import Buffer, Device
from clopt._dtypes import DType
from clopt.torch._sharding.groups import Group
from clopt.torch._sharding.tensors import flattened, mesh_groups


@dataclass(frozen=True)
class Summing:
    groups: Sequence[Group]  # whose ranks hold different weights
    # Replicas should have equal gradients. If one alone has an infinity, all must still skip.
    replicas: Sequence[Group]

    def __call__(self, device: Device, buffer: Buffer, count: int, dtype: DType) -> None:
        for group in self.groups:
            group.add_up(device, buffer, count, dtype)
        for group in self.replicas:
            group.add_up(device, buffer, count, dtype, mean=True)


def summing(params: Sequence[torch.Tensor], zero: Any, given: Group | None) -> Summing | None:
    """How to count every weight once. `zero` is the group of a ZeroRedundancyOptimizer."""
    need = "sums over all tensors, for max_grad_norm, scaler, skip_nonfinite or Prodigy, need"
    ranks = set(given.members) if given else set()
    shardings, flats = _distinct_groups(params, replicated=False), set(map(flattened, params))
    if len(shardings) > 1 or len(flats) > 1:
        raise ValueError(
            f"{need} all weights to be sharded alike, as fully_shard on the whole model does; "
            "else leave them out and clip with torch"
        )
    if any(flats) and not given:
        raise ValueError(f"{need} FSDP's ranks; pass process_group=model.process_group")
    if given and any(_copied_within(param, ranks) for param in params):
        raise ValueError(
            f"{need} each weight once, and ranks of process_group hold copies; name only ranks "
            "that hold other weights, or use DDP where nothing is sharded"
        )
    known = [*(shardings[0] if shardings else ()), *([] if zero is None else [Group(zero)])]
    groups = [group for group in known if not ranks.issuperset(group.members)]
    groups += [given] if given else []
    replicas = _distinct_groups(params, replicated=True)
    return Summing(groups, replicas[0] if len(replicas) == 1 else ()) if groups else None


def _distinct_groups(params: Sequence[torch.Tensor], replicated: bool) -> list[tuple[Group, ...]]:
    """The weights' `mesh_groups`. Those of the same ranks count once, and all ranks pick alike.

    Each call of `fully_shard` that is given no mesh may make a process group of its own.
    """
    every = dict.fromkeys(mesh_groups(param, replicated) for param in params)
    return list({tuple(tuple(group.members) for group in each): each for each in every}.values())


def _copied_within(param: Any, ranks: set[int]) -> bool:
    """Whether another of these ranks is known to hold the same numbers."""
    if any(len(ranks & {*group.members}) > 1 for group in mesh_groups(param, replicated=True)):
        return True
    # FSDP's NO_SHARD leaves a weight its shape, and a flat one its whole size.
    whole = getattr(param, "_unpadded_unsharded_size", None)
    unsharded = param.ndim > 1 or (param.shape == whole and param.numel() > 1)
    return len(ranks) > 1 and flattened(param) and unsharded
