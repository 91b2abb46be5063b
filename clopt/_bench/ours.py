"""Each workload as clopt runs it, on random data."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

import clopt
from clopt._bench.workloads import EARLIER_PASSES, Loss, Shapes, Step
from clopt._devices.opencl import device_of
from clopt._launch.plan import planned
from clopt._launch.run import Run
from clopt._ops import maps
from clopt._tensors.bindings import Bindings
from clopt._tensors.tensor import describe

_POOL = 2**22 + 1  # Drawing every number afresh would take longer than the benchmark.


class Trial(NamedTuple):
    run: Callable[[], object]
    wait: Callable[[], object]
    nbytes: int = 0  # that it has to read and write
    prepare: Callable[[], object] = lambda: None  # before each call, and not timed


@cache
def _pool(queue: cl.CommandQueue, dtype: str, scale: float) -> Any:
    values = np.random.default_rng(0).standard_normal(_POOL, np.float32) * scale
    return clopt.to_device(values.astype(dtype), queue)


def _random(queue: cl.CommandQueue, shapes: Shapes, dtype: str, scale: float) -> list[Any]:
    pool, arrays = _pool(queue, dtype, scale), []
    for shape in shapes:
        array: Any = Array(queue, shape, dtype)
        for start in range(0, array.nbytes, pool.nbytes):
            count = min(pool.nbytes, array.nbytes - start)
            cl.enqueue_copy(queue, array.data, pool.data, byte_count=count, dst_offset=start)
        arrays.append(array)
    device_of(queue).wait()
    return arrays


def trial(queue: cl.CommandQueue, workload: Step | Loss) -> Trial:
    return _step(queue, workload) if isinstance(workload, Step) else _loss(queue, workload)


def _step(queue: cl.CommandQueue, step: Step) -> Trial:
    shapes = (
        tuple((math.prod(shape) + 1,) for shape in step.shapes) if step.shifted else step.shapes
    )
    params, grads = (_random(queue, shapes, step.dtype, scale) for scale in (0.02, 1e-3))
    if step.shifted:
        params, grads = ([array[1:] for array in arrays] for arrays in (params, grads))
    if step.packed:
        params, grads = clopt.to_device(params), clopt.to_device(grads)
    optimizer = getattr(clopt, step.optimizer)(params, **step.options)
    nbytes = traffic(step, optimizer.state_nbytes)
    return Trial(lambda: optimizer.step(grads), device_of(queue).wait, nbytes)


def traffic(step: Step, state_nbytes: int) -> int:
    """Weights and state are read and written. Gradients are read, and once more to clip."""
    if step.optimizer == "Muon":  # It is bound by its products.
        return 0
    count = sum(map(math.prod, step.shapes))
    each = (4 if "max_grad_norm" in step.options else 3) * np.dtype(step.dtype).itemsize
    each += 8 * ("caution" in step.options)
    return (each + EARLIER_PASSES.get(step.optimizer, 0)) * count + 2 * state_nbytes


def _loss(queue: cl.CommandQueue, loss: Loss) -> Trial:
    logits, grad = _random(queue, ((loss.rows, loss.classes),) * 2, loss.dtype, 1.0)
    targets = clopt.to_device(
        np.random.default_rng(0).integers(loss.classes, size=loss.rows), queue
    )
    wait = device_of(queue).wait
    return Trial(lambda: clopt.cross_entropy(logits, targets, grad=grad), wait, 2 * logits.nbytes)


def copies(queue: cl.CommandQueue, shapes: Shapes) -> list[Trial]:
    """Large copies, by the driver and by a kernel. The faster is the ceiling."""
    device = device_of(queue)
    count = min(4 * sum(map(math.prod, shapes)), device.profile.max_buffer // 4)
    source, target = _random(queue, ((count,),) * 2, "float32", 1.0)
    bindings = Bindings(device)
    views = [bindings.add(describe(device, "copy", array)) for array in (source, target)]
    plan = planned(device, lambda new: maps.add_pairs(new, "copy", views[1:], views[:1]))
    return [
        Trial(run, device.wait, 2 * source.nbytes)
        for run in (
            lambda: cl.enqueue_copy(queue, target.data, source.data),
            lambda: Run(plan, bindings, {}).make(),
        )
    ]
