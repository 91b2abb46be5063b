"""Reading saved arenas entry by entry, so that the loader can convert int4 state of version 1."""

from collections.abc import Mapping
from dataclasses import replace

from tinygrad import Tensor

from clopt._devices.device import Buffer
from clopt._errors import CheckpointError
from clopt._params import state
from clopt._params.param import StateArray, allocate
from clopt._params.params import Params
from clopt._params.state import Entry
from clopt._rules.tensor_rule import stored_state


def entries_in(params: Params, saved: Mapping[Buffer, Buffer]) -> dict[int, Entry]:
    """`saved` has a buffer that stands in for each of some of the params' own."""
    entries = {}
    for param in params.all:
        arrays = {
            key: (array, view._replace(memory=tuple(saved.get(b, b) for b in view.memory)))
            for key, (array, view) in param.arrays.items()
        }
        entries[param.index] = state.read(params.device, replace(param, arrays=arrays))
    return entries


def entries_saved_in_int4(params: Params, saved: Mapping[str, Tensor]) -> dict[int, Entry]:
    """`saved` is tinygrad's own state dict, from when the groups that are now int8 were int4."""
    olds, names = [], (f"state.{k}" for k in range(len(saved) + 1))
    for param in params.all:
        structure, dtype = params.groups[param.group].structure, param.weight.layout.dtype
        if structure.state_dtype == "int8":
            structure = structure._replace(state_dtype="int4")
        states = {n: stored_state(params.declaration, structure, n, dtype) for n in param.states}
        olds.append(replace(param, states=states, arrays={}))

    def next_arena(_: StateArray, nbytes: int) -> Buffer:
        if (name := next(names)) not in saved or saved[name].nbytes() != nbytes:
            raise CheckpointError(
                f"{name} is not that of this optimizer in int4; for any other state of tinygrad's "
                "own, use nn.state.load_state_dict"
            )
        return params.device.constant(saved[name].numpy())

    allocate(olds, next_arena, params.device.profile)
    return {old.index: state.read(params.device, old) for old in olds}
