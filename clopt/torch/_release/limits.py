"""What gradient release cannot work with."""

from typing import Any

from torch import distributed as dist

from clopt.torch import _views as views

_NEED_ALL = ("max_grad_norm", "scaler", "skip_nonfinite")


def needs_all_gradients(what: str, remedy: str = "leave out one or the other") -> ValueError:
    return ValueError(
        f"{what} needs all gradients at once, and with gradient_release they never exist; {remedy}"
    )


def not_yet_averaged() -> ValueError:
    return ValueError(
        "gradient_release would use each rank's gradients before they are averaged; shard the "
        "whole model over all ranks with FSDP2, or leave gradient_release out"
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
    if dist.is_available() and dist.is_initialized():
        for group in vars(optimizer).get("param_groups", ()):
            for param in group["params"]:
                if param.requires_grad and not param.is_meta:
                    _require_averaged(param)
    if optimizer._parts and optimizer._parts.stepper.sums_over_tensors:
        raise needs_all_gradients(name)


def _require_averaged(param: Any) -> None:
    """Under FSDP2, a weight's hook runs once its gradient has been averaged over the weight's mesh.

    Any other weight does not tell whether DDP, or a loop of the user's, is going to do that later.
    """
    mesh = param.device_mesh if views.is_distributed(param) else None
    if (1 if mesh is None else mesh.size()) < dist.get_world_size():
        raise not_yet_averaged()
    if mesh is not None and param.device.type != mesh.device_type:
        raise ValueError(
            "gradient_release might use gradients that FSDP2 is still copying to the host; in the "
            "place of its CPUOffloadPolicy, pass offload=True to the optimizer"
        )
