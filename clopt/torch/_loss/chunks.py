"""The output layer and its loss, a chunk of rows at a time: torch's products around our kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clopt._losses.cross_entropy import Options
from clopt.torch._backends import table
from clopt.torch._backends.vendors import VENDORS
from clopt.torch._loss import kernels
from clopt.torch._loss.kernels import Settings
from clopt.torch._loss.pages import in_huge_pages


class Tuning(NamedTuple):
    nbytes: int  # of logits at a time
    rows: int  # Chunks hold a multiple of so many.
    classes: int  # So do the products, but for a small last one.

    def height(self, rows: int, row_bytes: int) -> int:
        """The rows in a chunk, so that chunks are as few as possible, and about equal."""
        most = max(self.nbytes // (row_bytes * self.rows), 1) * self.rows
        chunks = max(math.ceil(rows / most), 1)
        return _rounded_up(max(math.ceil(rows / chunks), 1), self.rows)

    def spans(self, classes: int) -> list[slice]:
        cut = classes - classes % self.classes
        return [slice(start, end) for start, end in ((0, cut), (cut, classes)) if start < end]


HOST = Tuning(2**27, 16, 1)
# cuBLAS takes six times as long for 50257 classes as for 50256.
CARD = Tuning(2**29, 128, 64)


def evaluate(
    inputs: Sequence[Tensor],
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor | None,
    wanted: Sequence[bool],
    settings: Settings,
) -> list[Tensor]:
    """The loss, and each wanted gradient. `inputs` are rows, the layer's weight, and any bias."""
    options, (x, *parameters) = settings.options(), inputs
    table.device_at(x.device, kernels.INSTEAD)  # A refusal should come before the products.
    rows, kept = len(x), _rows_that_count(target, options)
    if kept is not None:
        x, target, upstream = x[kept], target[kept], None if upstream is None else upstream[kept]
    layer = _Layer(parameters, wanted[1:], settings.dtype, len(x))
    x = x.to(settings.dtype)
    loss = settings.empty_loss(x).zero_()
    dx = x.new_empty(x.shape) if wanted[0] else None
    for chunk in layer.chunks():
        logits = layer.forward(x[chunk])
        kernels.cross_entropy(
            options,
            logits,
            targets=target[chunk],
            batch=target,
            weight=weight,
            upstream=None if upstream is None else upstream[chunk],
            loss=loss[chunk] if loss.ndim else loss,
            grad=logits if any(wanted) else None,
        )
        del logits  # The layer frees them before it makes room for narrow gradients.
        layer.backward(x[chunk], None if dx is None else dx[chunk], first=not chunk.start)
    by_row = [loss] if dx is None else [loss, dx]
    if kept is not None:
        by_row = [_spread(each, kept, rows) if each.ndim else each for each in by_row]
    return by_row + layer.gradients()


def _rows_that_count(target: Tensor, options: Options) -> Tensor | None:
    """The rows that are not ignored, or None for all. A card takes all, in order not to wait."""
    if target.is_floating_point() or not table.on_host(target.device):
        return None
    (kept,) = (target.long() != options.ignore_index).nonzero(as_tuple=True)
    return kept if len(kept) < len(target) else None


def _spread(values: Tensor, kept: Tensor, rows: int) -> Tensor:
    return values.new_zeros(rows, *values.shape[1:]).index_copy_(0, kept, values)


class _Layer:
    """A linear layer with one buffer, for each chunk's logits and then their gradient."""

    def __init__(
        self, parameters: Sequence[Tensor], wanted: Sequence[bool], dtype: torch.dtype, rows: int
    ) -> None:
        self._parameters, self._rows = parameters, rows
        self._weight, *self._bias = (parameter.to(dtype) for parameter in parameters)
        tuning = HOST if table.on_host(self._weight.device) else CARD
        classes = len(self._weight)
        pitch = _rounded_up(classes, tuning.classes)
        self._height, self._spans = (
            tuning.height(rows, pitch * dtype.itemsize),
            tuning.spans(classes),
        )
        self._buffer = self._fresh((min(self._height, rows), pitch), dtype)[:, :classes]

        # A sum over chunks in 16 bits would be rounded once for each.
        least = torch.float32 if rows > self._height else dtype
        vendor = VENDORS.get((where := self._weight.device).type)
        self._widens = vendor and vendor.adds_to_float32(where, dtype)
        self._sums = [
            self._fresh(each.shape, torch.promote_types(each.dtype, least)) if wants else None
            for each, wants in zip(parameters, wanted, strict=True)
        ]

    def _fresh(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """New memory, which the first chunk overwrites. With no rows, it is zeros."""
        make = self._weight.new_empty if self._rows else self._weight.new_zeros
        return in_huge_pages(make(shape, dtype=dtype))

    def chunks(self) -> list[slice]:
        starts = range(0, self._rows, self._height)
        return [slice(start, start + self._height) for start in starts]

    def forward(self, x: Tensor) -> Tensor:
        logits = self._buffer[: len(x)]
        for span in self._spans:
            if self._bias:
                torch.addmm(self._bias[0][span], x, self._weight[span].T, out=logits[:, span])
            else:
                torch.mm(x, self._weight[span].T, out=logits[:, span])
        return logits

    def backward(self, x: Tensor, dx: Tensor | None, first: bool) -> None:
        dw, db = self._sums[0], self._sums[1] if self._bias else None
        for span in self._spans:
            grad = self._buffer[: len(x), span]
            if dx is not None:
                self._product(dx, grad, self._weight[span], first=not span.start)
            if dw is not None:
                self._product(dw[span], grad.T, x, first)
            if db is not None:
                self._product(db[None, span], x.new_ones(1, len(x)), grad, first)

    def gradients(self) -> list[Tensor]:
        del self._buffer, self._weight
        pairs = zip(self._sums, self._parameters, strict=True)
        return [total.to(parameter.dtype) for total, parameter in pairs if total is not None]

    def _product(self, total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
        """Add a product to a total, which may be wider, and holds nothing before the first."""
        beta = 0 if first else 1
        if total.dtype == a.dtype:
            torch.addmm(total, a, b, beta=beta, out=total)
        elif self._widens:
            torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
        else:
            narrow = torch.mm(a, b, out=a.new_empty(total.shape))  # Autocast leaves `out` alone.
            (total.copy_ if first else total.add_)(narrow)


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
