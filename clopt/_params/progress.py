"""The state that belongs to no tensor: the step count, the seed, the mode and the loss scale."""

from collections.abc import Mapping
from typing import Any

from clopt._launch.result import Latest, Result
from clopt._params.shared import SharedState
from clopt._scaler import LossScaler

VERSION = 2  # of the format of checkpoints


class Progress:
    def __init__(
        self, name: str, seed: int, scaler: LossScaler | None, shared: SharedState
    ) -> None:
        self._name, self.shared = name, shared
        self.seed, self.scaler, self.training = seed, scaler, True
        # Steps tried, and the last verdict that could skip one. As a pair they change at once.
        self.count: tuple[int, Result | None] = (0, None)
        # Once a step is in a graph, only the device can count: its replays, and the verdict.
        self.replayed: tuple[Latest, Latest] | None = None

    @property
    def steps(self) -> int:
        """The steps applied. It waits for the last verdict, which counts the skipped ones."""
        tried, verdict = self.count
        if self.replayed:
            replays, latest = self.replayed
            return tried + int(replays.read()) - int(latest.read()["skips"])
        return tried - (int(verdict.read()["skips"]) if verdict else 0)

    def header(self) -> dict[str, Any]:
        """All of this, as a checkpoint holds it. It may wait for the last step."""
        saved = {
            "version": VERSION,
            "optimizer": self._name,
            "steps": self.steps,
            "seed": self.seed,
        }
        saved |= {"scaler": self.scaler and self.scaler._read(), "training": self.training}
        return saved | ({"state": self.shared.read()} if self.shared.names else {})

    def restore(self, saved: Mapping[str, Any]) -> None:
        tried, verdict = self.count
        self.count = tried + saved["steps"] - self.steps, verdict
        self.seed, self.training = saved["seed"], saved["training"]
        if self.scaler and saved["scaler"]:
            self.scaler._write(**saved["scaler"])
        self.shared.write(saved["state"], saved["steps"])
