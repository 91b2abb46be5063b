"""What gradient release cannot work with."""

from typing import Any

import torch

_NEED_ALL = ("max_grad_norm", "scaler", "skip_nonfinite")


def needs_all_gradients(what: str, remedy: str = "leave out one or the other") -> ValueError:
    return ValueError(
        f"{what} needs all gradients at once, and with gradient_release they never exist; {remedy}"
    )


def require_possible(optimizer: Any) -> None:
    """Raise ValueError if the optimizer's settings or its rule, as far as known yet, forbid it."""
    settings, name = optimizer._settings, type(optimizer).__name__
    for option in filter(settings.get, _NEED_ALL):
        raise needs_all_gradients(option)
    if settings["missing_grad"] != "skip":
        raise needs_all_gradients(f"missing_grad={settings['missing_grad']!r}")
    if settings["capturable"]:
        raise ValueError(
            "capturable does not work with gradient_release; leave out one or the other"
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
    if optimizer._parts and optimizer._parts.stepper.sums_over_tensors:
        raise needs_all_gradients(name)
