"""Setting up a Hugging Face Trainer to use clopt's optimizer and loss."""

import logging
import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from clopt import _adapters
from clopt._optim.builtin.adam import AdamW
from clopt._params.groups import defaults_of
from clopt.torch._fuse import model as fusing
from clopt.torch._fuse.refusal import CannotFuseError
from clopt.torch._muon_groups import muon_groups
from clopt.torch._optimizer import TorchOptimizer
from clopt.torch._release import limits

Trainer = TypeVar("Trainer")

_log = logging.getLogger("clopt")
_ADAMW = _adapters.adapted(AdamW, TorchOptimizer, "clopt.torch")
# Trainer asks for the gradients' norm before the step that takes it. This holds its place.
_NORM_OF_THE_STEP = float("nan")


def configure_trainer(
    trainer: Trainer, optimizer: type[Any] = _ADAMW, *, fuse_loss: bool = True, **options: Any
) -> Trainer:
    """Set up a Hugging Face `Trainer`, or any subclass such as TRL's, before `train()`.

    `optimizer` is a class of clopt.torch. Its rate, betas, epsilon, weight decay and clipping limit
    come from the `TrainingArguments`, unless `options` has them. The step does the clipping, and
    the logged `grad_norm` is the true one. Muon gets `muon_groups`. With `fuse_loss`, the loss is
    fused wherever the trainer needs no logits, evaluation included. Returns the same trainer.

    Raises ValueError, and changes nothing, for a setting that cannot be honoured.
    """
    from transformers import Trainer as HuggingFaceTrainer

    if not isinstance(trainer, HuggingFaceTrainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}; pass a transformers.Trainer")
    if not (isinstance(optimizer, type) and issubclass(optimizer, TorchOptimizer)):
        raise TypeError(f"optimizer is {optimizer!r}; pass a class such as clopt.torch.AdamW")
    setup = _Setup(trainer, optimizer, options, fuse_loss)
    setup.require_possible()
    setup.install()
    return trainer


