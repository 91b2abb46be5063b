"""The running average of the weights: reading it out, and putting it in their place for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from clopt._arrays import zeros_on
from clopt._change import Change
from clopt._dtypes import DType
from clopt._launch.plan import Plan, planned
from clopt._launch.run import Run
from clopt._ops import maps
from clopt._params import state
from clopt._params.param import Param
from clopt._params.params import Params
from clopt._tensors.bindings import Bindings
from clopt._tensors.layout import dense_strides, layout_of
from clopt._tensors.tensor import describe
from clopt._tensors.view import View


def averages(params: Params) -> list[Any]:
    """A copy of each weight's average, where the weight is. Before its first step, of itself."""
    device, averaged = params.device, _averaged(params)
    copies = _room_for(params, averaged, lambda param: param.rule.arithmetic)
    bindings, targets, sources = Bindings(device), [], []
    with params.reading():
        views = _views(params, averaged)
        for k, param in averaged.items():
            copy = describe(device, "ema", copies[k])
            targets.append(bindings.add(copy, param.weight.layout.order, reads=False, writes=True))
            sources.append(views.get(k) or bindings.add(param.weight))
        plan = planned(device, lambda new: maps.add_pairs(new, "copy", targets, sources))
        Run(plan, bindings, {}).make()
    return list(map(copies.get, range(len(params.all))))


@contextmanager
def swapped(params: Params, swap: Callable[[bool], object]) -> Iterator[None]:
    """Inside, the weights hold their average.

    `swap(True)` must call `swap_in`, and `swap(False)` `swap_out`, under the optimizer's lock.
    """
    params.require_own_weights()  # Outside the `try`, or a nested block would undo the outer one.
    back = Change([partial(swap, False)])
    try:
        swap(True)
        yield
        back.make()  # If Ctrl-C comes just before this, `finally` does it.
    finally:
        back.make()


def swap_in(params: Params) -> None:
    """Set the weights aside, and give each its average."""
    params.require_whole()
    params.require_own_weights()
    with params.reading():
        views = _views(params, _averaged(params))
    chosen = {k: params.all[k] for k in views}
    aside = _room_for(params, chosen, lambda param: param.weight.layout.dtype)
    bindings, weights, copies = _pairs(params, aside, fills=True)

    def fill(plan: Plan) -> None:
        maps.add_pairs(plan, "copy", copies, weights)
        maps.add_pairs(plan, "copy", weights, list(views.values()))

    _commit(params, fill, bindings, aside)


def swap_out(params: Params) -> None:
    """Give the weights back what was set aside, if anything was."""
    if params.set_aside is not None:
        bindings, weights, copies = _pairs(params, params.set_aside, fills=False)
        _commit(params, lambda plan: maps.add_pairs(plan, "copy", weights, copies), bindings, None)


def _pairs(
    params: Params, aside: Mapping[int, Any], fills: bool
) -> tuple[Bindings, list[View], list[View]]:
    bindings, weights, copies = Bindings(params.device), [], []
    for k, array in aside.items():
        weight, copy = params.all[k].weight, describe(params.device, "a copy", array)
        weights.append(bindings.add(weight, reads=fills, writes=True))
        copies.append(bindings.add(copy, weight.layout.order, reads=not fills, writes=fills))
    return bindings, weights, copies


def _commit(
    params: Params, fill: Callable[[Plan], None], bindings: Bindings, aside: dict[int, Any] | None
) -> None:
    params.device.refuse_capture()
    run = Run(planned(params.device, fill), bindings, {})
    params.commit_to_weights(run, partial(setattr, params, "set_aside", aside))


def _averaged(params: Params) -> dict[int, Param]:
    averaged = {k: p for k, p in enumerate(params.all) if params.groups[p.group].structure.averages}
    if not averaged:
        raise ValueError("there is no average of the weights; pass ema_decay to the optimizer")
    return averaged


def _views(params: Params, chosen: Mapping[int, Param]) -> dict[int, View]:
    """The views of the averages of those weights that have been stepped."""
    views, held = {}, state.held(params.device, list(chosen.values()))
    for (k, param), (_, keys) in zip(chosen.items(), held, strict=True):
        if "ema" in keys:
            array, view = param.arrays["ema"]
            strides = dense_strides(array.shape, array.order, array.dtype.itemsize)
            views[k] = view._replace(layout=layout_of(array.shape, strides, array.dtype))
    return views


def _room_for(
    params: Params, chosen: Mapping[int, Param], dtype_of: Callable[[Param], DType]
) -> dict[int, Any]:
    """For each param, a new array with the weight's layout, on the host or device as that is."""
    arrays = dict.fromkeys(chosen)
    for dtype in set(map(dtype_of, chosen.values())):
        alike = {k: param.weight for k, param in chosen.items() if dtype_of(param) == dtype}
        on_device = [None if weight.on_host else weight.array for weight in alike.values()]
        for (k, weight), zeros in zip(
            alike.items(), zeros_on(params.device, on_device, dtype), strict=True
        ):
            arrays[k] = np.empty_like(weight.array, dtype) if zeros is None else zeros
    return arrays
