"""`configure_trainer`, and the settings that it refuses."""

from typing import Any, TypeVar

import torch
from torch import nn

from clopt.torch._optimizer import TorchOptimizer
from clopt.torch._release.limits import needs_all_gradients, not_yet_averaged
from clopt.torch._trainer.recipe import ADAMW, Recipe, refuse
from clopt.torch._trainer.wrappers import Wrappers, is_stock, refuse_own_optimizer

Trainer = TypeVar("Trainer")


def configure_trainer(
    trainer: Trainer, optimizer: type[Any] = ADAMW, *, fuse_loss: bool = True, **options: Any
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
    recipe = Recipe(trainer, optimizer, options)
    _require_no_other_optimizer(trainer)
    _require_possible(trainer, recipe)
    # The constructor checks the options. For a weight on meta, it opens no device.
    optimizer([nn.Parameter(torch.empty(1, device="meta"))], **recipe.keywords())
    Wrappers(trainer, recipe, fuse_loss).install()
    return trainer


def _require_no_other_optimizer(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled or trainer.args.deepspeed:
        refuse("DeepSpeed steps and clips by itself", "use FSDP2 or DDP instead")
    if trainer.optimizer is not None or trainer.lr_scheduler is not None:
        refuse(
            "the trainer already has an optimizer or a scheduler",
            "leave out its `optimizers`, and configure it before train()",
        )
    if trainer.optimizer_cls_and_kwargs is not None:
        refuse("the trainer has optimizer_cls_and_kwargs", "pass them to this call instead")
    if not is_stock(trainer, "get_optimizer_cls_and_kwargs"):
        refuse_own_optimizer(trainer)


def _require_possible(trainer: Any, recipe: Recipe) -> None:
    arguments, keywords = trainer.args, recipe.keywords()
    if trainer.is_fsdp_enabled and not getattr(trainer.accelerator, "is_fsdp2", False):
        refuse("the first version of FSDP flattens the weights", "use FSDP2")
    if keywords.get("scaler") or callable(keywords["lr"]):
        refuse(
            "Trainer scales the loss and schedules the rate itself",
            "use the arguments fp16 and lr_scheduler_type, and not a scaler or a schedule",
        )
    if recipe.defaults["lr"] == 1 and keywords["lr"] == type(arguments).learning_rate:
        refuse(
            f"{recipe.kind.__name__} finds its own step size, and would barely move at the "
            f"arguments' default rate of {keywords['lr']}",
            "set learning_rate=1",
        )
    if not recipe.releases:
        return
    if keywords["max_grad_norm"]:
        raise needs_all_gradients("clipping", "set max_grad_norm=0 in the arguments")
    if arguments.world_size > 1 and not trainer.is_fsdp_enabled:
        raise not_yet_averaged()
    if trainer.accelerator.scaler is not None:
        raise needs_all_gradients("fp16's loss scaling", "train with bf16")
    if arguments.auto_find_batch_size:
        refuse(
            "with gradient_release, a backward pass that runs out of memory has already moved some "
            "weights",
            "leave out auto_find_batch_size",
        )
