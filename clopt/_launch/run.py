"""One run of a plan, which can be taken up again wherever Ctrl-C left it."""

import operator
from collections.abc import Mapping
from typing import Any

from clopt._change import Action, Change
from clopt._devices.device import Event, Outcome
from clopt._launch.plan import Plan
from clopt._launch.result import Result
from clopt._tensors.bindings import Bindings


class Run:
    """Creating a run only sets arguments. Its `actions`, as part of a `Change`, do the work.

    The bindings in `beside` are those that the plan was built with, such as the weights'. A run
    waits for the device only if it uses host arrays.
    """

    def __init__(
        self, plan: Plan, bindings: Bindings, arguments: Mapping[str, Any], *beside: Bindings
    ) -> None:
        self._plan, self._bindings = plan, (bindings, *beside)
        self.result = None if plan.result is None else Result(plan.device, plan.result)
        if self.result:
            arguments = {**arguments, "result": self.result.buffer}
        plan.bind(bindings, arguments)
        self._staged = [staging for each in self._bindings for staging in each.staged]
        direct = plan.device.profile.uses_host_memory
        self._on_host = self._staged or (direct and any(b.addresses for b in self._bindings))
        self._outcomes: list[Outcome] = []
        self._arguments = arguments  # A kernel does not keep its buffers alive.
        self.done: Event = None

    def actions(self) -> list[Action]:
        return [self._send, self._enqueue, self._end]

    def started(self) -> bool:
        return len(self._outcomes) > self._plan.scratch_only

    def make(self) -> Result | None:
        """Enqueue this run as a change of its own, and return its result."""
        self._plan.device.refuse_capture()
        Change(self.actions(), self.started).make()
        return self.result

    def _send(self) -> None:
        device = self._plan.device
        device.follow([event for each in self._bindings for event in each.events.added()])
        if self._staged:
            for staging in self._staged:
                staging.send()
            device.follow(())

    def _enqueue(self) -> None:
        outcomes = self._outcomes
        try:
            # No bytecode runs between a command and the note that it is enqueued.
            outcomes.extend(map(operator.call, self._plan.commands[len(outcomes) :]))
        except BaseException:
            if self._on_host:  # Kernels must be done with memory before its owner can free it.
                self._plan.device.wait()
            raise

    def _end(self) -> None:
        device = self._plan.device
        self.done = done = device.submit(self._outcomes)
        if self.result:
            self.result.written = done
        for each in self._bindings:
            each.events.record(done)
        if self._on_host:
            for staging in self._staged:
                staging.fetch()
            device.wait()
            for staging in self._staged:
                staging.unpack()
