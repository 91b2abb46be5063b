"""An output layer's three products, for a chunk of rows at a time. They are torch's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clopt._losses.heads import PADDING
from clopt.torch._backends.vendors import VENDORS
from clopt.torch._loss.pages import in_huge_pages

# A sum of so many chunks in 16 bits has under 1.5 times the error of one product.
FEW_CHUNKS = 4


class Tuning(NamedTuple):
    nbytes: int  # of logits at a time
    rows: int  # Chunks hold a multiple of so many.
    classes: int  # So do the products, but for a small last one.
    least: int = 0  # bytes of logits. It is not worth making a chunk smaller.

    def height(self, rows: int, row_bytes: int, total_bytes: int) -> int:
        """The most rows in a chunk. `total_bytes` is what a sum of many chunks would add."""
        few = rounded_up(math.ceil(rows / FEW_CHUNKS), self.rows)
        if few * row_bytes > self.nbytes + total_bytes:
            return self._rows_in(self.nbytes, row_bytes)
        return max(few, self._rows_in(min(self.least, self.nbytes), row_bytes))

    def _rows_in(self, nbytes: int, row_bytes: int) -> int:
        return max(nbytes // (row_bytes * self.rows), 1) * self.rows

    def chunks(self, rows: int, height: int) -> list[slice]:
        """As few as possible, and about equal."""
        if not rows:
            return []
        height = rounded_up(math.ceil(rows / math.ceil(rows / height)), self.rows)
        return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]

    def pitch(self, classes: int) -> int:
        return rounded_up(classes, max(self.classes, PADDING))

    def spans(self, classes: int) -> list[slice]:
        cut = classes - classes % self.classes
        return [slice(start, end) for start, end in ((0, cut), (cut, classes)) if start < end]


class Layer:
    """A linear layer with one buffer, for each chunk's logits and then their gradient."""

    def __init__(
        self, parameters: Sequence[Tensor], dtype: torch.dtype, tuning: Tuning, height: int
    ) -> None:
        self._parameters, self._dtype = parameters, dtype
        self._weight, *self._bias = (parameter.to(dtype) for parameter in parameters)
        self._spans = tuning.spans(classes := len(self._weight))
        self._buffer = in_huge_pages(self._weight.new_empty(height, tuning.pitch(classes)))
        self._sums: list[Tensor | None] = []
        vendor = VENDORS.get((where := self._weight.device).type)
        self._widens = vendor and vendor.adds_to_float32(where, dtype)

    def forward(self, x: Tensor, done: int = 0) -> Tensor:
        """The padded logits of these rows. Those of the first so many are `done` already."""
        logits, x = self._buffer[: len(x)], x[done:].to(self._dtype)
        for span in self._spans if len(x) else ():
            if self._bias:
                torch.addmm(self._bias[0][span], x, self._weight[span].T, out=logits[done:, span])
            else:
                torch.mm(x, self._weight[span].T, out=logits[done:, span])
        return logits

    def start_gradients(self, wanted: Sequence[bool], chunks: int) -> None:
        """Make room for the wanted ones, which the first chunk overwrites."""
        least = torch.float32 if chunks > FEW_CHUNKS else self._dtype
        make = self._weight.new_empty if chunks else self._weight.new_zeros
        self._sums = [
            in_huge_pages(make(each.shape, dtype=torch.promote_types(each.dtype, least)))
            if wants
            else None
            for each, wants in zip(self._parameters, wanted, strict=True)
        ]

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


def rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
