"""One small problem for each family of kernels, with an answer worked out on paper.

Each returns pairs of what the device gave and what it should have.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

import clopt
from clopt._devices.device import Device
from clopt._ops.formats import MOMENTS

Pairs = Iterator[tuple[Any, Any]]
Family = Callable[[Device], Pairs]

SIZE = 2 * 16384 + 7  # whole chunks in either launch shape, and a ragged end


_TOLERANCE = 1e-5


def fault_in(pairs: Pairs) -> str | None:
    """What is wrong with the first answer that is, or None."""
    try:
        for pair in pairs:
            got, wanted = np.broadcast_arrays(*(np.array(x, np.float64, ndmin=1) for x in pair))
            if (wrong := np.flatnonzero(~np.isclose(got, wanted, _TOLERANCE, 0))).size:
                at = wrong[0]
                return (
                    f"{wrong.size} of {got.size} values are wrong; "
                    f"at {at}, {got.flat[at]} in place of {wanted.flat[at]}"
                )
    except clopt.Error as error:
        return str(error.args[0])
    return None


def _placed(device: Device, values: NDArray[Any]) -> Any:
    return device.array(device.constant(values), values.shape, values.dtype)


def _full(device: Device, value: float, dtype: str = "float32", shape: Any = SIZE) -> Any:
    return _placed(device, np.full(shape, value, dtype))


def offsets(device: Device) -> Pairs:
    weights, grads = (device.constant(np.ones(SIZE, np.float32)) for _ in range(2))
    inner, tail = (
        device.array(buffer, (SIZE - 3,), np.float32, offset)
        for buffer, offset in ((weights, 4), (grads, 12))
    )
    clopt.SGD([inner], 0.5).step([tail])
    yield device.array(weights, (SIZE,), np.float32).get(), np.r_[1, np.full(SIZE - 3, 0.5), 1, 1]


def many_tensors(device: Device) -> Pairs:
    params = [_full(device, 1, shape=size) for size in range(1, 200)]
    clopt.AdamW(params, 0.1, weight_decay=0.5).step(
        [_full(device, 1, shape=p.shape) for p in params]
    )
    yield np.concatenate([p.get() for p in params]), 0.85


def host_memory(device: Device) -> Pairs:
    weight = np.ones(SIZE + 1, np.float32)[1:]
    optimizer = clopt.SGD([weight], 0.5, queue=device)  # type: ignore[arg-type]
    optimizer.step([np.ones_like(weight)])
    weight += 2
    optimizer.step([np.ones_like(weight)])
    yield weight, 2


def float64(device: Device) -> Pairs:
    weight = _full(device, 1, "float64")
    clopt.SGD([weight], 2**-40).step([_full(device, 1, "float64")])
    yield (1 - weight.get()) * 2**40, 1


def residuals(device: Device) -> Pairs:
    for dtype, bits in (("bfloat16", 32), ("float16", 24)):
        weight, grad = _full(device, 1, dtype), _full(device, 1, dtype)
        optimizer = clopt.SGD([weight], 2**-13, master_bits=bits)
        for _ in range(64):
            optimizer.step([grad])
        yield weight.get(), 1 - 2**-7


def random_rounding(device: Device) -> Pairs:
    weight = _full(device, 1, "bfloat16")
    clopt.SGD([weight], 2**-10, master_bits=16, stochastic_rounding=True).step(
        [_full(device, 1, "bfloat16")]
    )
    yield round(float(np.mean(weight.get() != 1)) * 20), 5


def narrow_state(device: Device) -> Pairs:
    state_dtype: Any
    for state_dtype in MOMENTS:
        weight, grad = _full(device, 1), _full(device, 3)
        optimizer = clopt.Adam([weight], 0.1, state_dtype=state_dtype)
        optimizer.step([grad])
        optimizer.step([grad])
        yield round(float(weight.get().mean()), 3), 0.8


def norms(device: Device) -> Pairs:
    for size in (1e-25, 1, 1e20):
        yield float(clopt.grad_norm(_full(device, size))) / size, math.sqrt(SIZE)


def clipping_and_skipping(device: Device) -> Pairs:
    weight, scaler = _full(device, 1), clopt.LossScaler(1024)
    optimizer = clopt.SGD([weight], 0.5, max_grad_norm=math.sqrt(SIZE), scaler=scaler)
    yield optimizer.step([_full(device, math.inf)]).skipped, True
    yield optimizer.step([_full(device, 512 * 4)]).grad_norm, 4 * math.sqrt(SIZE)
    yield weight.get(), 0.5
    yield (scaler.scale, optimizer.steps), (512, 1)


def tensor_norms(device: Device) -> Pairs:
    weight = _full(device, 2)
    clopt.LAMB([weight], 0.1).step([_full(device, 3)])
    yield weight.get(), 1.8


def row_and_column_sums(device: Device) -> Pairs:
    # The square of such a gradient is just what its factors estimate, so each step is alike.
    grad = np.outer(np.arange(1, 131), np.arange(1, 273)).astype(np.float32)
    weight = _full(device, 2, shape=grad.shape)
    clopt.Adafactor([weight], 0.1).step([_placed(device, grad)])
    yield weight.get(), 1.8


def sums_across_tensors(device: Device) -> Pairs:
    # After one step each weight is 1 from its start, against its gradient. The second finds that.
    weights = [_full(device, 0), _full(device, 0, shape=3)]
    optimizer = clopt.Prodigy(weights, 2, betas=(0, 0), eps=1e-30, d0=0.5)
    for _ in range(2):
        optimizer.step([_full(device, 2), _full(device, -3, shape=3)])
    yield optimizer.d, 1


def matrix_products(device: Device) -> Pairs:
    # A row of Hadamard matrices of order n, over its norm, has X X' = 1 / n. So an iteration
    # multiplies it by a + b / n + c / n^2, which is exact even in bfloat16.
    for n, copies in ((256, 1), (16, 1024)):  # several tiles, and sums that are shared out
        hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * int(math.log2(n)))
        grad = np.tile(hadamard, copies)
        weight = _full(device, 0, shape=grad.shape)
        iteration: dict[str, Any] = {"ns_coefficients": (1, 2 * n, 4 * n**2), "ns_steps": 1}
        optimizer = clopt.Muon([weight], 1, weight_decay=0, momentum=0, **iteration)
        optimizer.step([_placed(device, grad)])
        yield weight.get(), -7 * grad / math.sqrt(grad.size)


def cross_entropy(device: Device) -> Pairs:
    for classes in (3, SIZE):
        logits = _full(device, 7, shape=(3, classes))
        loss = clopt.cross_entropy(logits, np.array([0, -100, 2]), grad=logits)
        yield float(loss), math.log(classes)
        expected = np.full((3, classes), 1 / classes) - np.eye(3, classes)
        yield logits.get(), expected * [[0.5], [0], [0.5]]


def pointwise_loss(device: Device) -> Pairs:
    pred = _full(device, 3)
    yield float(clopt.mse_loss(pred, _full(device, 1), grad=pred)), 4
    yield pred.get(), 4 / SIZE


FAMILIES: dict[str, Family] = {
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
