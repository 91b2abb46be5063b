"""What belongs to no tensor, kept in the groups.

Only groups and tensors' own state survive torch's distributed checkpoints.
"""

import json
from typing import Any

HEADER = "clopt"


class VisibleHeader:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.shown: str | None = None
        self.is_behind = False

    @property
    def found(self) -> object:
        """What stands in the group now. Anyone may have put it there."""
        return self._optimizer.param_groups[0].get(HEADER)

    @property
    def was_edited(self) -> bool:
        return self.found != self.shown

    def show(self, header: str) -> None:
        self._optimizer.param_groups[0][HEADER] = self.shown = header
        self.is_behind = False

    def undo_edit(self) -> None:
        self._optimizer.param_groups[0][HEADER] = self.shown

    def fall_behind(self) -> None:
        """Whoever loads it now takes `steps` from the tensor that has had the most."""
        if not self.is_behind:
            header = json.loads(str(self.shown))
            unknown = {"scaler": None, "lacks_scaler": True} if header["scaler"] else {}
            unknown |= {"state": None} if "state" in header else {}
            self.show(json.dumps(header | {"steps": 0, "most_steps": 0} | unknown))
            self.is_behind = True


class VisibleNumbers:
    """State per optimizer as keys of every group, where trainers look for Prodigy's `d`."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._shown: dict[str, Any] = {}

    def show(self, numbers: dict[str, Any]) -> None:
        for group in self._optimizer.param_groups:
            group.update(numbers)
        self._shown = numbers

    def edits(self) -> dict[str, Any]:
        """Those that someone has replaced in the first group."""
        group = self._optimizer.param_groups[0]
        return {n: group[n] for n, shown in self._shown.items() if group.get(n, shown) is not shown}
