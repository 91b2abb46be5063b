"""Reading out the running average of the weights."""

from typing import Any

import numpy as np

from clopt._arrays import zeros_on
from clopt._launch import maps
from clopt._launch.batch import Batch, Placed
from clopt._launch.plan import planned
from clopt._launch.tensors import describe
from clopt._optim import entries
from clopt._optim.roster import Roster


def averages(roster: Roster) -> list[Any]:
    """A copy of each weight's average, where the weight is. Before its first step, of itself."""
    stream, members = roster.stream, roster.members
    averaged = [k for k, m in enumerate(members) if roster.groups[m.group].structure.averages]
    if not averaged:
        raise ValueError("there is no average of the weights; pass ema_decay to the optimizer")
    copies: list[Any] = [None] * len(members)
    for dtype in {members[k].recipe.arithmetic for k in averaged}:
        alike = {k: members[k].weight for k in averaged if members[k].recipe.arithmetic == dtype}
        on_device = [None if weight.on_host else weight.array for weight in alike.values()]
        for (k, weight), copy in zip(
            alike.items(), zeros_on(stream, on_device, dtype), strict=True
        ):
            copies[k] = np.empty_like(weight.array, dtype) if copy is None else copy
    batch, sources = Batch(stream), []
    counters, weights = entries.counters(stream, members), roster.weights.present
    for k in averaged:
        member, copy = members[k], describe(stream, "ema", copies[k])
        batch.add(copy, member.weight.layout.order, reads=False, writes=True)
        if counters[k]["held"] >> member.states["ema"].bit & 1:
            sources.append(Placed(copy.layout, member.place("ema")))
        else:
            sources.append(Placed(weights[k].layout, roster.weights.fixed(weights[k].place)))
    plan = planned(stream, lambda new: maps.add_pairs(new, "copy", batch.present, sources))
    plan.run(batch, {}, roster.weights)
    return copies
