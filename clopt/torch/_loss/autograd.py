"""A loss as a node of autograd's graph, and as operators in torch.compile's.

An `early` gradient is computed with the loss, in the same pass over the logits, and is later
multiplied by the upstream one. A late one reads them again, and has the upstream one in it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from clopt.torch import _views as views
from clopt.torch._loss import chunks, kernels
from clopt.torch._loss.kernels import Settings
from clopt.torch._loss.pages import in_huge_pages


def differentiable(
    inputs: Sequence[Tensor],
    target: Tensor,
    weight: Tensor | None,
    settings: Settings,
    overwrite: bool = False,
) -> Tensor:
    """`inputs` are logits with classes last, or rows with a layer's weight and any bias."""
    wanted = tuple(torch.is_grad_enabled() and each.requires_grad for each in inputs)
    early = (
        settings.reduction != "none"  # Each row would have its own factor.
        # In float16, small entries would vanish before the loss scale reached them.
        and torch.float16 not in (settings.dtype, *(each.dtype for each in inputs))
        # A compiled graph may not multiply in place, and a copy of all logits costs more.
        and not (torch.compiler.is_compiling() and len(inputs) == 1)
    )
    overwrite = overwrite and not (_is_recorded() or _has_saved_tensor_hooks())
    apply: Callable[..., Tensor] = _Loss.apply
    loss = apply(settings, wanted, early, overwrite, target, weight, *inputs)
    if torch.compiler.is_compiling() and any(wanted):
        loss = _differentiable_once(loss, list(inputs))
    return loss


