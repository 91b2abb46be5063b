"""The places where torch tells an optimizer nothing, so that only the call stack can."""

import gc
import inspect
import sys
import traceback
from typing import Any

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
