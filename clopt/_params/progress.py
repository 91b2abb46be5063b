"""The state that belongs to no tensor."""

from collections.abc import Mapping
from typing import Any

from clopt._launch.result import Latest, Result
from clopt._params.shared import SharedState
from clopt._scaler import LossScaler


class Progress:
    def __init__(self, seed: int, scaler: LossScaler | None, shared: SharedState) -> None:
        self.shared = shared
        self.seed, self.scaler, self.training = seed, scaler, True
        # Steps tried, and the last verdict that could skip one. As a pair they change at once.
        self.count: tuple[int, Result | None] = (0, None)
        # Once a step is in a graph, only the device can count: its replays, and the verdict.
        self.replayed: tuple[Latest, Latest] | None = None

    @property
    def steps(self) -> int:
        """Waits for the last verdict, which knows how many were skipped."""
        tried, verdict = self.count
        if self.replayed:
            replays, latest = self.replayed
            return tried + int(replays.read()) - int(latest.read()["skips"])
        return tried - (int(verdict.read()["skips"]) if verdict else 0)

    def saved(self) -> dict[str, Any]:
        scaler = self.scaler and self.scaler._read()
        saved = {
            "steps": self.steps,
            "seed": self.seed,
            "scaler": scaler,
            "training": self.training,
        }
        return saved | ({"state": self.shared.read()} if self.shared.names else {})

    def restore(self, saved: Mapping[str, Any]) -> None:
        tried, verdict = self.count
        self.count = tried + saved["steps"] - self.steps, verdict
        self.seed, self.training = saved["seed"], saved["training"]
        if self.scaler and saved["scaler"]:
            self.scaler._write(**saved["scaler"])
        self.shared.write(saved["state"], saved["steps"])
