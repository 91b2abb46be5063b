"""Noticing edits to a weight or its state between its update and the end of the step.

torch counts in-place edits in a tensor's version, but not those made through `.data`. Old loops
use that to restore or decay weights just before `step()`, which would undo the update. So for that
short time a parameter is of a subclass whose `.data` is counted too.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor


def _set_data(param: Tensor, values: Tensor) -> None:
    Tensor.data.__set__(param, values)  # type: ignore[attr-defined]
    if values is not param:
        torch.autograd.graph.increment_version(param)


@cache
def _counting(kind: type) -> type:
    # `detach()` gives the same memory as `.data`, but shares the parameter's version.
    data = property(lambda param: param.detach(), _set_data)
    return type(kind.__name__, (kind,), {"data": data, "_counted_kind": kind})


def count_data_edits(param: Tensor) -> None:
    if isinstance(param, torch.nn.Parameter) and not hasattr(param, "_counted_kind"):
        param.__class__ = _counting(type(param))


def stop_counting(param: Tensor) -> None:
    param.__class__ = getattr(param, "_counted_kind", type(param))


def state_versions(entry: Mapping[str, Any]) -> list[tuple[int, int]]:
    """What changes if a tensor of a weight's state is replaced, removed or edited in place."""
    return [(id(value), value._version) for value in entry.values() if isinstance(value, Tensor)]
