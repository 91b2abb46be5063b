"""Deciding whether saved state is this optimizer's, and which part is whose."""

from collections.abc import Mapping, Sequence
from typing import Any

from clopt._errors import CheckpointError
from clopt._optim.declare import Declaration

Saved = Mapping[str, Any]

# torch's state dicts do not name their optimizer, so it is known by its groups' keys.
_TORCH_KEYS = frozenset(
    {"alpha", "amsgrad", "beta2_decay", "betas", "centered", "d", "dampening", "eps", "etas"}
    | {"initial_accumulator_value", "lambd", "lr_decay", "momentum", "momentum_decay"}
    | {"nesterov", "rho", "step_sizes", "t0"}
    | {"trust_ratio"}  # None of torch's has it, and without it LAMB would pass for RAdam.
)


def require_same_optimizer(
    declaration: Declaration, about: Saved | None, groups: Sequence[Saved]
) -> None:
    name, own = declaration.name, declaration.hyperparameters.keys()
    if about is not None:
        if about["optimizer"] != name:
            raise CheckpointError(f"the state was saved by {about['optimizer']}, not by {name}")
        return
    for group in groups:
        if differing := (own ^ group.keys()) & _TORCH_KEYS:
            keys = ", ".join(sorted(differing))
            raise CheckpointError(f"the state is another optimizer's than {name}: see {keys}")
        coupled = not group.get("decoupled_weight_decay", True) and group.get("weight_decay")
        if name == "AdamW" and coupled:
            raise CheckpointError("the state was saved by Adam, whose decay differs from AdamW's")


def match_tensors(
    own: Sequence[str | None], about: Saved | None, groups: Sequence[Saved]
) -> list[Any]:
    """Each tensor's key in the saved state: by name if both sides have names, else by position."""
    keys = [key for group in groups for key in group["params"]]
    if about is None:
        names = [name for group in groups for name in group.get("param_names", ())]
    else:
        names = [about["weights"][key]["name"] for key in keys]
    if len(names) == len(keys) and None not in names and None not in own:
        by_name = dict(zip(names, keys, strict=True))
        for name in own:
            if name not in by_name:
                raise CheckpointError(f"params[{name!r}] is not in the saved state")
        if extra := by_name.keys() - set(own):
            raise CheckpointError(f"the saved state has {min(extra)!r}, and the optimizer has not")
        return [by_name[name] for name in own]
    if len(keys) != len(own):
        raise CheckpointError(f"the state was saved for {len(keys)} tensors, not {len(own)}")
    return keys


def match_groups(
    homes: Sequence[int], count: int, keys: Sequence[Any], groups: Sequence[Saved]
) -> list[Saved]:
    """For each of `count` groups, the saved one that held its tensors. `homes` has each one's."""
    if len(groups) != count:
        raise CheckpointError(f"the state was saved with {len(groups)} groups, not {count}")
    saved_homes = {key: number for number, group in enumerate(groups) for key in group["params"]}
    found: dict[int, int] = {}
    for index, (home, key) in enumerate(zip(homes, keys, strict=True)):
        if found.setdefault(home, saved_homes[key]) != saved_homes[key]:
            raise CheckpointError(f"params[{index}] was saved in another group than its neighbours")
    return [groups[found.get(number, number)] for number in range(count)]
