"""Every clopt optimizer as a tinygrad optimizer: `clopt.tinygrad.AdamW(params)`.

They step tinygrad's OpenCL buffers in place, inside and outside TinyJit. A user's own optimizer
is here under its name once its class exists. So is a differentiable `cross_entropy`.
"""

import typing as _typing

from clopt import _adapters
from clopt._optim.optimizer import Optimizer as _Optimizer
from clopt._tinygrad import drivers as _drivers
from clopt._tinygrad.optimizer import TinygradOptimizer as _TinygradOptimizer

if _typing.TYPE_CHECKING:
    from clopt._typed.tinygrad import *  # noqa: F403
else:
    from clopt._tinygrad.loss import cross_entropy

    __all__ = ["adapt", *_adapters.built_in(), "cross_entropy"]

_drivers.stand_by()


def adapt(optimizer: type[_Optimizer]) -> _typing.Any:
    """Returns a tinygrad optimizer class that runs this subclass of `clopt.Optimizer`.

    Raises TypeError if that overrides a method, such as `step`: subclass the result instead.
    """
    return _adapters.adapted(optimizer, _TinygradOptimizer, __name__)


def __getattr__(name: str) -> _typing.Any:
    return adapt(_adapters.named(__name__, name))


def __dir__() -> list[str]:
    return list(globals()["__all__"])
