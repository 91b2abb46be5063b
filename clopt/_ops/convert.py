"""Changing the storage format of values on the host, through the formats' own kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clopt._devices.device import Device
from clopt._dtypes import C_TYPES, FLOAT32, arithmetic
from clopt._launch.plan import Plan, planned
from clopt._launch.planner import Job
from clopt._launch.run import Run
from clopt._ops.elementwise import Variable, declare
from clopt._ops.formats import Format, plain
from clopt._tensors.bindings import Bindings
from clopt._tensors.tensor import describe


def convert(
    device: Device,
    count: int,
    planes: Sequence[NDArray[Any]],
    source: Format,
    target: Format,
    seed: int = 0,
    divisor: NDArray[Any] | None = None,
) -> list[NDArray[Any]]:
    """The planes of the same `count` values in another format. All planes are flat.

    If one of the formats is a ratio, `divisor` is the second moment, in float32.
    """
    real = arithmetic(source.dtype, target.dtype)
    results = [np.empty(-(-count // plane.per), plane.dtype) for plane in target.planes]
    read = Variable("source", source, divisor="divisor" if source.ratio else None)
    written = Variable("target", target, False, True, divisor="divisor" if target.ratio else None)
    variables = {read: planes, written: results}
    if divisor is not None:
        variables[Variable("divisor", plain(FLOAT32))] = [divisor]
    bindings, views = Bindings(device), {}
    for variable, arrays in variables.items():
        for operand, array in zip(variable.operands, arrays, strict=True):
            views[operand.name] = bindings.add(
                describe(device, "state", array, dtypes=C_TYPES),
                reads=variable.reads,
                writes=variable.writes,
                piece=device.profile.piece // operand.per,
            )

    def fill(plan: Plan) -> None:
        # The first random bits of stream 0 are all zero, and would always round down.
        fields = {"random_stream": seed + 1}
        kernel = declare(
            plan.profile, "grads/copy.cl.j2", "copy", real, [*variables], fields=[*fields]
        )
        plan.add(kernel, [Job(count, views, fields)])

    Run(planned(device, fill), bindings, {}).make()
    return results
