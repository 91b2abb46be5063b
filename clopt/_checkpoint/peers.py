"""State dicts of the packages prodigyopt and schedulefree, rewritten in clopt's layout.

Both keep part of their state among the options of each group.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from clopt._errors import CheckpointError
from clopt._params.params import Params

_Groups = Sequence[Mapping[str, Any]]
_Entries = dict[str, dict[str, Any]]

_PRODIGY = ("d", "d_max", "d_numerator", "k")
_NOT_OPTIONS = {
    *_PRODIGY,
    *("d_denom", "d_hat", "fsdp_in_use", "slice_p"),
    *("train_mode", "r", "weight_sum", "lr_max", "scheduled_lr"),
}


def translated(params: Params, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A peer's state dict as clopt.torch would have saved it. Any other is returned as it is."""
    groups = saved["param_groups"]
    translate, mark = _PEERS.get(params.declaration.name, (None, ""))
    if not (translate and groups and mark in groups[0] and "clopt" not in {*saved, *groups[0]}):
        return saved
    try:
        entries = {str(key): dict(entry) for key, entry in saved["state"].items() if entry}
        steps = groups[0]["k"]
        progress = (
            params.progress.header() | {"steps": steps, "scaler": None} | translate(groups, entries)
        )
        about = json.dumps(progress)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"the saved state is incomplete or damaged: {error!r}") from error
    options = [{k: v for k, v in group.items() if k not in _NOT_OPTIONS} for group in groups]
    options[0]["clopt"] = about
    return {"state": entries, "param_groups": options}


def _from_prodigyopt(groups: _Groups, entries: _Entries) -> dict[str, Any]:
    """Rewrites the entries in place, and returns what belongs in the header."""
    if any(group.get("slice_p", 1) != 1 for group in groups):
        raise CheckpointError(
            "prodigyopt saved this with slice_p, and so kept s and p0 for only some elements; "
            "clopt needs them all, so start a new optimizer from these weights"
        )
    for entry in entries.values():
        shape, start = entry["exp_avg_sq"].shape, entry["p0"]
        entry["s"] = entry["s"].reshape(shape)
        # For a weight that started as zeros, it keeps a single 0.
        entry["p0"] = start.reshape(shape) if start.ndim else start.expand(shape)
    return {"state": {name: float(groups[0][name]) for name in _PRODIGY}}


def _from_schedulefree(groups: _Groups, entries: _Entries) -> dict[str, Any]:
    """Rewrites the entries in place, and returns what belongs in the header."""
    for group in groups:
        if "silent_sgd_phase" in group or "betas" not in group:
            raise CheckpointError("of schedulefree's optimizers, only AdamWScheduleFree's loads")
        if group["r"]:
            raise CheckpointError(f"schedulefree saved this with r={group['r']}; clopt has only 0")
        lr_max = max(float(group["lr_max"]), 0)
        latest = lr_max ** group["weight_lr_power"]
        relative_sum = float(group["weight_sum"]) / latest if latest else 0.0
        for key in entries.keys() & map(str, group["params"]):
            entries[key].update(step=group["k"], lr_max=lr_max, relative_weight_sum=relative_sum)
    return {"training": groups[0]["train_mode"]}


# By clopt's name for the optimizer: the translation, and a key that only the peer's groups have.
_PEERS = {
    "Prodigy": (_from_prodigyopt, "d_numerator"),
    "ScheduleFreeAdamW": (_from_schedulefree, "train_mode"),
}
