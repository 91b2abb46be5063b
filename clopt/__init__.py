"""The training step on any OpenCL device: loss, gradient scaling and clipping, and update."""

import importlib as _importlib
import typing as _typing

from clopt import schedules
from clopt._devices.choice import default_queue
from clopt._devices.compiler import cache_info
from clopt._errors import BuildError, CheckpointError, DeviceError, Error
from clopt._grads import (
    accumulate,
    clip_grad_norm,
    clip_grad_value,
    grad_norm,
    scale_grads,
    zero_grads,
)
from clopt._optim.clipping import StepResult
from clopt._optim.optimizer import Optimizer
from clopt._optim.sparse import Rows
from clopt._rules.declare import Hyper, State
from clopt._scaler import LossScaler

if _typing.TYPE_CHECKING:
    from clopt._typed.core import *  # noqa: F403
else:
    from clopt._arrays import to_device, zeros_like
    from clopt._losses.cross_entropy import cross_entropy
    from clopt._losses.pointwise import (
        bce_with_logits,
        half_squared_error,
        huber_loss,
        l1_loss,
        mse_loss,
    )
    from clopt._optim.builtin.adam import ADOPT, LAMB, Adam, Adamax, AdamW, AdEMAMix, NAdam, RAdam
    from clopt._optim.builtin.adaptive import Adadelta, Adafactor, Adagrad, RMSprop
    from clopt._optim.builtin.muon import Muon
    from clopt._optim.builtin.prodigy import Prodigy
    from clopt._optim.builtin.schedule_free import ScheduleFreeAdamW
    from clopt._optim.builtin.sgd import ASGD, LARS, SGD
    from clopt._optim.builtin.sign import Lion, Rprop

__version__ = "0.1.0"

__all__ = [
    "ADOPT",
    "ASGD",
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "BuildError",
    "CheckpointError",
    "DeviceError",
    "Error",
    "Hyper",
    "Lion",
    "LossScaler",
    "Muon",
    "NAdam",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rows",
    "Rprop",
    "ScheduleFreeAdamW",
    "State",
    "StepResult",
    "accumulate",
    "bce_with_logits",
    "cache_info",
    "clip_grad_norm",
    "clip_grad_value",
    "cross_entropy",
    "default_queue",
    "grad_norm",
    "half_squared_error",
    "huber_loss",
    "l1_loss",
    "mse_loss",
    "scale_grads",
    "schedules",
    "to_device",
    "zero_grads",
    "zeros_like",
]


if not _typing.TYPE_CHECKING:  # A type checker should still catch a misspelt name.

    def __getattr__(name: str) -> object:
        """The adapters import their frameworks, so they are imported at first use."""
        if name in ("torch", "tinygrad", "mpi"):
            return _importlib.import_module(f"clopt.{name}")
        raise AttributeError(f"module 'clopt' has no attribute {name!r}")
