"""What a step needs beyond the usual when it is recorded in a graph, and not run."""

from collections.abc import Sequence

from clopt._devices.device import Device
from clopt._devices.profile import Shape
from clopt._dtypes import FLOAT32, INT64
from clopt._launch.kernel import Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._launch.result import Latest
from clopt._params.groups import Group
from clopt._tensors.view import View

_COUNT = Kernel(
    "step/count.cl.j2", "count", FLOAT32, Shape(1, 4), 1, (Operand("replays", "long", True),)
)


def require_no_schedule(groups: Sequence[Group]) -> None:
    if any(callable(group.options["lr"]) for group in groups):
        raise ValueError(
            "a graph would replay one rate of the schedule for ever; pass lr as a CUDA tensor, "
            "and fill it between replays"
        )


class Graphs:
    """One optimizer's. They may be replayed at any time, so all that they use is kept."""

    def __init__(self, device: Device) -> None:
        self.replays = Latest(device, device.zeros(INT64.itemsize), INT64)
        self.runs: list[object] = []

    def add_count(self, plan: Plan) -> None:
        plan.add(_COUNT, [Job(1, {"replays": View((self.replays.buffer,))}, {})])
