"""One small problem for each family of kernels, with an answer worked out on paper.

Each returns pairs of what the device gave and what it should have.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

import clopt
from clopt._ops.formats import MOMENTS

Pairs = Iterator[tuple[Any, Any]]

SIZE = 2 * 16384 + 7  # whole chunks in either launch shape, and a ragged end


def _full(value: float, dtype: str = "float32", shape: Any = SIZE) -> Any:
    return clopt.to_device(np.full(shape, value, dtype))


def offsets() -> Pairs:
    ones = _full(1)
    clopt.SGD([ones[1:-2]], 0.5).step([_full(1)[3:]])
    yield ones.get(), np.r_[1, np.full(SIZE - 3, 0.5), 1, 1]


def many_tensors() -> Pairs:
    params = [_full(1, shape=size) for size in range(1, 200)]
    clopt.AdamW(params, 0.1, weight_decay=0.5).step([_full(1, shape=p.shape) for p in params])
    yield np.concatenate([p.get() for p in params]), 0.85


def host_memory() -> Pairs:
    weight = np.ones(SIZE + 1, np.float32)[1:]
    optimizer = clopt.SGD([weight], 0.5)
    optimizer.step([np.ones_like(weight)])
    weight += 2
    optimizer.step([np.ones_like(weight)])
    yield weight, 2


def float64() -> Pairs:
    weight = _full(1, "float64")
    clopt.SGD([weight], 2**-40).step([_full(1, "float64")])
    yield (1 - weight.get()) * 2**40, 1


def residuals() -> Pairs:
    for dtype, bits in (("bfloat16", 32), ("float16", 24)):
        weight, grad = _full(1, dtype), _full(1, dtype)
        optimizer = clopt.SGD([weight], 2**-13, master_bits=bits)
        for _ in range(64):
            optimizer.step([grad])
        yield weight.get(), 1 - 2**-7


def random_rounding() -> Pairs:
    weight = _full(1, "bfloat16")
    clopt.SGD([weight], 2**-10, master_bits=16, stochastic_rounding=True).step(
        [_full(1, "bfloat16")]
    )
    yield round(float(np.mean(weight.get() != 1)) * 20), 5


def narrow_state() -> Pairs:
    state_dtype: Any
    for state_dtype in MOMENTS:
        weight, grad = _full(1), _full(3)
        optimizer = clopt.Adam([weight], 0.1, state_dtype=state_dtype)
        optimizer.step([grad])
        optimizer.step([grad])
        yield round(float(weight.get().mean()), 3), 0.8


def norms() -> Pairs:
    for size in (1e-25, 1, 1e20):
        yield float(clopt.grad_norm(_full(size))) / size, math.sqrt(SIZE)


def clipping_and_skipping() -> Pairs:
    weight, scaler = _full(1), clopt.LossScaler(1024)
    optimizer = clopt.SGD([weight], 0.5, max_grad_norm=math.sqrt(SIZE), scaler=scaler)
    yield optimizer.step([_full(math.inf)]).skipped, True
    yield optimizer.step([_full(512 * 4)]).grad_norm, 4 * math.sqrt(SIZE)
    yield weight.get(), 0.5
    yield (scaler.scale, optimizer.steps), (512, 1)


def tensor_norms() -> Pairs:
    weight = _full(2)
    clopt.LAMB([weight], 0.1).step([_full(3)])
    yield weight.get(), 1.8


def row_and_column_sums() -> Pairs:
    # The square of such a gradient is just what its factors estimate, so each step is alike.
    grad = np.outer(np.arange(1, 131), np.arange(1, 273)).astype(np.float32)
    weight = _full(2, shape=grad.shape)
    clopt.Adafactor([weight], 0.1).step([clopt.to_device(grad)])
    yield weight.get(), 1.8


def sums_across_tensors() -> Pairs:
    # After one step each weight is 1 from its start, against its gradient. The second finds that.
    weights = [_full(0), _full(0, shape=3)]
    optimizer = clopt.Prodigy(weights, 2, betas=(0, 0), eps=1e-30, d0=0.5)
    for _ in range(2):
        optimizer.step([_full(2), _full(-3, shape=3)])
    yield optimizer.d, 1


def matrix_products() -> Pairs:
    # A row of Hadamard matrices of order n, over its norm, has X X' = 1 / n. So an iteration
    # multiplies it by a + b / n + c / n^2, which is exact even in bfloat16.
    for n, copies in ((256, 1), (16, 1024)):  # several tiles, and sums that are shared out
        hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * int(math.log2(n)))
        grad = np.tile(hadamard, copies)
        weight = _full(0, shape=grad.shape)
        iteration: dict[str, Any] = {"ns_coefficients": (1, 2 * n, 4 * n**2), "ns_steps": 1}
        optimizer = clopt.Muon([weight], 1, weight_decay=0, momentum=0, **iteration)
        optimizer.step([clopt.to_device(grad)])
        yield weight.get(), -7 * grad / math.sqrt(grad.size)


def cross_entropy() -> Pairs:
    for classes in (3, SIZE):
        logits = _full(7, shape=(3, classes))
        loss = clopt.cross_entropy(logits, np.array([0, -100, 2]), grad=logits)
        yield float(loss), math.log(classes)
        expected = np.full((3, classes), 1 / classes) - np.eye(3, classes)
        yield logits.get(), expected * [[0.5], [0], [0.5]]


def pointwise_loss() -> Pairs:
    pred = _full(3)
    yield float(clopt.mse_loss(pred, _full(1), grad=pred)), 4
    yield pred.get(), 4 / SIZE


FAMILIES: dict[str, Callable[[], Pairs]] = {
    "offsets and tails": offsets,
    "many tensors a launch": many_tensors,
    "NumPy arrays": host_memory,
    "float64": float64,
    "16-bit weights": residuals,
    "stochastic rounding": random_rounding,
    "narrow state": narrow_state,
    "gradient norm": norms,
    "clipping and skipping": clipping_and_skipping,
    "per-tensor norms": tensor_norms,
    "row and column sums": row_and_column_sums,
    "sums across tensors": sums_across_tensors,
    "matrix products": matrix_products,
    "cross-entropy": cross_entropy,
    "pointwise losses": pointwise_loss,
}
