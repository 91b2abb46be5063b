"""Options as torch's optimizers take and keep them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from clopt._optim.optimizer import Optimizer
from clopt._optim.template import is_built_in

# They choose among torch's implementations. Programs pass them, and read them from the groups.
SWITCHES = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}

PLAIN = {float, bool, int, str, type(None)}


def switches_of(kind: type[Optimizer]) -> dict[str, Any]:
    """A hyperparameter of a user's own comes before a switch of its name."""
    return {name: value for name, value in SWITCHES.items() if name not in kind.hyperparameters}


def torch_class(kind: type[Optimizer]) -> type[torch.optim.Optimizer] | None:
    """torch's optimizer of the same name as this built-in one."""
    return getattr(torch.optim, kind._declaration.name, None) if is_built_in(kind) else None


def native(value: Any) -> Any:
    """In Python's own types, which `torch.load` opens. Tensors and schedules stay as they are."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        return float(value)
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (list if type(value) is list else tuple)(map(native, value))
    return value


def kept(value: Any) -> Any:
    """For a live group. A list or an array stays the user's, who may edit it in place."""
    return value if isinstance(value, list | np.ndarray) else native(value)


def plain(value: Any, name: str = "lr") -> Any:
    """torch's schedulers may keep a number in a tensor, or a pair in a list, and edit it there."""
    if isinstance(value, list | tuple):
        return tuple([each if type(each) in PLAIN else plain(each, name) for each in value])
    if isinstance(value, np.ndarray):
        return plain(value.tolist(), name)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        raise ValueError(f"a tensor for {name} must have one element, not {value.numel()}")
    return value.item() if isinstance(value, torch.Tensor) else value
