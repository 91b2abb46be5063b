"""One call of a Hugging Face model whose loss is fused.

The model's own `forward` still runs, and so does its own loss function. For that call, its output
layer returns a stand-in, and the fused loss is taken when that reaches torch's `cross_entropy`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from clopt.torch._fuse.layers import Finish, Layer, OtherLayer, PlainLayer, is_plain
from clopt.torch._fuse.logits import Logits
from clopt.torch._fuse.refusal import refuse
from clopt.torch._fuse.swapped import Swap, Swapped
from clopt.torch._loss.counting import Count, can_count

_IGNORED = -100


class EarlyCount:
    """The labels that count, from before the model ran, so that the loss need not wait for them.

    A model may change its labels, and too low a count would drop rows. So the count is used only
    for targets that are known to be some of these labels.
    """

    def __init__(self, labels: Tensor) -> None:
        self._labels, self._version, self._count = labels, labels._version, Count(labels, _IGNORED)
        self._is_in_causal_loss = False

    @classmethod
    def of(cls, labels: object) -> "EarlyCount | None":
        if torch.compiler.is_compiling() or type(labels) is not Tensor:
            return None
        # A tensor of inference mode has no version.
        return cls(labels) if can_count(labels) and not labels.is_inference() else None

    def swaps(self, model: Any) -> list[Swap]:
        """Watch the causal loss. It shifts the labels into a new tensor, and adds none."""
        from transformers.loss.loss_utils import ForCausalLMLoss

        def watched(logits: object, labels: object, *arguments: Any, **keywords: Any) -> Any:
            shifted = keywords.get("shift_labels")
            self._is_in_causal_loss = (labels if shifted is None else shifted) is self._labels
            try:
                return ForCausalLMLoss(logits, labels, *arguments, **keywords)
            finally:
                self._is_in_causal_loss = False

        is_causal = model.loss_function is ForCausalLMLoss
        return [(model, "_loss_function", watched)] if is_causal else []

    def for_target(self, target: Tensor, ignore_index: int) -> Count | None:
        labels = self._labels
        is_view = (target.data_ptr(), target.nbytes) == (labels.data_ptr(), labels.nbytes)
        is_view &= target.is_contiguous() and labels.is_contiguous()
        is_unchanged = (labels._version, ignore_index) == (self._version, _IGNORED)
        return self._count if is_unchanged and (is_view or self._is_in_causal_loss) else None


class FusedCall:
    def __init__(
        self, model: Any, early: EarlyCount | None = None, empty_mean_is_nan: bool = False
    ) -> None:
        self._model, self._early, self._empty_mean_is_nan = model, early, empty_mean_is_nan
        self.has_logits = self._has_loss = False

    def run(self, forward: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Any:
        """What `forward` returns, with None in the place of the logits."""
        swaps = [self._swap(module) for module in _layers_in(self._model.get_output_embeddings())]
        with Swapped([*swaps, *(self._early.swaps(self._model) if self._early else ())]):
            output = forward(*arguments, **keywords)
        if self.has_logits and not self._has_loss:
            refuse("it takes no cross-entropy of its logits")
        if isinstance(output, dict):
            for key in [key for key, value in output.items() if isinstance(value, Logits)]:
                output[key] = None  # The others keep their places.
        if isinstance(output, tuple):
            return tuple(None if isinstance(each, Logits) else each for each in output)
        return output

    def _swap(self, module: Any) -> Swap:
        """A `forward` for the output layer that returns the stand-in."""
        if module._backward_hooks or module._backward_pre_hooks:
            refuse("its output layer has a backward hook, which would not run")
        # A device map wraps the layer's `forward` in one that fetches its weights.
        is_mapped = "_old_forward" in vars(module) and is_plain(module, module._old_forward)
        name = "_old_forward" if is_mapped else "forward"
        own = vars(module).get(name)

        # For each new `partial`, torch.compile would compile again.
        def forward(input: Tensor, *arguments: object, **keywords: object) -> Logits:
            if arguments or keywords or not isinstance(input, Tensor):
                refuse("its output layer takes other arguments than one tensor")
            if not input.is_floating_point():
                refuse("it names an embedding as its output layer")
            self.has_logits = True
            layer = self._layer(module, own or type(module).forward.__get__(module), input)
            return Logits(layer, input, Finish(), self._take_loss)

        return module, name, forward

    def _layer(self, module: nn.Module, forward: Callable[..., Any], x: Tensor) -> Layer:
        plain = is_plain(module, forward)
        return PlainLayer(module, x) if plain else OtherLayer(module, forward, x)

    def _take_loss(self, logits: Logits, target: Tensor, options: dict[str, Any]) -> Tensor:
        self._has_loss = True
        if hasattr(module := self._model.get_output_embeddings(), "unshard"):
            module.unshard()  # FSDP2 has freed the weights of a layer that it wraps by itself.
        early, own_target = self._early, target.to(logits.device)
        count = early.for_target(target, options["ignore_index"]) if early else None
        loss = logits.layer.loss(logits.x, logits.finish, own_target, count, **options)
        if self._empty_mean_is_nan and options["reduction"] == "mean":
            loss = loss.where((own_target != options["ignore_index"]).any(), torch.nan)
        return loss.to(target.device)


def _layers_in(head: Any) -> list[nn.Module]:
    """peft's `modules_to_save` only chooses between a layer and its copies, which may be plain."""
    if "modules_to_save" in head._modules and len(head.modules_to_save):
        return [head.original_module, *head.modules_to_save.values()]
    return [head]
