"""What a step needs beyond the usual when it is recorded in a graph, and not run."""

from collections.abc import Iterable, Sequence

from clopt._devices.device import Device
from clopt._devices.profile import Shape
from clopt._dtypes import FLOAT32, INT64
from clopt._errors import Error, warn
from clopt._launch.kernel import Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._launch.result import Latest
from clopt._params.groups import Group
from clopt._params.params import Params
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


def _facts(params: Params, indices: Iterable[int]) -> dict[int, object]:
    seed, chosen = params.progress.seed, ((k, params.all[k]) for k in indices)
    return {
        k: (p.weight.start, p.weight.layout, p.rule, p.arrays, p.random_stream, seed)
        for k, p in chosen
    }


class Graphs:
    """The CUDA graphs that hold a step of one optimizer.

    A graph may be replayed at any time, so all the memory that it uses is kept alive here.
    """

    def __init__(self, device: Device) -> None:
        self.replays = Latest(device, device.zeros(INT64.itemsize), INT64)
        self._device = device
        self._kept: list[object] = []
        self._facts: dict[int, object] = {}  # for each weight, what the last graph was built on
        self._version = -1  # of the params, when those facts were last compared
        self._stale_since: int | None = None  # the count of replays when the graphs became stale

    def keep(self, params: Params, *used: object) -> None:
        """Note a step that has just been captured."""
        self._kept += [*used, *params.all]
        self._facts, self._version = _facts(params, range(len(params.all))), params.version
        self._stale_since = None

    def warn_if_stale(self, params: Params | None) -> None:
        """Warn, once, if a replay no longer takes the step that a call would.

        `params` is None if the optimizer has gone over to other ones.
        """
        if not self._facts or (params and self._version == params.version):
            return
        if params and _facts(params, self._facts) == self._facts:
            self._version = params.version
            return
        self._facts = {}
        if not self._device.capturing():
            self._stale_since = int(self.replays.read())
        warn(
            "the weights, their state's format or the seed have changed since a step was "
            "captured, and that graph does not follow; capture it again",
            RuntimeWarning,
        )

    def require_no_stale_replay(self) -> None:
        if (before := self._stale_since) is not None and not self._device.capturing():
            self._stale_since = int(self.replays.read())
            if self._stale_since != before:
                raise Error(
                    "a CUDA graph was replayed after the weights, their state's format or the seed "
                    "had changed, so it stepped the old ones; capture it again"
                )

    def add_count(self, plan: Plan) -> None:
        plan.add(_COUNT, [Job(1, {"replays": View((self.replays.buffer,))}, {})])
