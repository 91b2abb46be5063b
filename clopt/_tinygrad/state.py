"""An optimizer's state as tinygrad tensors, so that tinygrad's own checkpoints hold it."""

import json
from typing import Any

import pyopencl as cl
from tinygrad import Tensor

from clopt._dtypes import UINT8
from clopt._launch.stream import clear
from clopt._optim import snapshot
from clopt._optim.engine import Engine
from clopt._tinygrad import internals

_PROGRESS_BYTES = 256


class StateTensors:
    def __init__(self, queue: cl.CommandQueue, device: str) -> None:
        self._queue, self._device = queue, device
        # Each tensor as it was made, which keeps its buffer, and the one that a load replaces.
        self._arenas: list[tuple[Tensor, Tensor]] = []
        self._progress: tuple[Any, Tensor] | None = None

    def allocate(self, nbytes: int) -> Any:
        arena = Tensor.empty(nbytes, dtype="uint8", device=self._device)
        buffer = self._buffer(arena)
        clear(self._queue, buffer)
        self._arenas.append((arena, Tensor(arena.uop).is_param_(False)))
        return buffer

    def shown(self, engine: Engine) -> dict[str, Any]:
        text = json.dumps(snapshot.progress(engine)).ljust(_PROGRESS_BYTES).encode()
        progress = Tensor(text, device=self._device).realize().is_param_(False)
        self._progress = progress.uop, progress
        return {"state": [shown for _, shown in self._arenas], "progress": progress}

    def adopt(self, engine: Engine) -> None:
        """Copy in whatever has been loaded."""
        for arena, shown in self._arenas:
            if shown.uop is not arena.uop:
                internals.give_buffers([shown], self._device)
                cl.enqueue_copy(self._queue, self._buffer(arena), self._buffer(shown))
                shown.replace(arena)
        if self._progress and self._progress[1].uop is not self._progress[0]:
            loaded, self._progress = self._progress[1], None
            internals.give_buffers([loaded], self._device)
            text = self._array(loaded).get().tobytes()
            snapshot.restore_progress(engine, snapshot.checked_progress(json.loads(text)))

    def _array(self, tensor: Tensor) -> Any:
        return internals.array_of(self._queue, internals.handle_of(tensor), tensor.nbytes(), UINT8)

    def _buffer(self, tensor: Tensor) -> Any:
        return self._array(tensor).data
