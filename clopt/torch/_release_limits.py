"""What gradient release cannot work with."""

import sys
from typing import Any

import torch

from clopt._errors import warn
from clopt.torch._adapter import TorchAdapter
from clopt.torch._callers import caller

_NEED_ALL = ("max_grad_norm", "scaler", "skip_nonfinite")


def needs_all_gradients(what: str, remedy: str = "leave out one or the other") -> ValueError:
    return ValueError(
        f"{what} needs all gradients at once, and with gradient_release they never exist; {remedy}"
    )


def require_possible(optimizer: Any, adapter: TorchAdapter | None) -> None:
    """Without an adapter, it checks what can be known before there is one."""
    settings, name = optimizer._settings, type(optimizer).__name__
    for option in filter(settings.get, _NEED_ALL):
        raise needs_all_gradients(option)
    if settings["missing_grad"] != "skip":
        raise needs_all_gradients(f"missing_grad={settings['missing_grad']!r}")
    for option in filter(settings.get, ("offload", "capturable")):
        raise ValueError(
            f"{option} does not work with gradient_release; leave out one or the other"
        )
    # A weight does not tell whether DDP, or a loop of the user's, is going to average its gradient.
    distributed = torch.distributed
    if (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    ):
        raise ValueError(
            "gradient_release would use each rank's gradients before they are averaged; leave it "
            "out of distributed training"
        )
    if adapter and adapter.sums_over_tensors:
        raise needs_all_gradients(name)
    if adapter and adapter.overrides_step:
        raise needs_all_gradients(f"{name}, which has a step() of its own,")


def require_idle_trainer(optimizer: Any) -> None:
    """Other loops are found out at their first `step()`, when weights have moved."""
    if not (arguments := _trainer_arguments(optimizer)):
        return
    for name, idle in (("max_grad_norm", 0), ("gradient_accumulation_steps", 1), ("fp16", False)):
        if (getattr(arguments, name) or idle) > idle:
            raise needs_all_gradients(f"Trainer's {name}", f"pass {name}={idle} to Trainer")
    warn(
        "with gradient_release, the grad_norm that Trainer logs is that of the last few gradients",
    )


def trainer_only_measures(optimizer: Any) -> bool:
    """Told not to clip, Trainer clips to infinity, which some versions do by multiplying by 1."""
    return bool((arguments := _trainer_arguments(optimizer)) and not arguments.max_grad_norm)


def _trainer_arguments(optimizer: Any) -> Any:
    """Those of Hugging Face's Trainer, if one is at work with this optimizer."""

    def drives_it(each: Any) -> bool:
        groups = getattr(getattr(each, "optimizer", None), "param_groups", None)
        return hasattr(each, "args") and groups is optimizer.param_groups

    # On CUDA, a backward pass has a thread of its own.
    found = (caller("Trainer", frame) for frame in sys._current_frames().values())
    return next((each.args for each in found if drives_it(each)), None)
