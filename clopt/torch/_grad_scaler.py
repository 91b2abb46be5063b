"""Stepping under torch's GradScaler, which talks to an optimizer through three attributes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from clopt._optim.clipping import StepResult
from clopt._optim.stall import TOO_MANY, warn_of_stall
from clopt.torch import _views as views
from clopt.torch._weights import all_params

_SCALER_STEP = torch.amp.GradScaler.step.__code__


class WorksWithGradScaler(torch.optim.Optimizer):
    """GradScaler has two ways to step. In both, `step` is not called when a step is skipped.

    Usually it unscales the gradients itself. It refuses to do so for float16 gradients, so for
    those it is told to set `grad_scale` and `found_inf`, and to leave the rest to the optimizer.
    Lightning refuses to clip with an optimizer that always works that way.
    """

    #: What the last step found: `.skipped` and `.grad_norm`.
    last_step: StepResult | None = None
    _scaler_skips = 0  # in a row. `step` sets it back to 0.
    _hidden_step: Callable[..., Any] | None = None

    def _require_scalable(self) -> None:
        """Raise if this optimizer cannot be used with a GradScaler."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        params = all_params(self.param_groups)
        # When GradScaler skips in its usual way, reading this is all that it does to an optimizer.
        caller = (frame := inspect.currentframe()) and frame.f_back
        if caller and caller.f_code is _SCALER_STEP:
            self._require_scalable()
            self._presume_skipped(params)
        halves = (param for param in params if param.dtype == torch.float16)
        return any(param.requires_grad or param.grad is not None for param in halves)

    def _presume_skipped(self, params: list[torch.Tensor]) -> None:
        self.last_step = StepResult(None, skipped=True)
        self._scaler_skips += 1
        if self._scaler_skips == TOO_MANY and not all(
            param.grad is None or views.values_of(param.grad).isfinite().all() for param in params
        ):
            warn_of_stall(TOO_MANY)

    @property
    def found_inf(self) -> torch.Tensor:
        """While it is set and not 0, `step` does nothing.

        accelerate wraps `step`, and takes a step for skipped only if its wrapper is not called.
        """
        if "found_inf" not in vars(self):
            raise AttributeError("found_inf")
        found: torch.Tensor = vars(self)["found_inf"]
        return found

    @found_inf.setter
    def found_inf(self, found: torch.Tensor | None) -> None:
        self._show_step()
        vars(self)["found_inf"] = found
        if found is not None and found:
            self._hidden_step = vars(self).get("step")
            vars(self)["step"] = self._skip

    @found_inf.deleter
    def found_inf(self) -> None:
        self._show_step()
        del vars(self)["found_inf"]

    def _skip(self, closure: Callable[[], Any] | None = None) -> Any:
        self.last_step = StepResult(None, skipped=True)
        with torch.enable_grad():
            return closure and closure()

    def _show_step(self) -> None:
        if vars(self).get("step") == self._skip:
            del vars(self)["step"]
        if self._hidden_step:
            vars(self)["step"], self._hidden_step = self._hidden_step, None
