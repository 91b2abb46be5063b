"""Noticing, without a wait, that a run is skipping all its steps."""

from clopt._errors import warn
from clopt._launch.result import Result

TOO_MANY = 50  # A loss scaler needs at most 24 to come down to its least scale.


class Stall:
    """Warns of `TOO_MANY` skipped steps in a row. It reads few verdicts, and waits for none."""

    def __init__(self) -> None:
        self._until_next = TOO_MANY
        self._pending: Result | None = None
        self._reported = False

    def note(self, verdict: Result) -> None:
        self._until_next -= 1
        if self._pending is None and self._until_next <= 0:
            self._pending, self._until_next = verdict, 0
        if self._pending and self._pending.is_ready():
            in_a_row, self._pending = int(self._pending.read()["in_a_row"]), None
            self._until_next += TOO_MANY - (in_a_row if in_a_row < TOO_MANY else 0)
            reported, self._reported = self._reported, in_a_row >= TOO_MANY
            if self._reported and not reported:
                warn_of_stall(in_a_row)


def warn_of_stall(in_a_row: int) -> None:
    warn(
        f"{in_a_row} steps in a row were skipped, because a gradient was inf or NaN, so the "
        "weights are not moving; look for the cause in the model or the data",
        RuntimeWarning,
    )
