"""Every clopt optimizer as a torch.optim.Optimizer: `clopt.torch.AdamW(model.parameters())`.

They step CPU, CUDA, ROCm and XPU tensors in place, and any others with `offload=True`. A user's own
optimizer is here under its name once its class exists. So are the fused losses, under autograd.
"""

import typing as _typing

from clopt import _adapters
from clopt._optim.builtin.adam import SparseAdam as _SparseAdam
from clopt._optim.optimizer import Optimizer as _Optimizer
from clopt.torch._optimizer import TorchOptimizer as _TorchOptimizer

if _typing.TYPE_CHECKING:
    from clopt._typed.torch import *  # noqa: F403
else:
    from clopt.torch._clip import clip_grad_norm_
    from clopt.torch._fuse.model import fuse_loss
    from clopt.torch._loss.functions import (
        cross_entropy,
        linear_cross_entropy,
        linear_distillation_loss,
        token_log_probs,
    )
    from clopt.torch._muon_groups import muon_groups
    from clopt.torch._trainer.configure import configure_trainer

    __all__ = ["adapt", *_adapters.built_in(), _SparseAdam.__name__, "clip_grad_norm_"]
    __all__ += ["cross_entropy", "fuse_loss", "linear_cross_entropy"]
    __all__ += ["linear_distillation_loss", "token_log_probs"]
    __all__ += ["configure_trainer", "muon_groups"]


def adapt(optimizer: type[_Optimizer]) -> _typing.Any:
    """Returns a subclass of `torch.optim.Optimizer` that runs this subclass of `clopt.Optimizer`.

    Raises TypeError if that overrides a method, such as `step`: subclass the result instead.
    """
    return _adapters.adapted(optimizer, _TorchOptimizer, __name__)


def __getattr__(name: str) -> _typing.Any:
    return adapt(_SparseAdam if name == "SparseAdam" else _adapters.named(__name__, name))


def __dir__() -> list[str]:
    return list(globals()["__all__"])
