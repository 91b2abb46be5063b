"""Reusing plans, so that a call that resembles an earlier one does as little as possible.

A call with the same arrays only enqueues. New arrays with the same layouts, as most backward passes
make, are only bound. Others are checked one by one, and only new layouts are planned.
"""

import random
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from clopt._change import Change
from clopt._devices.arrays import DeviceArray, EventLists, form_key, locations
from clopt._devices.device import Device
from clopt._launch.plan import Plan, planned
from clopt._launch.result import Result
from clopt._launch.run import Run
from clopt._tensors.bindings import Bindings
from clopt._tensors.fingerprint import Fingerprint, host_address, host_form
from clopt._tensors.overlap import Occupied
from clopt._tensors.tensor import Addresses
from clopt._tensors.view import View

# What one cache may hold. A few entries are kept whatever their size, as a step in buckets needs.
_FEW, _MOST_ENTRIES, _MOST_TENSORS, _MOST_BYTES = 16, 1024, 2**17, 64 * 2**20


class PlanCache:
    def __init__(
        self,
        device: Device,
        addresses: Sequence[int] = (),
        occupied: Occupied | None = None,
        in_turn: int = 1,
    ) -> None:
        """All plans may use these `addresses`. The calls' checks keep out of `occupied` memory.

        `in_turn` is the number of different calls, such as buckets, whose plans must all be kept.
        """
        self._device, self._addresses, self._few = device, addresses, _FEW + in_turn
        self._occupied = occupied or Occupied()
        self._plans: dict[Hashable, Plan] = {}
        # These two are shortcuts to a plan, and do not keep it.
        self._same: dict[Hashable, tuple[weakref.ref[Plan], Bindings, Fingerprint, object]] = {}
        self._alike: dict[Hashable, tuple[weakref.ref[Plan], list[int]]] = {}
        self._random = random.Random(0)

    def find(
        self,
        purpose: Hashable,
        arrays: Sequence[Any] | Addresses,
        gather: Callable[[Bindings], None],
        fill: Callable[[Plan, list[View]], None],
        are_fixed: bool = False,
    ) -> tuple[Plan, Bindings]:
        """`gather` checks the arrays, and adds those that are not None to the bindings.

        `fill` gets their views, and may depend only on those, the purpose and which are None.
        With `are_fixed`, the caller promises that no array is ever changed in place.
        """
        if isinstance(arrays, Addresses):
            return self._find_by_address(purpose, arrays, gather, fill)
        identity = (purpose, *map(id, arrays))
        same = self._same.get(identity)
        if same and (plan := same[0]()) and (are_fixed or same[2].matches(arrays)):
            return plan, same[1]
        present = [array for array in arrays if array is not None]
        form, memory = self._quick_key(present)
        absent = [array is None for array in arrays]
        form = form and (purpose, form, *absent)
        alike = self._alike.get(form)
        if alike and (plan := alike[0]()):
            bindings = self._rebound(alike[1], present, memory)
        else:
            plan, bindings = self._checked(purpose, absent, gather, fill)
            if form and not bindings.staged:
                index = {each: k for k, each in enumerate(memory)}
                used = [*bindings.buffers, *bindings.addresses[bindings.inherited :]]
                self._keep(self._alike, form, (weakref.ref(plan), [index[each] for each in used]))
        if not (bindings.staged or bindings.viewed):
            fingerprint = Fingerprint(() if are_fixed else arrays, addresses=False)
            self._remember(identity, arrays, (weakref.ref(plan), bindings, fingerprint))
        return plan, bindings

    def _find_by_address(
        self,
        purpose: Hashable,
        arrays: Addresses,
        gather: Callable[[Bindings], None],
        fill: Callable[[Plan, list[View]], None],
    ) -> tuple[Plan, Bindings]:
        """Here `gather` is called only for layouts that are new."""
        alike = self._alike.get(form := (purpose, *arrays.layouts))
        if alike and (plan := alike[0]()):
            bindings = Bindings(self._device, self._addresses)
            bindings.addresses += arrays.addresses
        else:
            absent = [layout is None for layout in arrays.layouts]
            plan, bindings = self._checked(purpose, absent, gather, fill)
            self._keep(self._alike, form, (weakref.ref(plan), []))
        return plan, bindings

    def _checked(
        self,
        purpose: Hashable,
        absent: list[bool],
        gather: Callable[[Bindings], None],
        fill: Callable[[Plan, list[View]], None],
    ) -> tuple[Plan, Bindings]:
        gather(bindings := Bindings(self._device, self._addresses))
        key = (purpose, tuple(bindings.views), *absent)
        plan = self._plans.get(key) or self._plan(key, lambda new: fill(new, bindings.views))
        return plan, bindings

    def _quick_key(self, arrays: list[Any]) -> tuple[Hashable, list[Any]]:
        """A key for the arrays' forms, and each one's buffer or address. None for unusual ones."""
        kinds = set(map(type, arrays))
        if kinds == {DeviceArray} and (form := form_key(arrays)):
            buffers = locations(arrays)[0]
            if self._occupied.buffers.keys().isdisjoint(buffers):
                return form, buffers
        if kinds == {np.ndarray}:
            addresses = list(map(host_address, arrays))
            if self._occupied.has_room(addresses, [array.nbytes for array in arrays]):
                return tuple(map(host_form, arrays)), addresses
        return None, []

    def _rebound(self, sources: list[int], arrays: list[Any], memory: list[Any]) -> Bindings:
        bindings, used = Bindings(self._device, self._addresses), map(memory.__getitem__, sources)
        if isinstance(arrays[0], np.ndarray):
            bindings.addresses.extend(used)
        else:
            bindings.buffers, bindings.events = list(used), EventLists(arrays)
        return bindings

    def _plan(self, key: Hashable, fill: Callable[[Plan], None]) -> Plan:
        plan = planned(self._device, fill)
        plans = self._plans
        while len(plans) > self._few and sum(p.nbytes for p in plans.values()) > _MOST_BYTES:
            self._drop_one(plans)
        self._keep(plans, key, plan)
        return plan

    def _remember(
        self, identity: Hashable, arrays: Sequence[Any], call: tuple[object, ...]
    ) -> None:
        """Keep the call until one of its arrays dies: that frees memory, and an id for reuse."""
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if cache := owner():
                cache._same.pop(identity, None)

        try:
            watchers = [weakref.ref(array, forget) for array in arrays if array is not None]
        except TypeError:  # `accumulate` does not check a total that has no gradient.
            return
        self._keep(self._same, identity, (*call, watchers))

    def _keep(self, entries: dict[Hashable, Any], key: Any, value: object) -> None:
        """A key has about one item for each tensor."""
        if len(entries) >= min(max(_MOST_TENSORS // len(key), self._few), _MOST_ENTRIES):
            self._drop_one(entries)
        entries[key] = value

    def _drop_one(self, entries: dict[Hashable, Any]) -> None:
        """Drop a random entry. By age, a cycle of calls just too long would miss every time."""
        entries.pop(self._random.choice(list(entries)), None)


# Each holds the addresses of one captured call. Nothing tells when its graph is gone.
_in_graphs: list[Plan] = []


@lru_cache(16)
def _shared(device: Device) -> tuple[PlanCache, Any]:
    return PlanCache(device), threading.RLock()


def run_shared(
    device: Device,
    purpose: Hashable,
    arrays: Sequence[Any] | Addresses,
    gather: Callable[[Bindings], None],
    fill: Callable[[Plan, list[View]], None],
    arguments: Mapping[str, Any],
    *beside: Bindings,
    capturable: bool = False,
) -> Result | None:
    """Run a plan from the device's own cache, for functions that have no object to keep one.

    A call is `capturable` in a graph if all its results go to the caller's arrays.
    """
    if capturable and device.capturing():
        plan, bindings = PlanCache(device).find(purpose, arrays, gather, fill)
        _in_graphs.append(plan)
        run = Run(plan, bindings, arguments, *beside)
        Change(run.actions(), run.started).make()
        return None
    plans, lock = _shared(device)
    with lock:  # Kernels are not thread-safe.
        return Run(*plans.find(purpose, arrays, gather, fill), arguments, *beside).make()
