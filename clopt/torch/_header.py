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

HEADER = "clopt"

Groups = list[dict[str, Any]]


class VisibleHeader:
    def __init__(self, params: Params) -> None:
        self._params = params
        self.shown: str | None = None
        self.is_behind = False  # It was written without waiting for the last step.
        self._numbers: dict[str, Any] = {}

    def was_edited(self, groups: Groups) -> bool:
        return groups[0].get(HEADER) != self.shown

    def show(self, groups: Groups, replayed: bool) -> None:
        """Write the true values, which may wait. `replayed`: a graph may step at any time."""
        groups[0][HEADER] = self.shown = json.dumps(self._params.progress.header())
        self.is_behind = False
        self._show_numbers(groups, replayed)

    def show_without_waiting(self, groups: Groups, replayed: bool) -> None:
        """Mark the header as behind. A loader then counts the steps by the tensors' own counts."""
        if not self.is_behind:
            header = json.loads(str(self.shown)) | {"steps": 0, "most_steps": 0}
            header |= {"scaler": None, "lacks_scaler": True} if header["scaler"] else {}
            header |= {"state": None} if "state" in header else {}
            groups[0][HEADER] = self.shown = json.dumps(header)
            self.is_behind = True
        self._show_numbers(groups, replayed, waits=False)

    def _show_numbers(self, groups: Groups, replayed: bool, waits: bool = True) -> None:
        declaration, shared = self._params.declaration, self._params.progress.shared
        if not shared.names:
            return
        options = declaration.members(self._params.groups[0].options)
        declared = {name: declaration.states[name].initial for name in shared.names}
        initial = {name: options.get(str(given), given) for name, given in declared.items()}
        if waits and not replayed:
            numbers = initial | shared.read()
        else:  # Each number waits only when someone uses it.
            read = shared.read if replayed else shared.snapshot()
            numbers = {n: Scalar(read, methodcaller("get", n, v)) for n, v in initial.items()}
        for group in groups:
            group.update(numbers)
        self._numbers = numbers

    def follow_numbers(self, groups: Groups, replayed: bool) -> None:
        """Take up any state per optimizer that someone has replaced in the first group."""
        first, progress = groups[0], self._params.progress
        if edited := [n for n, shown in self._numbers.items() if first.get(n, shown) is not shown]:
            numbers = {name: _checks.number(name, first[name]) for name in edited}
            with guard:
                progress.shared.write(progress.shared.read() | numbers, progress.steps)
                (self._show_numbers if self.was_edited(groups) else self.show)(groups, replayed)
