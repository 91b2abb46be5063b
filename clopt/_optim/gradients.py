"""A step's gradients, in any of the forms that a caller may give, and their checks."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from clopt._optim import sparse
from clopt._optim.sparse import WithRows
from clopt._params.params import Params
from clopt._tensors.bindings import Bindings
from clopt._tensors.tensor import Addresses, describe, require_shape

Gradients: TypeAlias = Sequence[Any] | Addresses | WithRows


def arrays_of(grads: Gradients) -> Sequence[Any] | Addresses:
    return grads.arrays if isinstance(grads, WithRows) else grads


def by_weight(grads: Gradients) -> Sequence[object]:
    """An item for each weight, which is None if that weight has no gradient."""
    if isinstance(grads, WithRows):
        dense = by_weight(grads.arrays)[: -2 * len(grads.sparse)]
        return [grads.sparse.get(index, grad) for index, grad in enumerate(dense)]
    return grads.layouts if isinstance(grads, Addresses) else grads


def has_unchecked_indices(grads: Gradients) -> bool:
    """Whether a sparse gradient has indices that only the device can see."""
    return isinstance(grads, WithRows) and not all(e.is_checked for e in grads.sparse.values())


def bind(
    bindings: Bindings, params: Params, grads: Gradients, *, zeroes: bool, requires_all: bool
) -> None:
    """Check each gradient, and add its arrays to `bindings`.

    With `zeroes`, the step will write to them. With `requires_all`, a missing one is an error.
    """
    given, described = arrays_of(grads), []
    arrays = given.arrays(bindings.device) if isinstance(given, Addresses) else given
    for param, array, dense_or_sparse in zip(params.all, arrays, by_weight(grads), strict=False):
        weight = param.weight
        if array is not None:
            sparse.require_dense_allowed(params, label := sparse.label_of(param))
            described.append(grad := describe(bindings.device, label, array, writes=zeroes))
            require_shape(grad, weight.layout.shape, "its weight")
            bindings.add(grad, weight.layout.order, writes=zeroes)
        elif dense_or_sparse is None and requires_all and not param.frozen:
            raise ValueError(
                f"{weight.label} has no gradient; give it one, or pass missing_grad='skip'"
            )
    params.occupied.refuse(described, "pass a copy of the gradient")
    if isinstance(grads, WithRows):
        sparse.bind(bindings, params, grads, arrays[len(params.all) :], zeroes)
