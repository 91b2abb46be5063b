"""From torch's own state dict, which refers to the live state, to the one that is saved."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from clopt._optim.adapter import saved_rate
from clopt._rules.declare import LaterHyper
from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._adapter import TorchAdapter
from clopt.torch._codes import Codes, mark_codes
from clopt.torch._distributed_checkpoint import saved_group
from clopt.torch._header import HEADER
from clopt.torch._options import native, torch_class


def finished(
    adapter: TorchAdapter, saved: dict[str, Any], header: str, portable: bool
) -> dict[str, Any]:
    groups, about = saved["param_groups"], json.loads(header)
    # No count on the host could keep up with a graph, so then all of it is a copy.
    take = _copy_on_host if adapter.captured else copy.copy
    state = {key: take(entry) for key, entry in saved["state"].items()}
    if portable:
        keys = [key for group in groups for key in group["params"]]
        for index, entry in adapter.core.state_dict(portable=True)["state"].items():
            state[keys[index]] = _as_tensors(adapter.tensors[index], entry)
    counted = [entry for entry in state.values() if isinstance(entry, dict) and "step" in entry]
    for entry in counted:
        entry["step"] = adapter.visible.count_on_host(entry["step"])
        mark_codes(entry)
    most = max((int(entry["step"]) for entry in counted), default=0)
    sets = adapter.state_sets(counted)
    # A distributed checkpoint reads only the options that the loading optimizer's groups have.
    declared = adapter.core.hyperparameters.items()
    optional = [name for name, hyper in declared if isinstance(hyper, LaterHyper)]
    options = [
        {name: native(group[name]) for name in optional if name in group} for group in groups
    ]
    about |= {"most_steps": most, "state_sets": sets} | (
        {"options": options} if any(options) else {}
    )
    groups[0][HEADER] = json.dumps(about)
    unsaved = {"scaler", *adapter.switches, *adapter.shared_states}
    peer = torch_class(type(adapter.core))
    for k, group in enumerate(groups):
        group.update({name: native(value) for name, value in group.items()})
        group["lr"] = saved_rate(group["lr"], about["steps"])
        values = (value for key in group["params"] for value in state.get(key, {}).values())
        has_codes = any(isinstance(value, Codes) for value in values)
        # Files of earlier releases lack `stacked`, and their users now have to pass it.
        groups[k] = saved_group(group, unsaved, {"stacked"}, peer, has_codes)
    return saved | {"state": state}


def _copy_on_host(entry: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), entry)


def _as_tensors(param: torch.Tensor, entry: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {name: torch.from_numpy(array) for name, array in entry.items()}
    shape = views.local(param).shape
    return {
        name: sharding.like(param, tensor) if tensor.ndim and tensor.shape == shape else tensor
        for name, tensor in tensors.items()
    }
