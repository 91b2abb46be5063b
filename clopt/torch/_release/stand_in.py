"""What `p.grad` holds once the gradient has been used and freed: a tensor with no memory.

Every operation on it reaches `__torch_dispatch__`, which either gives the true answer or raises.
So a loop that clips, edits or tests its gradients cannot go wrong in silence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from clopt._errors import Error

aten = torch.ops.aten


class ReleaseError(Error, RuntimeError):
    """A training loop did something that gradient release has made impossible."""


@dataclass
class Reads:
    """What a loop has asked of the released gradients of one step."""

    norm: bool = False  # It has read a norm, and so may decide by it to skip the step.
    refused: bool = False  # It has been told that the weights have already moved.
    expired: bool = False  # A later step is writing its own norms over these.


@dataclass(eq=False)
class Record:
    """What is known of one released gradient. Its stand-in shares this with its aliases.

    It must not refer to the parameter: Python cannot collect a cycle that runs through `.grad`.
    """

    label: str
    norms: Any  # an array on the device, with the L2 norm of each parameter's gradient
    index: int
    reads: Reads
    zeroed: bool = False  # `zero_()` was called, so the values are known again.
    values: Tensor | None = None  # Those zeros, once an operation has needed them.


class StandIn(Tensor):
    record: Record

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, record: Record, **changes: Any) -> Any:
        form: Any = {"dtype": like.dtype, "device": like.device} | changes
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), **form)
        self.record = record
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: object, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        first, options = arguments[0], options or {}
        if single := _FOR_EACH.get(operation):
            results = [single(each, *arguments[1:], **options) for each in first]
            return results if operation is aten._foreach_norm.Scalar else None
        answer = _ANSWERS.get(operation) if isinstance(first, cls) else None
        result = answer(*arguments, **options) if answer and first.record.values is None else None
        if result is not None:
            return result
        use = operation.overloadpacket.__name__
        arguments, options = tree_map_only(cls, lambda g: g.read(use), (arguments, options))
        return operation(*arguments, **options)

    def read(self, use: str) -> Tensor:
        """The gradient's values. Raises ReleaseError unless it has been zeroed since its use."""
        record = self.record
        if not record.zeroed:
            record.reads.refused = True
            raise ReleaseError(_refusal(use, record.label))
        if record.values is None:
            form: Any = {"dtype": self.dtype, "device": self.device}
            record.values = torch.empty_strided(self.shape, self.stride(), **form).zero_()
        return record.values

    # These reach a tensor's memory without the dispatcher.
    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if isinstance(values, StandIn):  # `model.to()` moves a gradient in this way.
            Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        else:
            self.read("assigning to .data").data = values

    def data_ptr(self) -> int:
        return self.read("data_ptr").data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read("numpy").numpy(force=force)

    def tolist(self) -> Any:
        return self.read("tolist").tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read("pickle").__reduce_ex__(protocol)

    def __deepcopy__(self, _: object) -> Tensor:
        return self.to(self.dtype, copy=True)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.record.label}, of shape {tuple(self.shape)}, freed by gradient_release>"


def record_of(grad: Tensor | None) -> Record | None:
    own = getattr(grad, "_local_tensor", grad)  # A sharded weight's stand-in is inside a DTensor.
    return own.record if isinstance(own, StandIn) else None


def _zero(grad: StandIn) -> Tensor:
    grad.record.zeroed = True
    return grad


def _whole_view(grad: StandIn, shape: Sequence[int]) -> Any:
    """A DTensor's `to_local` takes such a view."""
    return StandIn(grad, grad.record) if tuple(shape) == grad.shape else None


def _moved(grad: StandIn, dtype: Any = None, device: Any = None, **_: object) -> Any:
    """`model.to()` moves the gradients too, and a loop may widen one before it takes the norm."""
    changes = {"dtype": dtype or grad.dtype, "device": device or grad.device}
    return StandIn(grad, replace(grad.record), **changes)


def _norm(
    grad: StandIn, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor | None:
    record = grad.record
    if ord not in (2, None) or dim or keepdim or record.zeroed or record.reads.expired:
        return None
    record.reads.norm = True
    return norms_of(record)[record.index].to(grad.device, dtype or grad.dtype.to_real(), copy=True)


def norms_of(record: Record) -> Tensor:
    """On a stream it is the device's own memory, so that nothing waits."""
    on_stream: Tensor | None = getattr(record.norms, "tensor", None)
    return torch.from_numpy(record.norms.get()) if on_stream is None else on_stream


def _scaled(grad: StandIn, factor: Any) -> Tensor | None:
    """Trainer measures the norm by clipping to infinity, which multiplies by exactly 1."""
    one_number = not isinstance(factor, Tensor) or (type(factor) is Tensor and not factor.ndim)
    return grad if one_number and factor == 1 else None


# What can be done without the values. An answer of None means that this call needs them after all.
_ANSWERS: dict[object, Callable[..., Tensor | None]] = {
    aten.detach.default: lambda grad: StandIn(grad, grad.record),
    aten.view.default: _whole_view,
    aten.zero_.default: _zero,
    aten._to_copy.default: _moved,
    aten.linalg_vector_norm.default: _norm,
    aten.norm.Scalar: _norm,
    aten.norm.ScalarOpt_dim: _norm,
    aten.mul_.Tensor: _scaled,
    aten.mul_.Scalar: _scaled,
}
_FOR_EACH: dict[object, Callable[..., Tensor]] = {
    aten._foreach_norm.Scalar: lambda g, ord=2, dtype=None: aten.linalg_vector_norm(
        g, ord, dtype=dtype
    ),
    aten._foreach_zero_.default: Tensor.zero_,
    aten._foreach_mul_.Tensor: Tensor.mul_,
    aten._foreach_mul_.Scalar: Tensor.mul_,
}

SECOND_GRADIENT = (
    "call zero_grad() after each step(), and run all but the last backward pass of a step inside "
    "`with optimizer.accumulating():`. For Trainer, configure_trainer does that. Checkpointed "
    "blocks that share a weight need use_reentrant=False. If another optimizer has taken over, set "
    "gradient_release = False on this one"
)
_REMEDY = (
    "only its L2 norm is kept, until the next step. Read or edit it in a "
    "register_post_accumulate_grad_hook, or set gradient_release = False on its optimizer, as is "
    "needed too if another optimizer has replaced that one"
)
_REMEDIES = {
    "mul_": "gradients cannot be clipped or scaled after the backward pass. Leave out the clipping "
    "(for Trainer, pass max_grad_norm=0), or set optimizer.gradient_release = False",
    "step()": "call zero_grad() after each step(), and give each weight to one optimizer",
}


def _refusal(use: str, label: str) -> str:
    if use == "add_" and torch._C._current_graph_task_id() != -1:  # A backward pass is adding.
        return (
            f"{label} got a second gradient, and gradient_release has used and freed the first; "
            f"{SECOND_GRADIENT}"
        )
    return (
        f"{use} needs the values of {label}, which gradient_release has used and freed; "
        f"{_REMEDIES.get(use, _REMEDY)}"
    )
