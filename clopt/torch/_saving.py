"""Writing and reading a torch optimizer's state dict."""

import copy
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from clopt._change import Action
from clopt._checkpoint import matching, save, shards
from clopt._checkpoint.matching import field
from clopt._errors import CheckpointError
from clopt._params.groups import GLOBAL, kept_on_load, later_options
from clopt._params.param import LAYOUT, Param
from clopt.torch import _views as views
from clopt.torch._codes import Codes, mark_codes
from clopt.torch._distributed_checkpoint import saved_group
from clopt.torch._header import HEADER
from clopt.torch._keywords import SWITCHES
from clopt.torch._options import native, plain
from clopt.torch._parts import Parts
from clopt.torch._sharding import tensors as sharding
from clopt.torch._weights import require_filled


def build_state_dict(
    parts: Parts, header: str, saved: dict[str, Any], portable: bool, peer: Any
) -> dict[str, Any]:
    """The state dict to save, from torch's own, which refers to the live entries.

    `peer` is torch's optimizer of the same name, or None.
    """
    params, groups, about = parts.params, saved["param_groups"], json.loads(header)
    keys = [key for group in groups for key in group["params"]]
    sharded = [(p, keys[p.index]) for p in params.all if p.shard and p.index < len(keys)]
    by_rows = [(p, key) for p, key in sharded if save.codes_in(saved["state"].get(key, {}))]
    # Neither a count on the host, under a graph, nor state by rows could keep up with later steps.
    # So that its parts belong together, all of such a dict is a copy.
    take = _copy_on_host if parts.captured or by_rows else copy.copy
    state = {key: take(entry) for key, entry in saved["state"].items()}
    if portable:
        for index, arrays in save.entries(params, portable=True).items():
            users_own = parts.state.users_part(state.get(keys[index], {}))
            state[keys[index]] = _as_tensors(parts, params.all[index], arrays) | users_own
    for param, key in () if portable else by_rows:
        state[key] |= _by_rows(parts.weights.tensors[param.index], param, state[key])
    counted = [entry for entry in state.values() if isinstance(entry, dict) and "step" in entry]
    for entry in counted:
        entry["step"] = parts.state.count_on_host(entry["step"])
        mark_codes(entry)
    about["most_steps"] = max((int(entry["step"]) for entry in counted), default=0)
    about["state_sets"] = save.state_sets(params, counted)
    # A distributed checkpoint reads only the options that the loading optimizer's groups have.
    later = later_options(params.declaration)
    if any(options := [{n: native(group[n]) for n in later if n in group} for group in groups]):
        about["options"] = options
    groups[0][HEADER] = json.dumps(about)
    unsaved = {"scaler", *SWITCHES, *params.declaration.shared_states}
    for k, group in enumerate(groups):
        group.update({name: native(value) for name, value in group.items()})
        group["lr"] = save.saved_rate(group["lr"], about["steps"])
        values = (value for key in group["params"] for value in state.get(key, {}).values())
        has_codes = any(isinstance(value, Codes) for value in values)
        # To resume a file of an earlier release, a group may need options that the file lacks.
        groups[k] = saved_group(group, unsaved, {"stacked", "lazy"}, peer, has_codes)
        if by_rows and peer and not portable:  # A DTensor cannot be marked as `Codes`.
            groups[k]["weight_decay"] = save.guarded_decay(group["weight_decay"])
    return saved | {"state": state}


def _copy_on_host(entry: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), entry)


def _as_tensors(parts: Parts, param: Param, entry: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    weight = parts.weights.tensors[param.index]
    return {k: sharding.visible(weight, param, k, torch.from_numpy(a)) for k, a in entry.items()}


def _by_rows(weight: torch.Tensor, param: Param, entry: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for key, array in shards.by_rows(param, {k: views.local(v) for k, v in entry.items()}).items():
        integers = torch.from_numpy(array.view(f"i{array.itemsize}"))  # NumPy has no bfloat16.
        tensor = sharding.gatherable(integers.view(views.TORCH_DTYPES[array.dtype]))
        found[key] = tensor if key == LAYOUT else sharding.like(weight, tensor)
    return found


def load(parts: Parts, groups: list[dict[str, Any]], state_dict: Any) -> None:
    """Load a state dict into the core and into `groups`, or raise and change nothing."""
    weights, state = parts.weights, field(state_dict, "state", Mapping)
    keys = matching.groups_by_key(state_dict)
    # torch lets a user keep more in `state`, beside the entries and inside them.
    others = {k: v for k, v in state.items() if str(k) not in keys and not _is_entry(parts, k, v)}
    state_dict = {**state_dict, "state": {k: state[k] for k in state.keys() - others}}
    saved = matching.match(parts.params, state_dict)
    for index, entry in saved.entries.items():
        _require_own_blocks(parts.params.all[index], entry)
    entries = {index: parts.state.own_part(entry) for index, entry in saved.entries.items()}
    for index, entry in saved.entries.items():
        if extra := parts.state.users_part(entry):
            others[weights.tensors[index]] = extra
    actions: list[Action] = [parts.entries.clear, partial(parts.entries.update, others)]
    shared_states = parts.params.declaration.shared_states
    never_loaded = {"params", "param_names", HEADER, *GLOBAL, *SWITCHES, *shared_states}
    for group, its_saved in zip(groups, saved.groups, strict=True):
        kept = never_loaded | kept_on_load(group)
        options = {k: copy.deepcopy(v) for k, v in its_saved.items() if k not in kept}
        if parts.captured and parts.backend.rate_array(group["lr"]) and "lr" in options:
            # A graph reads this very tensor.
            actions.append(partial(group["lr"].fill_, plain(options.pop("lr"))))
        actions.append(partial(group.update, options))
    thawed = [k for k, entry in entries.items() if entry and k not in weights.trained]
    require_filled(weights.tensors, weights.names, thawed)
    if not parts.update_weights(thawed):
        raise CheckpointError("there is state for a frozen weight that is on another device")
    try:
        parts.load(saved._replace(entries=entries), list(map(parts.options.of, groups)), actions)
    except CheckpointError:
        weights.freeze(parts.params, thawed)
        raise


def _require_own_blocks(param: Param, entry: Mapping[str, Any]) -> None:
    """torch divides an unsharded run's scales among the ranks evenly, and not by their blocks."""
    for name in save.codes_in(entry):
        if views.is_distributed(scales := entry[f"{name}_scale"]) and scales.ndim == 1:
            raise CheckpointError(
                f"{name} of {param.weight.label} has the scales of a weight that was not sharded; "
                "set state_dtype to None in that run's groups before you save, load it into an "
                "optimizer without state_dtype, and then set it in that one's groups"
            )


def _is_entry(parts: Parts, key: object, value: object) -> bool:
    """Whether this looks like a weight's state, which is an error if no group has that weight."""
    own = parts.state.own_part(value) if isinstance(value, Mapping) else {}
    return str(key).isdigit() or any(hasattr(each, "shape") for each in own.values())
