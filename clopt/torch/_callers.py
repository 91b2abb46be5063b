"""The places where torch tells an optimizer nothing, so that it has to search."""

import gc
import inspect
import sys
import traceback
from collections.abc import Iterable
from typing import Any

from clopt.torch import _views as views

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def called_from(module: str) -> bool:
    stack = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == module for frame, _ in stack)


def constructing_zero(params: object) -> Any:
    """The ZeroRedundancyOptimizer that is making an optimizer for these `params`, or None.

    It gives each rank some whole tensors, and does not say so. Without its process group, every
    rank would clip by the norm of its own share.
    """
    if not called_from(_ZERO):
        return None
    kind = sys.modules[_ZERO].ZeroRedundancyOptimizer
    # It passes no reference to itself. It is the one that has no inner optimizer yet.
    unfinished = [
        z for z in gc.get_objects() if issubclass(type(z), kind) and "optim" not in vars(z)
    ]

    def gave_params(zero: object) -> bool:
        """A traceback may be keeping another one, whose constructor failed."""
        return any(share is params for share in vars(zero).get("_partition_parameters_cache", ()))

    return max(unfinished, key=gave_params, default=None)


def drop_gathered_copies(weights: Iterable[object]) -> None:
    """Have FSDP2 gather its weights anew, after their shards have changed outside a step.

    After a forward pass without a backward one, it keeps the root module's weights gathered, and
    would use them again. A weight does not lead to its module.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(map(views.is_distributed, weights)):
        for module in [
            each for each in gc.get_objects() if issubclass(type(each), fsdp.FSDPModule)
        ]:
            module.reshard()
