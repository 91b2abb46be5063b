"""Deciding whether a state dict is this optimizer's, and which part is whose.

It may be the core's, an adapter's or torch's. Nothing in it is trusted.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from clopt import _checks
from clopt._checkpoint import peers
from clopt._errors import CheckpointError
from clopt._params.params import Params
from clopt._params.progress import VERSION
from clopt._rules.declare import Declaration

Saved: TypeAlias = Mapping[str, Any]

# torch's state dicts do not name their optimizer, so it is known by its groups' keys.
_TORCH_KEYS = frozenset(
    {"alpha", "amsgrad", "beta2_decay", "betas", "centered", "d", "dampening", "eps", "etas"}
    | {"initial_accumulator_value", "lambd", "lr_decay", "momentum", "momentum_decay"}
    | {"nesterov", "rho", "step_sizes", "t0"}
    | {"trust_ratio"}  # None of torch's has it, and without it LAMB would pass for RAdam.
)


class Checkpoint(NamedTuple):
    """Saved state, keyed by the loading optimizer's indices. Whatever it omits is not changed."""

    entries: Mapping[int, Saved]
    progress: Saved | None = None
    groups: Sequence[Saved] = ()
    weights: Mapping[int, Saved] = {}  # what it says of the weight that an entry was saved for
    # A distributed checkpoint is read into the loading optimizer's own state dict. That casts the
    # saved arrays to its dtypes, and leaves out those that it has no place for.
    distributed: bool = False


def field(saved: object, key: str, kind: Any = object) -> Any:
    if not (isinstance(saved, Mapping) and key in saved):
        raise CheckpointError(f'the saved state lacks "{key}"')
    if not isinstance(saved[key], kind):
        raise CheckpointError(f'the saved "{key}" cannot be a {type(saved[key]).__name__}')
    return saved[key]


@contextmanager
def checking() -> Iterator[None]:
    """Turn an argument check's error into CheckpointError. Keep it narrow, or it hides bugs."""
    try:
        yield
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"the saved state is not valid: {error}") from error


