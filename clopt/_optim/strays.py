"""Indices of a sparse gradient that are no row of its weight."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from clopt._devices.device import Buffer, Device, Event, raw
from clopt._devices.driver import guard
from clopt._errors import Error
from clopt._launch.run import Run
from clopt._ops.rows import NOTE


class StrayIndexError(Error, ValueError, IndexError):
    """A sparse gradient has an index that is no row of its weight."""


def require_in_range(label: str, least: int, greatest: int, length: int) -> None:
    if least < 0 or greatest >= length:
        raise StrayIndexError(
            f"{label} has the index {least if least < 0 else greatest}, and its weight has "
            f"{length} rows; indices must be from 0 to {length - 1}"
        )


class Strays:
    """Reports an index out of range that the host could not have seen without waiting.

    Kernels leave that lookup out, and note it in a buffer that is read once its step has ended.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._labels: dict[int, str] = {}  # of the gradients, by their weights' indices
        self._unread: list[Event] = []  # the first and the last step that may have left a note
        self._in_graph = False

    @cached_property
    def note(self) -> Buffer:
        return self._device.zeros(NOTE.itemsize)

    def expect(self, run: Run, labels: Mapping[int, str]) -> None:
        """Call this once a step that searches for strays has been enqueued."""
        self._labels |= labels
        if run.done is None:  # A graph's replays have no events.
            self._in_graph = True
        else:
            self._unread[1:] = [run.done]

    def report(self) -> None:
        """Wait for all steps, and raise StrayIndexError if one has left a note."""
        if (self._unread or self._in_graph) and not self._device.capturing():
            with guard:
                note = self._settled_note()
                self._unread = []
                if note["found"]:
                    raise self._take_error()

    def report_without_waiting(self) -> None:
        """As `report`, for the steps that have ended."""
        if not self._unread or self._device.capturing():
            return
        running = [event for event in self._unread if not self._device.has_ended(event)]
        if len(running) < len(self._unread):
            note = np.zeros(1, NOTE)
            self._device.read(self.note, 0, raw(note))
            self._unread = running
            if note["found"][0]:
                raise self._take_error()

    def _settled_note(self) -> np.void:
        note = np.zeros(1, NOTE)
        self._device.download(self.note, 0, raw(note))
        self._device.wait()
        first: np.void = note[0]
        return first

    def _take_error(self) -> StrayIndexError:
        """Read the note once no step is writing it, and clear it, so that it is reported once."""
        _, weight, place, length = self._settled_note().item()
        self._device.upload(self.note, 0, raw(np.zeros(1, NOTE)))
        self._device.wait()
        return StrayIndexError(
            f"in an earlier step, index number {place} of {self._labels[weight]} was not from 0 "
            f"to {length - 1}. Such lookups were left out, and the rest of that step was taken. "
            "This call has done nothing"
        )
