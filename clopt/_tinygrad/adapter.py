"""An optimizer's state as tinygrad tensors, so that tinygrad's own checkpoints hold it."""

import json
from functools import partial
from typing import Any

from tinygrad import Tensor

from clopt._devices.borrowed import copy_buffer
from clopt._devices.device import Buffer, Device
from clopt._devices.opencl import Queue, clear
from clopt._dtypes import UINT8
from clopt._errors import CheckpointError
from clopt._optim.adapter import Adapter, Checkpoint
from clopt._tinygrad import internals

_PROGRESS_BYTES = 256
_PROGRESS_KEYS = ("steps", "seed", "scaler", "training", "state")  # With the rest it might not fit.


class TinygradAdapter(Adapter):
    def __init__(self, queue: Queue, device: str) -> None:
        self._queue, self._device = queue, device
        # Each tensor as it was made, which keeps its buffer, and the one that a load replaces.
        self._arenas: list[tuple[Tensor, Tensor]] = []
        self._progress: tuple[Any, Tensor] | None = None

    def allocate(self, device: Device, nbytes: int) -> Buffer:
        arena = Tensor.empty(nbytes, dtype="uint8", device=self._device)
        clear(self._queue, buffer := self._array(arena).data)
        self._arenas.append((arena, Tensor(arena.uop).is_param_(False)))
        return buffer

    def state_tensors(self) -> dict[str, Any]:
        self.require_whole()
        header = json.loads(self.header())
        # It is loaded into a tensor of the same size, so that cannot depend on any value.
        size = _PROGRESS_BYTES + sum(len(name) + 40 for name in self.shared_states)
        kept = {key: header[key] for key in _PROGRESS_KEYS if key in header}
        text = json.dumps(kept | {"arenas": len(self._arenas)}).ljust(size)
        progress = Tensor(text.encode(), device=self._device).realize().is_param_(False)
        self._progress = progress.uop, progress
        return {"state": [shown for _, shown in self._arenas], "progress": progress}

    def follow_state(self) -> None:
        """Take in whatever tinygrad has loaded into those tensors."""
        loaded = [(arena, shown) for arena, shown in self._arenas if shown.uop is not arena.uop]
        progress = None
        if self._progress and self._progress[1].uop is not self._progress[0]:
            internals.give_buffers([self._progress[1]], self._device)
            progress = self.progress_in(text := self._array(self._progress[1]).get().tobytes())
            if json.loads(text).get("arenas", 0) > len(self._arenas):  # tinygrad drops the rest.
                self._progress = None
                for arena, shown in loaded:
                    shown.replace(arena)
                raise CheckpointError(
                    "the saved optimizer had gained state that this one has no room for, as after "
                    "an edit of its options; use optimizer.save() and optimizer.load()"
                )
        if not (loaded or progress):
            return
        internals.give_buffers([shown for _, shown in loaded], self._device)
        actions: list[Any] = [partial(setattr, self, "_progress", None)] if progress else []
        for arena, shown in loaded:
            copy = partial(copy_buffer, self._queue, self._array(arena), self._array(shown))
            actions += [copy, partial(shown.replace, arena)]
        self.load(Checkpoint({}, progress), actions)

    def _array(self, tensor: Tensor) -> Any:
        return internals.array_of(self._queue, internals.handle_of(tensor), tensor.nbytes(), UINT8)
