"""An optimizer's state as tinygrad tensors, so that tinygrad's own checkpoints hold it."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from tinygrad import Tensor

from clopt._checkpoint import load, matching
from clopt._checkpoint.matching import Checkpoint
from clopt._devices.borrowed import copy_buffer
from clopt._devices.device import Buffer
from clopt._devices.opencl import Queue, clear, device_of
from clopt._dtypes import UINT8, DType
from clopt._errors import CheckpointError
from clopt._params.backend import Backend
from clopt._params.param import StateArray
from clopt._params.params import Params
from clopt._tinygrad import arenas, internals

_PROGRESS_BYTES = 256
# With the rest of the header, it might not fit.
_PROGRESS_KEYS = ("version", "steps", "seed", "scaler", "training", "state")


class _Arena(NamedTuple):
    own: Tensor  # as it was made, which keeps its buffer
    shown: Tensor  # the one that a load replaces
    cast_from: DType | None


class TinygradBackend(Backend):
    def __init__(self, queue: Queue, name: str) -> None:
        """`name` is that of tinygrad's device, such as "CL"."""
        super().__init__(device_of(queue))
        self._queue, self._device = queue, name
        self._arenas: list[_Arena] = []
        self._progress: tuple[Any, Tensor] | None = None

    def allocate(self, like: StateArray, nbytes: int) -> Buffer:
        # tinygrad loads only what has the same shape, and a checkpoint may have a byte a code.
        dtype = UINT8 if like.cast_from is None else like.dtype
        tensor = Tensor.empty(nbytes // dtype.itemsize, dtype=dtype.name, device=self._device)
        clear(self._queue, buffer := self._array(tensor).data)
        self._arenas.append(_Arena(tensor, Tensor(tensor.uop).is_param_(False), like.cast_from))
        return buffer

    def state_tensors(self, params: Params) -> dict[str, Any]:
        params.require_whole()
        header = params.progress.header()
        # It is loaded into a tensor of the same size, so that cannot depend on any value.
        size = _PROGRESS_BYTES + sum(len(name) + 40 for name in params.declaration.shared_states)
        kept = {key: header[key] for key in _PROGRESS_KEYS if key in header}
        text = json.dumps(kept | {"arenas": len(self._arenas)}).ljust(size)
        progress = Tensor(text.encode(), device=self._device).realize().is_param_(False)
        self._progress = progress.uop, progress
        return {"state": [arena.shown for arena in self._arenas], "progress": progress}

    def follow_state(self, params: Params) -> None:
        """Take in whatever tinygrad has loaded into those tensors."""
        loaded = [arena for arena in self._arenas if arena.shown.uop is not arena.own.uop]
        progress = None
        if self._progress and self._progress[1].uop is not self._progress[0]:
            internals.give_buffers([self._progress[1]], self._device)
            text = self._array(self._progress[1]).get().tobytes()
            progress = matching.progress_in(params, text)
            if json.loads(text).get("arenas", 0) > len(self._arenas):  # tinygrad drops the rest.
                self._progress = None
                for arena in loaded:
                    arena.shown.replace(arena.own)
                raise CheckpointError(
                    "the saved optimizer had gained state that this one has no room for, as after "
                    "an edit of its options; use optimizer.save() and optimizer.load()"
                )
        if not (loaded or progress):
            return
        for own, shown, cast_from in loaded:
            if cast_from is not None and shown.dtype.itemsize == cast_from.itemsize:
                shown.replace(shown.bitcast(cast_from.name).cast(own.dtype))
        internals.give_buffers([arena.shown for arena in loaded], self._device)
        actions: list[Any] = [partial(setattr, self, "_progress", None)] if progress else []
        pairs = [(self._array(own), self._array(shown)) for own, shown, _ in loaded]
        entries = {}
        if any(param.is_packed(param.states) for param in params.all):
            entries = arenas.entries_in(params, {own.data: shown.data for own, shown in pairs})
        else:
            actions += [partial(copy_buffer, self._queue, *pair) for pair in pairs]
        actions += [partial(shown.replace, own) for own, shown, _ in loaded]
        load.load(params, Checkpoint(entries, progress), extra_actions=actions)

    def load_int4(self, params: Params, saved: Mapping[str, Tensor]) -> None:
        """Load tinygrad's own state dict of an optimizer that no longer takes int4."""
        progress = matching.progress_in(params, saved["progress"].numpy().tobytes())
        load.load(params, Checkpoint(arenas.entries_saved_in_int4(params, saved), progress))

    def _array(self, tensor: Tensor) -> Any:
        return internals.array_of(self._queue, internals.handle_of(tensor), tensor.nbytes(), UINT8)