def require_version(about: object) -> None:
    version = field(about, "version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"the format version, {version!r}, is not one that clopt writes")
    if version > VERSION:
        raise CheckpointError(
            f"the format version is {version}, newer than this clopt reads ({VERSION}); upgrade it"
        )


def progress_in(params: Params, about: Saved | str | bytes) -> dict[str, Any]:
    """The checked progress of a header, which adapters keep as JSON.

    `most_steps` is the greatest count that a tensor had when the header was written. If one
    has more, another optimizer took those steps, and passed the header on unread.
    """
    if not isinstance(about, Mapping):
        with checking():
            parsed = json.loads(about)
        about = {"most_steps": field(parsed, "steps"), "version": 1, **parsed}
    require_version(about)
    name = params.declaration.name
    if about.get("optimizer", name) != name:
        raise CheckpointError(f"the state was saved by {about['optimizer']}, not by {name}")
    scaler, state = field(about, "scaler"), about.get("state", {})
    if state is None or (about.get("lacks_scaler") and params.progress.scaler):
        raise CheckpointError(
            "these groups were copied while a step was under way, and lack its "
            f"{'state per optimizer' if state is None else 'loss scale'}; save with state_dict(), "
            "or read optimizer.state before copying the groups"
        )
    for key in field({"state": state}, "state", Mapping):
        if key not in params.declaration.shared_states:
            raise CheckpointError(f"the optimizer has saved {key!r}, unknown to {name}")
        field(state, key, float)
    with checking():
        return {
            "steps": _checks.integer("steps", field(about, "steps")),
            "most_steps": _checks.number(
                "most_steps", about.get("most_steps", math.inf), "[0, inf]"
            ),
            "seed": _checks.integer("seed", field(about, "seed"), -(2**63), 2**64 - 1),
            "training": _checks.flag("training", field(about, "training")),
            "state": state,
            "state_sets": [frozenset(each) for each in about.get("state_sets", ())],
            "scaler": scaler
            and {
                "scale": _checks.number("scale", field(scaler, "scale"), "(0, 3.4e38]"),
                "good_steps": _checks.integer(
                    "good_steps", field(scaler, "good_steps"), 0, 2**31 - 1
                ),
            },
        }


def groups_by_key(saved: object) -> dict[str, int]:
    """The index of each tensor's group. Keys become strings, as JSON or YAML may have made them."""
    groups = enumerate(field(saved, "param_groups", Sequence))
    return {str(key): k for k, group in groups for key in field(group, "params", Sequence)}


def match(params: Params, saved: Any) -> Checkpoint:
    field(saved, "state", Mapping)
    homes = groups_by_key(saved)
    saved = peers.translated(params, saved)
    states, groups = saved["state"], [_unpacked(params, each) for each in saved["param_groups"]]
    entries = {str(key): entry for key, entry in states.items() if entry is not None}
    if len(groups) != len(params.groups):
        raise CheckpointError(
            f"the state was saved with {len(groups)} groups, not {len(params.groups)}"
        )
    weights: dict[str, Saved] = {}
    if (about := saved.get("clopt")) is not None:
        field(about, "optimizer")
        progress = progress_in(params, about)
        weights = {str(k): each for k, each in enumerate(field(about, "weights", Sequence))}
        names = [field(field(weights, key), "name", str | None) for key in homes]
    else:
        if groups and groups[0].get("clopt") is not None:
            progress = progress_in(params, field(groups[0], "clopt", str))
            with checking():  # These are the options that a distributed checkpoint may skip.
                for k, options in enumerate(json.loads(groups[0]["clopt"]).get("options", ())):
                    groups[k : k + 1] = [options | group for group in groups[k : k + 1]]
        else:  # torch keeps no count of its own, but a tensor that was never left out has it.
            _require_same_optimizer(params.declaration, groups)
            if entries and (shared := params.declaration.shared_states):
                raise CheckpointError(f"the saved state lacks {shared[0]!r}: clopt did not save it")
            afresh: dict[str, Any] = {"steps": 0, "most_steps": 0, "scaler": None, "state": {}}
            progress = progress_in(params, params.progress.header() | afresh)
        named = [field(g, "param_names", Sequence) for g in groups if "param_names" in g]
        names = [str(name) for group in named for name in group]
    keys = _keys([param.name for param in params.all], list(homes), names)
    if stray := entries.keys() - homes.keys():
        raise CheckpointError(f"there is state for tensor {min(stray)}, which no group has")
    found: dict[int, int] = {}
    for param, key in zip(params.all, keys, strict=True):
        if found.setdefault(param.group, homes[key]) != homes[key]:
            raise CheckpointError(
                f"{param.weight.label} was saved in another group than its neighbours"
            )
    return Checkpoint(
        {k: field(entries, key, Mapping) if key in entries else {} for k, key in enumerate(keys)},
        progress,
        [groups[found.get(k, k)] for k in range(len(groups))],
        {k: weights[key] for k, key in enumerate(keys) if weights},
        any(is_placeholder(group.get("foreach")) for group in groups),
    )


def is_placeholder(value: object) -> bool:
    """clopt.torch gives a distributed checkpoint an empty dict for each key that it is to skip."""
    return isinstance(value, dict) and not value


def _unpacked(params: Params, group: Saved) -> Saved:
    """A saved group without what clopt.torch did to its options for a distributed checkpoint."""
    declared = params.declaration.hyperparameters
    options = {k: v for k, v in group.items() if not (k in declared and is_placeholder(v))}
    match options.get("weight_decay"):
        case (weight_decay, str()):
            options["weight_decay"] = weight_decay
    return options


def _require_same_optimizer(declaration: Declaration, groups: Sequence[Saved]) -> None:
    name = declaration.name
    for group in groups:
        if differing := (declaration.hyperparameters.keys() ^ group.keys()) & _TORCH_KEYS:
            keys = ", ".join(sorted(differing))
            raise CheckpointError(f"the state is another optimizer's than {name}: see {keys}")
        coupled = not group.get("decoupled_weight_decay", True) and group.get("weight_decay")
        if name == "AdamW" and coupled:
            raise CheckpointError("the state was saved by Adam, whose decay differs from AdamW's")


def _keys(own: Sequence[str | None], keys: list[str], names: Sequence[str | None]) -> list[str]:
    """Each tensor's key: by name if each has its own on both sides, else by position."""
    if len(set(names) - {None}) == len(names) == len(keys) and len(set(own) - {None}) == len(own):
        by_name = dict(zip(names, keys, strict=True))
        for name in own:
            if name not in by_name:
                raise CheckpointError(f"params[{name!r}] is not in the saved state")
        for name in by_name.keys() - set(own):
            raise CheckpointError(f"the saved state has {name!r}, and the optimizer has not")
        return [by_name[name] for name in own]
    if len(keys) != len(own):
        raise CheckpointError(f"the state was saved for {len(keys)} tensors, not {len(own)}")
    return keys
