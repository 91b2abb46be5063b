"""All that a framework's adapter may know of an optimizer, beyond what any user does."""

import json
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import methodcaller
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from clopt import _checks
from clopt._change import Action
from clopt._checkpoint import load, matching, save
from clopt._checkpoint.matching import Checkpoint
from clopt._checkpoint.save import guarded_decay, saved_rate, step_dtype
from clopt._dtypes import INT64
from clopt._launch.plan import Plan
from clopt._launch.scalar import Scalar
from clopt._ops.products import Buffers, Products, Stack
from clopt._optim import ema
from clopt._optim.across import rule_across
from clopt._optim.optimizer import Optimizer
from clopt._params import state
from clopt._params.framework import Bucket, Framework, SumAcross
from clopt._params.groups import (
    GLOBAL,
    STORAGE,
    as_groups,
    checked_option,
    defaults_of,
    kept_on_load,
    later_options,
    named_tensors,
    refuse_unknown,
)
from clopt._params.param import FROZEN, LAYOUT, RESIDUAL, Param, StateArray
from clopt._params.params import TIED_WEIGHTS
from clopt._params.state import saved_layout
from clopt._rules.tensor_rule import TensorRule
from clopt._scaler import LossScaler
from clopt._tensors.view import View

__all__ = [
    "FROZEN",
    "GLOBAL",
    "LAYOUT",
    "STORAGE",
    "TIED_WEIGHTS",
    "Adapter",
    "Bucket",
    "Buffers",
    "Checkpoint",
    "Param",
    "Plan",
    "Products",
    "Stack",
    "StateArray",
    "SumAcross",
    "TensorRule",
    "as_groups",
    "checked_option",
    "defaults_of",
    "guarded_decay",
    "kept_on_load",
    "later_options",
    "named_tensors",
    "refuse_unknown",
    "saved_layout",
    "saved_rate",
    "step_dtype",
]