def _refuse_second_derivative() -> None:
    """For a backward pass, in which autograd is on only with create_graph=True."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "clopt's cross-entropy has no second derivative, and create_graph=True asks for one; "
            f"{kernels.INSTEAD}"
        )


def _is_recorded() -> bool:
    """Whether a tracer is running. It sees only operators, and would miss a direct launch."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _has_saved_tensor_hooks() -> bool:
    """Under such hooks, as in checkpointing, autograd cannot see that logits were overwritten."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        settings: Settings,
        wanted: tuple[bool, ...],
        early: bool,
        overwrite: bool,
        target: Tensor,
        weight: Tensor | None,
        *inputs: Tensor,
    ) -> Tensor:
        ctx.call = settings, wanted, early, overwrite
        now = [early and each for each in wanted]
        loss, *grads = _run(inputs, target, weight, None, now, settings, overwrite)
        ctx.save_for_backward(*(grads if early else (target, weight, *inputs)))
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        settings, wanted, early, overwrite = ctx.call
        if not torch.compiler.is_compiling():
            _refuse_second_derivative()
        last_use = not (_is_recorded() or torch._C._autograd._get_current_graph_task_keep_graph())
        saved = ctx.saved_tensors
        if not early:
            target, weight, *inputs = saved
            upstream = upstream.expand(inputs[0].shape[:-1])
            overwrite = overwrite and last_use
            grads = _run(inputs, target, weight, upstream, wanted, settings, overwrite)[1:]
        elif last_use:
            _multiply(grads := list(saved), upstream)
        else:
            grads = _multiplied(list(saved), upstream)
        rest = iter(grads)
        return (None,) * 6 + tuple(next(rest) if each else None for each in wanted)


def _run(
    inputs: Sequence[Tensor],
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor | None,
    wanted: Sequence[bool],
    settings: Settings,
    overwrite: bool,
) -> list[Tensor]:
    """The loss, and each wanted gradient."""
    if _is_recorded():
        return list(_operator(list(inputs), target, weight, upstream, list(wanted), *settings))
    return _untraced(inputs, target, weight, upstream, wanted, settings, overwrite)


def _evaluate(
    inputs: Sequence[Tensor],
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor | None,
    wanted: Sequence[bool],
    settings: Settings,
    overwrite: bool = False,
) -> list[Tensor]:
    labels = ("target", "weight", "the upstream gradient", "input", "linear_weight", "linear_bias")
    for label, tensor in zip(labels, (target, weight, upstream, *inputs), strict=False):
        if tensor is not None:
            views.require_memory(label, tensor)
    if len(inputs) > 1:
        return chunks.evaluate(inputs, target, weight, upstream, wanted, settings)
    (logits,) = inputs
    overwrite = overwrite and wanted[0] and _can_be_written(logits, target, weight)
    grad = None
    if wanted[0]:
        grad = logits.detach() if overwrite else in_huge_pages(torch.empty_like(logits))
    loss = settings.empty_loss(logits)
    others = {"targets": target, "weight": weight, "upstream": upstream, "grad": grad}
    kernels.cross_entropy(settings.options(), logits, loss=loss, **others)
    if overwrite:  # Another node that has saved the logits will now say so.
        torch.autograd.graph.increment_version(logits)
    return [loss] if grad is None else [loss, grad]


def _can_be_written(logits: Tensor, *others: Tensor | None) -> bool:
    storage = logits.untyped_storage()
    shared = any(each is not None and each.untyped_storage() is storage for each in others)
    return not (shared or views.layout(logits).repeats or logits.is_neg())


# Even when torch.compile gives up on a caller, it tries to trace the functions that it calls.
_untraced: Callable[..., list[Tensor]] = torch._disable_dynamo(_evaluate)  # type: ignore[attr-defined]
_multiply: Callable[..., None] = torch._disable_dynamo(kernels.multiply)  # type: ignore[attr-defined]

# torch.compile then leaves them out of its CUDA graphs.
_TAGS = [torch.Tag.cudagraph_unsafe]
_SCHEMA = (
    "(Tensor[] inputs, Tensor target, Tensor? weight, Tensor? upstream, bool[] wanted, "
    "ScalarType dtype, str reduction, int ignore_index, float label_smoothing, float z_loss, "
    "float? softcap) -> Tensor[]"
)
_CHAIN_SCHEMA = "(Tensor[] grads, Tensor upstream) -> Tensor[]"


@torch.library.custom_op("clopt::cross_entropy", mutates_args=(), schema=_SCHEMA, tags=_TAGS)
def _operator(*arguments: Any) -> list[Tensor]:
    inputs, target, weight, upstream, wanted, *settings = arguments
    return _evaluate(inputs, target, weight, upstream, wanted, Settings(*settings))


@_operator.register_fake
def _(*arguments: Any) -> list[Tensor]:
    (x, *layer), _, _, _, wanted, *rest = arguments
    settings = Settings(*rest)
    dx = x.new_empty(x.shape, dtype=settings.dtype) if layer else torch.empty_like(x)
    grads = [dx, *(each.new_empty(each.shape) for each in layer)]
    return [settings.empty_loss(x), *(g for g, wants in zip(grads, wanted, strict=True) if wants)]


@torch.library.custom_op("clopt::chain", mutates_args=(), schema=_CHAIN_SCHEMA, tags=_TAGS)
def _multiplied(grads: list[Tensor], upstream: Tensor) -> list[Tensor]:
    kernels.multiply(copies := [grad.clone() for grad in grads], upstream)
    return copies


@_multiplied.register_fake
def _(grads: list[Tensor], upstream: Tensor) -> list[Tensor]:
    return [torch.empty_like(grad) for grad in grads]


@torch.library.custom_op("clopt::differentiable_once", mutates_args=())
def _differentiable_once(loss: Tensor, inputs: list[Tensor]) -> Tensor:
    """The loss again, with a backward pass that refuses a second derivative when it is compiled.

    torch.compile traces `_Loss.backward` only once, so a check there would not run again.
    """
    return loss.clone()


def _save_inputs(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1])


def _checked_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, list[None]]:
    _refuse_second_derivative()
    # Most back ends trace this too. In torch 2.11 they refuse only if it uses one of the inputs.
    inputs = list(ctx.saved_tensors)
    return _differentiable_once(upstream, inputs), [None] * len(inputs)


_differentiable_once.register_fake(lambda loss, inputs: torch.empty_like(loss))
_differentiable_once.register_autograd(_checked_backward, setup_context=_save_inputs)
