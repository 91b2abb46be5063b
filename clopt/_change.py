"""Making a change whole or not at all, whatever interrupts it."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeAlias

Action: TypeAlias = Callable[[], object]

_RETRIES = 8  # Each further Ctrl-C costs one.


class Change:
    """Actions, each of which is safe to repeat until it has returned.

    All that is likely to fail belongs before the change. Once `started()` is true there is no
    way back, so an exception is held until the remaining actions have run.
    """

    def __init__(
        self, actions: Iterable[Action] = (), started: Callable[[], bool] = lambda: True
    ) -> None:
        self._remaining, self._started = deque(actions), started
        self._begun = False

    @property
    def torn(self) -> bool:
        """Whether the change stopped halfway. That happens only if an action fails twice."""
        return self._begun and bool(self._remaining) and self._started()

    def make(self) -> None:
        try:
            self._begun = True
            self._go_on()
        except BaseException:
            for _ in range(_RETRIES if self.torn else 0):
                with suppress(KeyboardInterrupt):
                    self._go_on()
            raise

    def _go_on(self) -> None:
        while self._remaining:
            self._remaining[0]()
            self._remaining.popleft()
        self._started = lambda: False  # The caller's function may be holding tensors.
