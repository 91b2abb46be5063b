"""What a configured Trainer does differently. It wraps a few of that one trainer's methods."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch

from clopt.torch._fuse import model as fusing
from clopt.torch._fuse.refusal import CannotFuseError
from clopt.torch._trainer.recipe import Recipe, refuse

Method = Callable[..., Any]

_log = logging.getLogger("clopt")
# Trainer asks for the gradients' norm before the step that takes it. This holds its place.
_NORM_OF_THE_STEP = float("nan")


class Wrappers:
    """Each public method but `install` replaces the trainer's, and takes that one as `own`."""

    _OF_THE_TRAINER = (
        "train",
        "create_optimizer",
        "create_scheduler",
        "training_step",
        "compute_loss",
        "prediction_step",
        "log",
        "save_model",
    )

    def __init__(self, trainer: Any, recipe: Recipe, fuses: bool) -> None:
        self._trainer, self._recipe, self._fuses = trainer, recipe, fuses
        self._limit, self._is_about_to_step = recipe.limit(), False

    def install(self) -> None:
        places = [(self._trainer, name) for name in self._OF_THE_TRAINER]
        for owner, name in [*places, (self._trainer.accelerator, "clip_grad_norm_")]:
            setattr(owner, name, partial(getattr(self, name), _own_method(owner, name)))
        self._fused()  # The log says now, and not at the first step, if that cannot be done.

    def train(self, own: Method, *arguments: Any, **keywords: Any) -> Any:
        result = own(*arguments, **keywords)
        self._show_final_weights()
        return result

    def create_optimizer(self, own: Method, *arguments: Any, **keywords: Any) -> Any:
        trainer, recipe = self._trainer, self._recipe
        if trainer.is_fsdp_enabled:
            # The weights are not sharded yet, and each rank would allocate the whole model's state.
            trainer.optimizer_cls_and_kwargs = _Placeholder, {"params": recipe.groups()}
        else:
            options = recipe.keywords() | {"params": recipe.groups()}
            trainer.optimizer_cls_and_kwargs = recipe.kind, options
        try:
            return own(*arguments, **keywords)
        finally:
            trainer.optimizer_cls_and_kwargs = None

    def create_scheduler(self, own: Method, *arguments: Any, **keywords: Any) -> Any:
        trainer = self._trainer
        if isinstance(found := _unwrapped(trainer.optimizer), _Placeholder):
            made = self._recipe.kind(found.param_groups, **self._recipe.keywords())
            is_prepared = found is not trainer.optimizer
            trainer.optimizer = trainer.accelerator.prepare_optimizer(made) if is_prepared else made
            keywords.pop("optimizer", None)  # The default is the trainer's.
        return own(*arguments, **keywords)

    def training_step(self, own: Method, *arguments: Any, **keywords: Any) -> Any:
        optimizer, is_last = self._optimizer(), self._trainer.accelerator.sync_gradients
        if (limit := self._recipe.limit()) != self._limit:  # The arguments have been edited.
            optimizer.max_grad_norm = self._limit = limit
        self._is_about_to_step = False
        with nullcontext() if is_last else optimizer.accumulating():
            loss = own(*arguments, **keywords)
        self._is_about_to_step = is_last
        return loss

    def clip_grad_norm_(
        self, own: Method, parameters: Any, max_norm: float, norm_type: float = 2
    ) -> Any:
        """Leave out Trainer's own call before a step. A user's calls go through."""
        is_first_call, self._is_about_to_step = self._is_about_to_step, False
        if not (is_first_call and max_norm in (self._trainer.args.max_grad_norm, math.inf)):
            return own(parameters, max_norm, norm_type)
        if self._optimizer().max_grad_norm is None:
            # Under gradient release the step takes no norm. This takes it, and clips nothing.
            return own(parameters, math.inf)
        return _NORM_OF_THE_STEP

    def log(self, own: Method, logs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        if logs.get("grad_norm") is _NORM_OF_THE_STEP:  # Only a logged step is waited for.
            step = self._optimizer().last_step
            norm = step and step.grad_norm
            logs["grad_norm"] = math.inf if norm is None else norm  # None if fp16 has overflowed
        return own(logs, *arguments, **keywords)

    def compute_loss(self, own: Method, *arguments: Any, **keywords: Any) -> Any:
        returns_outputs = arguments[2] if len(arguments) > 2 else keywords.get("return_outputs")
        with nullcontext() if returns_outputs else self._fused():
            return own(*arguments, **keywords)

    def prediction_step(self, own: Method, *arguments: Any, **keywords: Any) -> Any:
        loss_only = arguments[2] if len(arguments) > 2 else keywords.get("prediction_loss_only")
        needs_no_logits = loss_only and is_stock(self._trainer, "prediction_step")
        with self._fused() if needs_no_logits else nullcontext():
            return own(*arguments, **keywords)

    def save_model(self, own: Method, *arguments: Any, **keywords: Any) -> Any:
        self._show_final_weights()
        return own(*arguments, **keywords)

    def _show_final_weights(self) -> None:
        """A schedule-free optimizer trains at another point. Each training step goes back to it."""
        if hasattr(optimizer := _unwrapped(self._trainer.optimizer), "eval"):
            optimizer.eval()

    def _optimizer(self) -> Any:
        if not isinstance(found := _unwrapped(self._trainer.optimizer), self._recipe.kind):
            refuse_own_optimizer(self._trainer)
        return found

    def _fused(self) -> AbstractContextManager[None]:
        """A block in which the model's loss is fused, if it can be. Other calls keep their logits.

        It looks anew each time, since `model_init` replaces the model, and Liger its `forward`.
        """
        if not self._fuses:
            return nullcontext()
        model = _bare_model(self._trainer.model)
        if (reason := self._who_needs_logits(model)) is None:
            try:
                return fusing.fused_within(model)
            except CannotFuseError as error:
                reason = f"the model cannot be fused, because {error.reason}"
        self._fuses = False
        if self._trainer.is_world_process_zero():
            _log.warning("clopt leaves the loss as it is: %s.", reason)
        return nullcontext()

    def _who_needs_logits(self, model: Any) -> str | None:
        trainer = self._trainer
        if any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
            return "TRL takes the loss itself, with a fused head of its own or from the logits"
        if trainer.label_smoother or trainer.compute_loss_func:
            return "label smoothing and compute_loss_func take the logits"
        advice = "may read the logits. If it does not, call clopt.torch.fuse_loss(model)"
        if not is_stock(trainer, "compute_loss"):
            return f"the trainer's own compute_loss {advice}"
        if (inner := fusing.language_model(model)) is None:
            return "the model has no output layer over tokens"
        return None if inner is model else f"the module around the language model {advice}"


class _Placeholder(torch.optim.Optimizer):
    """Holds the groups, and no state, while accelerate puts the sharded weights into them."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, {})


def _unwrapped(optimizer: object) -> Any:
    """accelerate wraps an optimizer once it has prepared it."""
    return getattr(optimizer, "optimizer", optimizer)


def _bare_model(model: Any) -> Any:
    """The model inside the wrappers of torch.compile and peft, which do not read its logits."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _own_method(owner: object, name: str) -> Any:
    """The method as it was before any call of `configure_trainer`."""
    found = getattr(owner, name)
    is_ours = isinstance(found, partial) and isinstance(
        getattr(found.func, "__self__", 0), Wrappers
    )
    return found.args[0] if is_ours else found


def is_stock(trainer: object, method: str) -> bool:
    """Whether the trainer has this method from transformers, and not from a subclass."""
    return str(getattr(_own_method(trainer, method), "__module__", "")).startswith("transformers.")


def refuse_own_optimizer(trainer: object) -> NoReturn:
    refuse(
        f"{type(trainer).__name__} makes an optimizer of its own",
        "make one of clopt.torch there, and do not configure the trainer",
    )
