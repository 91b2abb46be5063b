"""Multiplying a loss's gradients by the upstream one, which stays on the device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from clopt._devices.device import Device
from clopt._devices.driver import guard
from clopt._dtypes import C_TYPES
from clopt._launch.cache import run_shared
from clopt._launch.kernel import Argument, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._losses import lengths
from clopt._ops import elementwise
from clopt._tensors.bindings import Bindings
from clopt._tensors.tensor import Addresses, describe
from clopt._tensors.view import View


def chain(device: Device, upstream: Any, grads: Sequence[Any]) -> None:
    """Multiply the gradients, which are dense and do not overlap, in place by `upstream`."""
    arrays = [upstream, *grads]
    if (addresses := Addresses.of(device, arrays)) and len(grads[0].shape) == 2:
        addresses = lengths.rounded_up(addresses, {1})  # Only the first can follow the batch.

    def gather(bindings: Bindings) -> None:
        factor, *rest = addresses.arrays(device) if addresses else arrays
        bindings.add(describe(device, "the upstream gradient", factor))
        for grad in rest:
            bindings.add(describe(device, "grad", grad, writes=True), writes=True)

    sizes = {"first_size": grads[0].size}
    with guard:
        run_shared(device, "chain", addresses or arrays, gather, _fill, sizes, capturable=True)


def _fill(plan: Plan, views: list[View]) -> None:
    upstream, *grads = views
    real = upstream.layout.dtype
    for grad in grads:
        kernel = elementwise.declare(
            plan.profile,
            "losses/chain.cl.j2",
            "chain",
            real,
            [elementwise.users("g", grad, writes=True)],
            operands=[Operand("upstream", C_TYPES[real])],
        )
        if grad is grads[0]:
            kernel = replace(
                kernel, arguments=(Argument("first_size", "long"),), limit="first_size"
            )
        plan.add(kernel, [Job(grad.layout.size, {"g": grad, "upstream": upstream}, {})])
