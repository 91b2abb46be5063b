"""What belongs to no tensor, kept as JSON in the first group.

Only groups and tensors' own state survive torch's distributed checkpoints.
"""

import json
from typing import Any

from clopt._errors import warn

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

    @staticmethod
    def warn_if_incomplete(header: str) -> None:
        about = json.loads(header)
        if about.get("lacks_scaler") or about.get("state", {}) is None:
            what = "loss scale" if about.get("lacks_scaler") else "state per optimizer"
            warn(
                f"these groups were copied while a step was under way, and lack its {what}; "
                "read optimizer.state before copying them, or use state_dict()",
                RuntimeWarning,
            )
