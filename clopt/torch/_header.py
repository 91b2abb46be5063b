"""The state that belongs to no tensor, which the optimizer keeps in its `param_groups`.

Only groups and tensors' own state survive torch's distributed checkpoints. So the first group has
the step count, the seed and the loss scale, as JSON under "clopt". State per optimizer is also a
key of every group, where trainers look for Prodigy's `d`.
"""

import json
from operator import methodcaller
from typing import Any

from clopt import _checks
from clopt._devices.driver import guard
from clopt._launch.scalar import Scalar
from clopt._params.params import Params
from clopt.torch._weights import Groups

HEADER = "clopt"


class VisibleHeader:
    def __init__(self, params: Params, captured: set[int]) -> None:
        """`captured` are the weights that a graph may step at any time, unseen by the host."""
        self._params, self._captured = params, captured
        self.shown: str | None = None
        self.is_behind = False  # It was written without waiting for the last step.
        self._shared_state: dict[str, Any] = {}

    def was_edited(self, groups: Groups) -> bool:
        return groups[0].get(HEADER) != self.shown

    def show(self, groups: Groups) -> None:
        """Write the true values, which may wait."""
        groups[0][HEADER] = self.shown = json.dumps(self._params.progress.header())
        self.is_behind = False
        self._show_shared_state(groups)

    def show_without_waiting(self, groups: Groups) -> None:
        """Mark the header as out of date. With counts of 0, `load` takes the tensors' own."""
        if not self.is_behind:
            header = json.loads(str(self.shown)) | {"steps": 0, "most_steps": 0}
            header |= {"scaler": None, "lacks_scaler": True} if header["scaler"] else {}
            header |= {"state": None} if "state" in header else {}
            groups[0][HEADER] = self.shown = json.dumps(header)
            self.is_behind = True
        self._show_shared_state(groups, waits=False)

    def _show_shared_state(self, groups: Groups, waits: bool = True) -> None:
        declaration, shared = self._params.declaration, self._params.progress.shared
        if not shared.names:
            return
        options = declaration.members(self._params.groups[0].options)
        declared = {name: declaration.states[name].initial for name in shared.names}
        initial = {name: options.get(str(given), given) for name, given in declared.items()}
        if waits and not self._captured:
            numbers = initial | shared.read()
        else:  # Each number waits only when someone uses it.
            read = shared.read if self._captured else shared.snapshot()
            numbers = {n: Scalar(read, methodcaller("get", n, v)) for n, v in initial.items()}
        for group in groups:
            group.update(numbers)
        self._shared_state = numbers

    def follow_shared_state(self, groups: Groups) -> None:
        """Take up any state per optimizer that someone has replaced in the first group."""
        first, progress = groups[0], self._params.progress
        if edited := [
            n for n, shown in self._shared_state.items() if first.get(n, shown) is not shown
        ]:
            numbers = {name: _checks.number(name, first[name]) for name in edited}
            with guard:
                progress.shared.write(progress.shared.read() | numbers, progress.steps)
                (self._show_shared_state if self.was_edited(groups) else self.show)(groups)
