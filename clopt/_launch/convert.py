"""Changing the storage format of values on the host, through the formats' own kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clopt._dtypes import C_TYPES, arithmetic
from clopt._launch import elements
from clopt._launch.batch import Batch
from clopt._launch.elements import Variable
from clopt._launch.formats import Format
from clopt._launch.plan import Plan, planned
from clopt._launch.planner import Job
from clopt._launch.stream import Stream
from clopt._launch.tensors import describe


def convert(
    stream: Stream, planes: Sequence[NDArray[Any]], source: Format, target: Format, seed: int = 0
) -> list[NDArray[Any]]:
    """The planes of the same values in another format. All planes are flat."""
    count = planes[0].size
    results = [np.empty(-(-count // plane.per), plane.dtype) for plane in target.planes]
    batch, places = Batch(stream), []
    for stored, arrays, writes in ((source, planes, False), (target, results, True)):
        for plane, array in zip(stored.planes, arrays, strict=True):
            tensor = describe(stream, "state", array, dtypes=C_TYPES)
            piece = stream.profile.piece // plane.per
            places.append(batch.add(tensor, reads=not writes, writes=writes, piece=piece).place)
    variables = [Variable("source", source), Variable("target", target, reads=False, writes=True)]
    real = arithmetic(source.dtype, target.dtype)

    def fill(plan: Plan) -> None:
        kernel = elements.declare(
            plan.profile, "grads/copy.cl.j2", "copy", real, variables, fields=["stream"]
        )
        plan.add(kernel, [Job(count, places, [seed])])

    planned(stream, fill).run(batch, {})
    return results
