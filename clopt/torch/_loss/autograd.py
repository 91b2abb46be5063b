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
from clopt.torch._loss.counting import Count
from clopt.torch._loss.kernels import Settings
from clopt.torch._loss.pages import in_huge_pages

# By the place of each result that has a gradient.
_UPSTREAMS = "upstream", "entropy_upstream"


def differentiable(
    inputs: Sequence[Tensor],
    target: Tensor,
    constants: Sequence[Tensor],
    settings: Settings,
    overwrite: bool = False,
    count: Count | None = None,
) -> list[Tensor]:
    """The results. `inputs` are logits with classes last, or rows with a layer's weight and bias.

    `constants` are as `chunks.evaluate` takes them. `count` is the targets', if it is on its way.
    """
    wanted = tuple(torch.is_grad_enabled() and each.requires_grad for each in inputs)
    early = (
        settings.reduction != "none"  # Each row would have its own factor.
        # In float16, small entries would vanish before the loss scale reached them.
        and torch.float16 not in (settings.dtype, *(each.dtype for each in inputs))
        # A compiled graph may not multiply in place, and a copy of all logits costs more.
        and not (torch.compiler.is_compiling() and len(inputs) == 1)
    )
    overwrite = overwrite and not (_is_recorded() or _has_saved_tensor_hooks())
    apply: Callable[..., Sequence[Tensor]] = _Loss.apply
    results = list(apply(settings, wanted, early, overwrite, count, target, *inputs, *constants))
    if torch.compiler.is_compiling() and any(wanted):
        for k in range(1 + settings.entropy):
            results[k] = _differentiable_once(results[k], list(inputs))
    return results


