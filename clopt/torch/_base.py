"""The private side of torch.optim.Optimizer, on which GradScaler, profilers and wrappers rely."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from clopt._errors import warn
from clopt._optim.clipping import StepResult
from clopt._setting import Setting
from clopt.torch._adapter import TorchAdapter
from clopt.torch._release import Release
from clopt.torch._release_limits import needs_all_gradients
from clopt.torch._weights import all_params


class Base(torch.optim.Optimizer):
    _adapter: TorchAdapter | None
    _release: Release | None
    _turn: AbstractContextManager[object]  # a lock, by which threads take turns
    #: What the last step found: `.skipped` and `.grad_norm`.
    last_step: StepResult | None

    def _unscales_itself(self) -> bool:
        """Whether GradScaler is to leave unscaling and skipping to the step.

        It must for float16 gradients. Otherwise that would make Lightning refuse to clip, and
        hide skipped steps from accelerate.
        """
        if isinstance(sys._getframe(2).f_locals.get("self"), torch.amp.GradScaler):
            if self._release:
                raise needs_all_gradients("GradScaler", "train in bfloat16, which needs none")
            self.last_step = StepResult(None, skipped=True)  # unless it goes on to call `step`
        halves = (p for p in all_params(self.param_groups) if p.dtype == torch.float16)
        return any(param.requires_grad or param.grad is not None for param in halves)

    _step_supports_amp_scaling = Setting(_unscales_itself)

    def __setattr__(self, name: str, value: Any) -> None:
        """A scheduler announces itself only by wrapping `step`."""
        if (
            name == "step"
            and hasattr(value, "_wrapped_by_lr_sched")
            and any(callable(group["lr"]) for group in self.param_groups)
        ):
            warn(
                "lr is a schedule, which a torch scheduler will fail on or overwrite; use one or "
                "the other",
            )
        super().__setattr__(name, value)

    @property
    def state(self) -> Any:
        """As torch's. On CUDA, reading it waits for the last step."""
        if "state" not in self.__dict__:  # A wrapper, such as Lightning's, then passes it on.
            raise AttributeError("state")
        if self._adapter:
            with self._turn:
                self._adapter.state_is_read()
        return self.__dict__["state"]

    @state.setter
    def state(self, state: Any) -> None:
        if adapter := self.__dict__.get("_adapter"):
            adapter.visible.within_reach = True
        self.__dict__["state"] = state

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper for `step`, which costs more than the launches, only when needed."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Base, *arguments: Any, **options: Any) -> Any:
            observed = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
            )
            return (wrapped if observed else func)(self, *arguments, **options)

        return step
