"""A step or a loss under TinyJit, through the adapter and by tinygrad's own."""

from typing import Any

from tinygrad import Context, Device, Tensor, TinyJit, nn

import clopt.tinygrad
from clopt._bench.ours import Trial, traffic
from clopt._bench.workloads import Loss, Step
from clopt._devices.opencl import Queue
from clopt._tinygrad import drivers
from clopt._tinygrad.internals import queue_of

# Left to choose, tinygrad makes a CUDA context of its own current in the place of torch's.
_on_opencl = Context(DEV="CL", TRAINING=1)


@_on_opencl
def trials(queue: Queue, workload: Step | Loss) -> dict[str, Trial]:
    drivers.offer(queue)
    if queue_of("CL").device.name != queue.device.name:
        return {}
    return _steps(workload) if isinstance(workload, Step) else _losses(workload)


def _losses(loss: Loss) -> dict[str, Trial]:
    logits = Tensor.rand(loss.rows, loss.classes, device="CL").realize()
    targets = Tensor.randint(loss.rows, high=loss.classes, device="CL").realize()

    def trial(function: Any) -> Trial:
        @TinyJit
        @_on_opencl
        def run(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            (grad,) = (value := function(logits, targets)).gradient(logits)
            return value.realize(grad), grad

        return Trial(lambda: run(logits, targets), Device["CL"].synchronize)

    return {
        "clopt": trial(clopt.tinygrad.cross_entropy),
        "tinygrad": trial(Tensor.sparse_categorical_crossentropy),
    }


def _steps(step: Step) -> dict[str, Trial]:
    def random(scale: float) -> list[Tensor]:
        return [(Tensor.rand(*s, device="CL") * scale - scale / 2).realize() for s in step.shapes]

    def trial(kind: Any) -> Trial:
        params, grads = random(0.02), random(1e-3)
        optimizer = kind(params)

        @TinyJit
        @_on_opencl
        def run() -> None:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            optimizer.step()

        return Trial(
            run, Device["CL"].synchronize, traffic(step, getattr(optimizer, "state_nbytes", 0))
        )

    return {
        "clopt": trial(getattr(clopt.tinygrad, step.optimizer)),
        "tinygrad": trial(getattr(nn.optim, step.optimizer)),
    }