class Adapter(Framework):
    """A subclass answers as a `Framework`, and may call these. `core` is its optimizer."""

    watches_arrays = True

    def create(self, kind: type[Optimizer], *arguments: Any, **options: Any) -> None:
        # In a cycle, the state would outlive the optimizer until the next collection.
        self.core = kind._for_framework(weakref.proxy(self), *arguments, **options)
        self._params = self.core._params

    @property
    def takes_norm(self) -> bool:
        return self.core._stepper.clipping.active

    @property
    def sums_over_tensors(self) -> bool:
        return self.takes_norm or rule_across(self._params) is not None

    @property
    def shared_states(self) -> Sequence[str]:
        return self._params.progress.shared.names

    @property
    def scaler(self) -> LossScaler | None:
        return self._params.progress.scaler

    @property
    def max_norm(self) -> float | None:
        return Optimizer._max_norm(self.core)

    def set_max_norm(self, limit: float | None) -> None:
        Optimizer._set_max_norm(self.core, limit)

    @property
    def overrides_step(self) -> bool:
        return type(self.core).step is not Optimizer.step

    @property
    def holds_average(self) -> bool:
        return self._params.aside is not None

    def averaged(self, call: Callable[..., object]) -> AbstractContextManager[None]:
        """`call` runs a method of the core, with all that the framework does around one."""
        return ema.swapped(self._params, partial(call, "_swap_average"))

    def step_bucket(self, grads: Any) -> None:
        """Part of a step, which `core.step` will end. It must not need all gradients at once."""
        with self.core._lock:
            self.core._stepper.step(grads, 1.0, zero_grads=False, ends=False)

    def set_releasing(self, most_buckets: int | None) -> None:
        """Prepare for steps in up to so many buckets, whose gradients are freed. None: no more."""
        self.most_buckets, self.keeps_norms = most_buckets or 1, most_buckets is not None
        self.core._stepper.drop_plans()

    @property
    def gradient_norms(self) -> Any:
        return self.core._stepper.gradient_norms

    def require_no_stale_replay(self) -> None:
        if graphs := self.core._stepper.graphs:
            graphs.require_no_stale_replay()

    def note_stale_graphs(self) -> None:
        if graphs := self.core._stepper.graphs:
            graphs.note_stale()

    def graphs_fell_behind(self) -> bool:
        graphs = self.core._stepper.graphs
        return graphs is not None and graphs.fell_behind(self._params)

    def compile(self) -> None:
        """Compile now what a step is likely to need."""
        with self._params.device.compiling():
            for source, flags in self.core._stepper.sources():
                self._params.device.compile(source, *flags)

    def among_weights(
        self, starts: NDArray[np.uint64], sizes: NDArray[np.uint64]
    ) -> NDArray[np.bool_]:
        """Which of these stretches of addresses reach into a weight."""
        return self._params.occupied.touches(starts, sizes)

    def add_group(self, group: Mapping[str, Any]) -> None:
        Optimizer.add_param_group(self.core, group)

    def set_weights(self, arrays: Mapping[int, Any]) -> None:
        """Hand over weights that have moved, changed, or were `FROZEN`."""
        self._params.set_weights(arrays)

    def check_options(self) -> None:
        """Take up the edits of `core.param_groups` now, and not at the next step."""
        self._params.refresh()

    def require_whole(self) -> None:
        self._params.require_whole()

    def require_loadable(self, options: Iterable[Mapping[str, Any]]) -> None:
        """Raise if a checkpoint with these options for the groups would not load."""
        save.require_loadable(self._params, options)

    def state_keys(self) -> set[str]:
        """All that an entry of a checkpoint may have."""
        return {"step", RESIDUAL, LAYOUT, *load.keys_of(self._params.declaration)}

    def state_arrays(self, indices: Sequence[int]) -> list[dict[str, tuple[StateArray, View]]]:
        """Where these weights have state that holds a value. "step" starts with an int64.

        `LAYOUT` is in no memory: its view has the weight's layout, for `saved_layout`.
        """
        params = [self._params.all[index] for index in indices]
        with self._params.reading():
            held = state.held(self._params.device, params)
        found = []
        for param, (step, keys) in zip(params, held, strict=True):
            arrays = {"step": param.arrays["counter"], **{key: param.arrays[key] for key in keys}}
            if param.is_packed(keys):
                layout = param.weight.layout
                array = StateArray(INT64, (2, len(layout.shape)), (0, 1))
                arrays[LAYOUT] = array, View(layout=layout)
            found.append(arrays if step or keys else {})
        return found

    def state_buffers(self) -> set[Any]:
        views = (view for param in self._params.all for _, view in param.arrays.values())
        return {buffer for view in views for buffer in view.memory}

    def header(self) -> str:
        """The state that belongs to no tensor, as JSON. It may wait for the last step."""
        return json.dumps(save.header(self._params))

    def state_sets(self, entries: Iterable[Mapping[str, Any]]) -> list[list[str]]:
        return save.state_sets(self._params, entries)

    def shared_numbers(self, when: Literal["now", "later", "at each use"]) -> dict[str, Any]:
        """The state per optimizer. Unless it is read now, each number is a `Scalar`."""
        declaration, shared = self._params.declaration, self._params.progress.shared
        options = declaration.members(self._params.groups[0].options)
        declared = {name: declaration.states[name].initial for name in shared.names}
        initial = {name: options.get(str(given), given) for name, given in declared.items()}
        if when == "now":
            return initial | shared.read()
        read = shared.snapshot() if when == "later" else shared.read
        return {n: Scalar(read, methodcaller("get", n, first)) for n, first in initial.items()}

    def set_shared_numbers(self, numbers: Mapping[str, Any]) -> None:
        progress = self._params.progress
        checked = {name: _checks.number(name, value) for name, value in numbers.items()}
        progress.shared.write(progress.shared.read() | checked, progress.steps)

    def progress_in(self, header: str | bytes) -> dict[str, Any]:
        return matching.progress_in(self._params, header)

    def match(self, state_dict: object) -> Checkpoint:
        return matching.match(self._params, state_dict)

    def load(
        self, saved: Checkpoint, also: Iterable[Action] = (), spare: Container[int] = ()
    ) -> None:
        """`also` takes place with it or not at all. Weights in `spare` get new memory for state."""
        load.load(self._params, saved, also, spare)