class _Setup:
    """Wraps a few methods of one trainer. Each wrapper takes the trainer's own method first.

    The trainer's arguments are read when training starts, since a search over hyperparameters
    changes them. They are never written, since other trainers may share them.
    """

    _WRAPPED = "create_optimizer", "create_scheduler", "training_step", "prediction_step", "log"

    def __init__(
        self, trainer: Any, kind: type[TorchOptimizer], options: dict[str, Any], fuses: bool
    ) -> None:
        self._trainer, self._kind, self._options, self._fuses = trainer, kind, options, fuses
        self._defaults = defaults_of(kind._kind._declaration)
        self._is_muon = "use_muon" in self._defaults
        self._is_about_to_step = False

    def require_possible(self) -> None:
        trainer, arguments = self._trainer, self._trainer.args
        keywords = self._keywords()
        releases = keywords.get("gradient_release")
        if trainer.is_deepspeed_enabled or arguments.deepspeed:
            _refuse("DeepSpeed steps and clips by itself", "use FSDP2 or DDP instead")
        if trainer.optimizer is not None or trainer.lr_scheduler is not None:
            _refuse(
                "the trainer already has an optimizer or a scheduler",
                "leave out its `optimizers`, and configure it before train()",
            )
        if trainer.optimizer_cls_and_kwargs is not None:
            _refuse("the trainer has optimizer_cls_and_kwargs", "pass them to this call instead")
        if not _is_stock(trainer, "get_optimizer_cls_and_kwargs"):
            _refuse_own_optimizer(trainer)
        name = getattr(arguments.optim, "value", arguments.optim)
        if self._kind is _ADAMW and not re.match("(paged_)?adamw", name):
            _refuse(
                f"the arguments ask for optim={name!r}, and this would train with AdamW",
                "leave that out, or pass the class of clopt.torch that you want",
            )
        if trainer.is_fsdp_enabled and not getattr(trainer.accelerator, "is_fsdp2", False):
            _refuse("the first version of FSDP flattens the weights", "use FSDP2")
        if self._is_muon and trainer.is_fsdp_enabled:
            _refuse("Muon needs each matrix whole, and FSDP shards them", "use DDP")
        if keywords.get("scaler") or callable(keywords["lr"]):
            _refuse(
                "Trainer scales the loss and schedules the rate itself",
                "use the arguments fp16 and lr_scheduler_type, and not a scaler or a schedule",
            )
        if releases and keywords["max_grad_norm"]:
            raise limits.needs_all_gradients("clipping", "set max_grad_norm=0 in the arguments")
        if releases and trainer.accelerator.scaler is not None:
            raise limits.needs_all_gradients("fp16's loss scaling", "train with bf16")
        # An optimizer checks its options at once. For a weight with no memory, it does no more.
        self._kind([nn.Parameter(torch.empty(1, device="meta"))], **keywords)

    def install(self) -> None:
        trainer = self._trainer
        for owner, name in [
            *((trainer, name) for name in self._WRAPPED),
            (trainer.accelerator, "clip_grad_norm_"),
        ]:
            own = getattr(owner, name)
            if isinstance(getattr(getattr(own, "func", None), "__self__", None), _Setup):
                own = own.args[0]  # The trainer has been configured before.
            setattr(owner, name, partial(getattr(self, name), own))
        self._fuse()

    def _keywords(self) -> dict[str, Any]:
        """The optimizer's keywords: the trainer's arguments, unless an option replaces them."""
        arguments = self._trainer.args
        keywords = {"lr": arguments.learning_rate, "max_grad_norm": arguments.max_grad_norm}
        if arguments.weight_decay or "weight_decay" in self._defaults:
            keywords["weight_decay"] = arguments.weight_decay
        prefix = "adamw_" if self._is_muon else ""
        if betas := self._defaults.get(f"{prefix}betas"):
            keywords[f"{prefix}betas"] = arguments.adam_beta1, arguments.adam_beta2, *betas[2:]
            if f"{prefix}eps" in self._defaults:
                keywords[f"{prefix}eps"] = arguments.adam_epsilon
        keywords |= self._options
        if not keywords["max_grad_norm"]:
            # With no limit, the step still takes the norm for the log, if it has all gradients.
            keywords["max_grad_norm"] = None if keywords.get("gradient_release") else math.inf
        return keywords

    def _groups(self, model: nn.Module, decay: float | None) -> list[dict[str, Any]]:
        """As Trainer's own, in which biases and norms do not decay."""
        names = set(self._trainer.get_decay_parameter_names(model))
        decayed = {param for name, param in model.named_parameters() if name in names}
        trained = [param for param in model.parameters() if param.requires_grad]
        kinds = muon_groups(model) if self._is_muon else [{"params": trained}]
        if decay is None:
            return kinds
        groups = [
            kind | {"params": [p for p in kind["params"] if (p in decayed) == decays]} | own
            for kind in kinds
            for decays, own in ((True, {"weight_decay": decay}), (False, {"weight_decay": 0.0}))
        ]
        # A stock trainer's checkpoint has both of its groups, even if one is empty.
        return [group for group in groups if group["params"] or not self._is_muon]

    def _fuse(self) -> None:
        """Fuse the loss, or say once why it stays as it is."""
        if self._fuses and (reason := self._try_to_fuse()):
            self._fuses = False
            if self._trainer.is_world_process_zero():
                _log.warning("clopt leaves the loss as it is: %s.", reason)

    def _try_to_fuse(self) -> str | None:
        trainer = self._trainer
        if fusing.belongs_to_trl(trainer.model):
            return "TRL takes the loss itself, with a fused head of its own or from the logits"
        if fusing.language_model(trainer.model) is None:
            return "the model has no output layer over tokens"
        if trainer.label_smoother or trainer.compute_loss_func:
            return "label smoothing and compute_loss_func take the logits"
        if not _is_stock(trainer, "compute_loss"):
            return (
                "the trainer's own compute_loss may read the logits. If it does not, call "
                "clopt.torch.fuse_loss(model)"
            )
        try:
            fusing.fuse_loss(trainer.model)
        except CannotFuseError as error:
            return f"the model cannot be fused, because {error.reason}"
        return None

    def _optimizer(self) -> TorchOptimizer:
        if not isinstance(found := _unwrapped(self._trainer.optimizer), self._kind):
            _refuse_own_optimizer(self._trainer)
        return found

    def create_optimizer(self, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        trainer = self._trainer
        self._fuse()  # By now, model_init may have made a new model, or Liger a new `forward`.
        options = self._keywords()
        groups = {"params": self._groups(trainer.model, options.get("weight_decay"))}
        trainer.optimizer_cls_and_kwargs = self._kind, options | groups
        if trainer.is_fsdp_enabled:
            # The weights are not sharded yet, and each rank would allocate the whole model's state.
            trainer.optimizer_cls_and_kwargs = _Placeholder, groups
        try:
            return own(*arguments, **keywords)
        finally:
            trainer.optimizer_cls_and_kwargs = None

    def create_scheduler(self, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        trainer = self._trainer
        if isinstance(found := _unwrapped(trainer.optimizer), _Placeholder):
            made = self._kind(found.param_groups, **self._keywords())
            is_prepared = found is not trainer.optimizer
            trainer.optimizer = trainer.accelerator.prepare_optimizer(made) if is_prepared else made
            keywords.pop("optimizer", None)  # The default is the trainer's.
        return own(*arguments, **keywords)

    def training_step(self, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        is_last, self._is_about_to_step = self._trainer.accelerator.sync_gradients, False
        optimizer = self._optimizer()
        with nullcontext() if is_last else optimizer.accumulating():
            loss = own(*arguments, **keywords)
        self._is_about_to_step = is_last
        return loss

    def clip_grad_norm_(
        self, own: Callable[..., Any], parameters: Any, max_norm: float, norm_type: float = 2
    ) -> Any:
        """Leave out Trainer's own call before a step. A user's calls go through."""
        is_trainers = max_norm in (self._trainer.args.max_grad_norm, math.inf)
        is_trainers, self._is_about_to_step = is_trainers and self._is_about_to_step, False
        if not is_trainers:
            return own(parameters, max_norm, norm_type)
        if self._optimizer().max_grad_norm is None:  # Released gradients can tell their norm.
            return own(parameters, math.inf)
        return _NORM_OF_THE_STEP

    def log(self, own: Callable[..., Any], logs: dict[str, Any], *rest: Any, **more: Any) -> Any:
        if logs.get("grad_norm") is _NORM_OF_THE_STEP:  # Only a logged step is waited for.
            step = self._optimizer().last_step
            norm = step and step.grad_norm
            logs["grad_norm"] = math.inf if norm is None else norm  # fp16 has overflowed.
        return own(logs, *rest, **more)

    def prediction_step(
        self,
        own: Callable[..., Any],
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        if prediction_loss_only and self._fuses and _is_stock(self._trainer, "prediction_step"):
            self._fuse()  # Liger may have replaced the model's `forward`.
            inputs = {**inputs, "skip_logits": True} if self._fuses else inputs
        return own(model, inputs, prediction_loss_only, *arguments, **keywords)


class _Placeholder(torch.optim.Optimizer):
    """Holds the groups, and no state, while accelerate puts the sharded weights into them."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, {})


def _unwrapped(optimizer: object) -> object:
    """accelerate wraps an optimizer once it has prepared it."""
    return getattr(optimizer, "optimizer", optimizer)


def _is_stock(trainer: object, method: str) -> bool:
    """Whether the trainer has this method from transformers, and not from a subclass."""
    found = getattr(trainer, method)
    found = found.args[0] if isinstance(found, partial) and found.args else found
    return str(getattr(found, "__module__", "")).startswith("transformers.")


def _refuse_own_optimizer(trainer: object) -> NoReturn:
    _refuse(
        f"{type(trainer).__name__} makes an optimizer of its own",
        "make one of clopt.torch there, and do not configure the trainer",
    )


def _refuse(problem: str, remedy: str) -> NoReturn:
    raise ValueError(f"configure_trainer: {problem}; {remedy}")
