"""Reading out the running average of the weights."""

from typing import Any

import numpy as np

from clopt._arrays import zeros_on
from clopt._launch.plan import planned
from clopt._launch.run import Run
from clopt._ops import maps
from clopt._params import state
from clopt._params.params import Params
from clopt._tensors.bindings import Bindings
from clopt._tensors.tensor import describe


def averages(params: Params) -> list[Any]:
    """A copy of each weight's average, where the weight is. Before its first step, of itself."""
    device = params.device
    averaged = {k: p for k, p in enumerate(params.all) if params.groups[p.group].structure.averages}
    if not averaged:
        raise ValueError("there is no average of the weights; pass ema_decay to the optimizer")
    copies: list[Any] = [None] * len(params.all)
    for dtype in {param.rule.arithmetic for param in averaged.values()}:
        alike = {k: p.weight for k, p in averaged.items() if p.rule.arithmetic == dtype}
        zeros = zeros_on(device, [None if w.on_host else w.array for w in alike.values()], dtype)
        for (k, weight), copy in zip(alike.items(), zeros, strict=True):
            copies[k] = np.empty_like(weight.array, dtype) if copy is None else copy
    bindings, targets, sources = Bindings(device), [], []
    with params.reading():
        held = state.held(device, list(averaged.values()))
        for (k, param), (_, keys) in zip(averaged.items(), held, strict=True):
            copy = describe(device, "ema", copies[k])
            targets.append(bindings.add(copy, param.weight.layout.order, reads=False, writes=True))
            if "ema" in keys:
                sources.append(param.arrays["ema"][1]._replace(layout=copy.layout))
            else:
                sources.append(bindings.add(param.weight))
        plan = planned(device, lambda new: maps.add_pairs(new, "copy", targets, sources))
        Run(plan, bindings, {}).make()
    return copies
