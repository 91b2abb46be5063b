"""Multiplying a loss's gradients by the upstream one, which stays on the device."""

from collections.abc import Sequence
from typing import Any

from clopt._devices.device import Device
from clopt._devices.driver import guard
from clopt._dtypes import C_TYPES
from clopt._launch.cache import run_shared
from clopt._launch.kernel import Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops import elementwise
from clopt._tensors.bindings import Bindings
from clopt._tensors.tensor import Addresses, describe
from clopt._tensors.view import View


def chain(device: Device, upstream: Any, grads: Sequence[Any]) -> None:
    """Multiply the gradients, which must not overlap, in place by the number in `upstream`."""

    def gather(bindings: Bindings) -> None:
        bindings.add(describe(device, "the upstream gradient", upstream))
        for grad in grads:
            bindings.add(describe(device, "grad", grad, writes=True), writes=True)

    with guard:
        run_shared(device, "chain", Addresses.where_possible([upstream, *grads]), gather, _fill, {})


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
        plan.add(kernel, [Job(grad.layout.size, {"g": grad, "upstream": upstream}, {})])
