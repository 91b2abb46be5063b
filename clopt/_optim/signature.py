"""Constructors that show every keyword, with its type and default, to `inspect.signature`.

Editors, `help` and command-line builders such as LightningCLI read that.
"""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, Literal

import numpy as np

from clopt._devices.opencl import Queue
from clopt._params.groups import COMMON, GLOBAL
from clopt._rules.declare import Declaration
from clopt._scaler import LossScaler

Rate = float | Callable[[int], float]
_StateName = Literal["bfloat16", "float16", "int8", "int4"]
StateDType = _StateName | np.dtype[Any] | type[np.generic] | None
Keywords = Mapping[str, tuple[Any, Any]]  # by name, the type and the default

_TYPES = {
    "lr": Rate,
    "state_dtype": _StateName | None,
    "ema_decay": float | None,
    "max_grad_norm": float | None,
    "scaler": LossScaler | None,
    "skip_nonfinite": bool | None,
    "missing_grad": Literal["skip", "error"],
    "queue": Queue | None,
}


def keywords_of(declaration: Declaration) -> dict[str, tuple[Any, Any]]:
    """The core's keywords for this optimizer."""
    own = {name: (each._type(), each.default) for name, each in declaration.hyperparameters.items()}
    shared = {name: (type(default), default) for name, default in (COMMON | GLOBAL).items()}
    return {n: (_TYPES.get(n, kind), default) for n, (kind, default) in (own | shared).items()}


def show_keywords(cls: Any, keywords: Keywords, positional: Sequence[str] = ()) -> None:
    """Give the class an `__init__` that shows these, and passes all on to its base's.

    `positional` are the keywords that may also come by position, after `params` and `lr`.
    """

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        super(cls, self).__init__(*arguments, **options)

    first = ["self", "params", "lr", *positional]
    every = {"self": (Any, Parameter.empty), "params": (Any, Parameter.empty), **keywords}
    parameters = [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD if name in first else Parameter.KEYWORD_ONLY,
            annotation=every[name][0],
            default=every[name][1],
        )
        for name in dict.fromkeys([*first, *keywords])
    ]
    __init__.__annotations__ = {each.name: each.annotation for each in parameters[1:]}
    __init__.__module__, __init__.__qualname__ = cls.__module__, f"{cls.__qualname__}.__init__"
    vars(__init__)["__signature__"] = Signature(parameters)
    cls.__init__ = __init__


def only_shows_keywords(constructor: object) -> bool:
    """Whether `show_keywords` made this `__init__`."""
    return getattr(constructor, "__globals__", None) is globals()