def _refuse_second_derivative() -> None:
    """For a backward pass, in which autograd is on only with create_graph=True."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "clopt's losses have no second derivative, and create_graph=True asks for one; "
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
        count: Count | None,
        target: Tensor,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        """`tensors` are the inputs, which are as many as `wanted`, and then the constants."""
        if len(wanted) > 1 and not _is_recorded():  # The backward pass may need it too.
            count = _untraced_count(target, tensors[1], settings, count)
        ctx.call = settings, wanted, early, overwrite, count, len(tensors)
        now = [early and each for each in wanted]
        made = _run(tensors, target, [], now, settings, overwrite, count)
        results = len(made) - sum(now)
        ctx.save_for_backward(*(made[results:] if early else (target, *tensors)))
        return tuple(made[:results])

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        settings, wanted, early, overwrite, count, given = ctx.call
        if not torch.compiler.is_compiling():
            _refuse_second_derivative()
        last_use = not (_is_recorded() or torch._C._autograd._get_current_graph_task_keep_graph())
        saved = ctx.saved_tensors
        if not early:
            target, *tensors = saved
            by_row = [u.expand(tensors[0].shape[:-1]) for u in upstreams[: 1 + settings.entropy]]
            made = _run(tensors, target, by_row, wanted, settings, overwrite and last_use, count)
            grads = made[len(upstreams) :]
        elif last_use:
            _multiply(grads := list(saved), upstreams[0])
        else:
            grads = _multiplied(list(saved), upstreams[0])
        rest = iter(grads)
        of_inputs = tuple(next(rest) if each else None for each in wanted)
        return (*[None] * 6, *of_inputs, *[None] * (given - len(wanted)))


def _run(
    tensors: Sequence[Tensor],
    target: Tensor,
    upstreams: Sequence[Tensor],
    wanted: Sequence[bool],
    settings: Settings,
    overwrite: bool,
    count: Count | None,
) -> list[Tensor]:
    """The results, and then each wanted gradient."""
    if _is_recorded():
        return list(_operator(list(tensors), target, list(upstreams), list(wanted), *settings))
    return _untraced(tensors, target, upstreams, wanted, settings, overwrite, count)


def _count(
    target: Tensor, weight: Tensor, settings: Settings, started: Count | None
) -> Count | None:
    views.require_memory("target", target)
    return chunks.count_if_worth_it(target, weight, settings.options().ignore_index, started)


def _evaluate(
    tensors: Sequence[Tensor],
    target: Tensor,
    upstreams: Sequence[Tensor],
    wanted: Sequence[bool],
    settings: Settings,
    overwrite: bool = False,
    count: Count | None = None,
) -> list[Tensor]:
    inputs, constants = tensors[: len(wanted)], tensors[len(wanted) :]
    of_constants = ["teacher_input", "teacher_weight"] if len(constants) == 2 else ["weight"]
    for labels, group in (
        (["input", "linear_weight", "linear_bias"], inputs),
        (["target", *of_constants], [target, *constants]),
        (["the upstream gradient"] * 2, upstreams),
    ):
        for label, tensor in zip(labels, group, strict=False):
            views.require_memory(label, tensor)
    factors = dict(zip(_UPSTREAMS, upstreams, strict=False))
    if len(inputs) > 1:
        count = _count(target, inputs[1], settings, count)
        return chunks.evaluate(inputs, target, constants, factors, wanted, settings, count)
    (logits,), weight = inputs, constants[0] if constants else None
    overwrite = overwrite and wanted[0] and _can_be_written(logits, target, weight)
    grad = None
    if wanted[0]:
        grad = logits.detach() if overwrite else in_huge_pages(torch.empty_like(logits))
    results = settings.empty_results(logits)
    others = {"targets": target, "weight": weight, "grad": grad}
    kernels.cross_entropy(settings, {"logits": logits, **others, **factors, **results})
    if overwrite:  # Another node that has saved the logits will now say so.
        torch.autograd.graph.increment_version(logits)
    return [*results.values(), *([] if grad is None else [grad])]


def _can_be_written(logits: Tensor, *others: Tensor | None) -> bool:
    storage = logits.untyped_storage()
    shared = any(each is not None and each.untyped_storage() is storage for each in others)
    return not (shared or views.layout(logits).repeats or logits.is_neg())


# Even when torch.compile gives up on a caller, it tries to trace the functions that it calls.
_untraced: Callable[..., list[Tensor]] = torch._disable_dynamo(_evaluate)  # type: ignore[attr-defined]
_untraced_count: Callable[..., Count | None] = torch._disable_dynamo(_count)  # type: ignore[attr-defined]
_multiply: Callable[..., None] = torch._disable_dynamo(kernels.multiply)  # type: ignore[attr-defined]

# torch.compile then leaves them out of its CUDA graphs.
_TAGS = [torch.Tag.cudagraph_unsafe]
_SCHEMA = (
    "(Tensor[] tensors, Tensor target, Tensor[] upstreams, bool[] wanted, str head, "
    "ScalarType dtype, str reduction, int ignore_index, float label_smoothing, float z_loss, "
    "float? softcap, float temperature, float beta, bool entropy, bool top1) -> Tensor[]"
)
_CHAIN_SCHEMA = "(Tensor[] grads, Tensor upstream) -> Tensor[]"


@torch.library.custom_op("clopt::loss", mutates_args=(), schema=_SCHEMA, tags=_TAGS)
def _operator(*arguments: Any) -> list[Tensor]:
    tensors, target, upstreams, wanted, *settings = arguments
    return _evaluate(tensors, target, upstreams, wanted, Settings(*settings))


@_operator.register_fake
def _(*arguments: Any) -> list[Tensor]:
    tensors, _, _, wanted, *rest = arguments
    settings, (x, *layer) = Settings(*rest), tensors[: len(wanted)]
    dx = x.new_empty(x.shape, dtype=settings.dtype) if layer else torch.empty_like(x)
    grads = zip([dx, *(each.new_empty(each.shape) for each in layer)], wanted, strict=True)
    return [*settings.empty_results(x).values(), *(grad for grad, wants in grads if wants)]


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
