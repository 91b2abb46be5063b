"""The private side of torch.optim.Optimizer, on which schedulers, profilers and wrappers rely."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from clopt.torch._adapter import TorchAdapter
from clopt.torch._grad_scaler import WorksWithGradScaler
from clopt.torch._release.hooks import Release


class Base(WorksWithGradScaler):
    _adapter: TorchAdapter | None
    _release: Release | None
    _turn: AbstractContextManager[object]  # a lock, by which threads take turns
    _schedules: dict[int, Callable[[int], float]]  # by group, as the rates were last seen

    def __setattr__(self, name: str, value: Any) -> None:
        """A scheduler's constructor announces itself only by wrapping `step`."""
        if name == "step" and hasattr(value, "_wrapped_by_lr_sched"):
            self._schedules |= self._current_schedules()
            for k, schedule in self._schedules.items():
                self.param_groups[k].pop("initial_lr", None)  # A later scheduler would take it up.
                self.param_groups[k]["lr"] = schedule  # CyclicLR has overwritten it by now.
            if self._schedules:
                raise _two_schedules(min(self._schedules))
        super().__setattr__(name, value)

    def _follow_schedules(self) -> None:
        """Note which rates are schedules. Raises if a torch scheduler has overwritten one."""
        groups = self.param_groups
        for k, schedule in self._schedules.items():
            # Every scheduler leaves this key, even if it was given a wrapper of the optimizer.
            if k < len(groups) and not callable(groups[k]["lr"]) and "initial_lr" in groups[k]:
                groups[k]["lr"] = schedule
                raise _two_schedules(k)
        self._schedules = self._current_schedules()

    def _current_schedules(self) -> dict[int, Callable[[int], float]]:
        return {
            k: group["lr"] for k, group in enumerate(self.param_groups) if callable(group["lr"])
        }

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


def _two_schedules(group: int) -> TypeError:
    return TypeError(
        f"the lr of group {group} is a clopt schedule, which a torch scheduler would overwrite; "
        "use one or the other. To go over to the scheduler, first set optimizer.lr to a number"
    )
