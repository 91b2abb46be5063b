"""Newton and Schulz's iteration as a list of matrix products, for any device to run.

For a tall matrix X with the Gram matrix A = X'X, an iteration replaces X by X Z, where
Z = a + b A + c A A. The next Gram matrix is then Z A Z, which can be found without X. So a *run*
of iterations can work on these small squares alone, and apply the product of its Zs to X once.
That pays if X is much longer than it is wide.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from clopt._dtypes import FLOAT16, DType

Triple: TypeAlias = tuple[float, float, float]
# Two buffers hold tall matrices, and two hold squares. Until a run's last product the tall buffer
# that X is not in is free, and has room for two more squares.
Place: TypeAlias = Literal["source", "target", "gram", "polynomial", "spare", "second_spare"]

# A run magnifies the rounding errors of its first Gram matrix, by the square of its Zs' gain, which
# is the product of their `a`s. Three of Muon's usual iterations have a gain of 41.
_MOST_GAIN = 48
_LEAST_SAVED = 2**24  # multiply-adds. For fewer, the further launches would cost more.


class Product(NamedTuple):
    """`out` = left' right, but for "apply", which is left right, and "polynomial", which is Z."""

    kind: Literal["gram", "polynomial", "multiply", "apply"]
    left: Place
    right: Place
    out: Place
    coefficients: Triple | None = None


def gains_by_runs(length: int, width: int) -> bool:
    return length >= 2 * width and length * width**2 >= _LEAST_SAVED


def runs(triples: Sequence[Triple], dtype: DType | None) -> list[list[Triple]]:
    """Divide the iterations into runs in this dtype. Without one, each is a run by itself.

    Runs of two are about as accurate as single iterations. float16 can afford three, since it has
    three more bits than the bfloat16 in which single iterations would be made.
    """
    longest = 1 if dtype is None else 3 if dtype == FLOAT16 else 2
    found: list[list[Triple]] = []
    for triple in triples:
        longer = [*found[-1], triple] if found else []
        if 0 < len(longer) <= longest and math.prod(abs(a) for a, _, _ in longer) <= _MOST_GAIN:
            found[-1] = longer
        else:
            found.append([triple])
    return found


def products_of(run: Sequence[Triple]) -> Iterator[Product]:
    """The products that take X from the source to the target. All squares are symmetric."""
    yield Product("gram", "source", "source", "gram")
    free: list[Place] = ["second_spare", "spare", "polynomial"]
    total: Place | None = None  # the product of the Zs so far
    for number, triple in enumerate(run, 1):
        yield Product("polynomial", "gram", "gram", z := free.pop(), triple)
        if number < len(run):
            yield Product("multiply", "gram", z, free[-1])
            yield Product("multiply", z, free[-1], "gram")
        if total is None:
            total = z
        else:
            # The last total must be outside the target, and the Gram matrix has had its last use.
            out: Place = free.pop() if number < len(run) else "gram"
            yield Product("multiply", total, z, out)
            free, total = [*free, total, z], out
    assert total
    yield Product("apply", "source", total, "target")


def multiply_adds(length: int, width: int, all_runs: Sequence[Sequence[Triple]]) -> int:
    """The work for one matrix, if no use is made of symmetry."""
    kinds = (product.kind for run in all_runs for product in products_of(run))
    return sum(length if kind in ("gram", "apply") else width for kind in kinds) * width**2
