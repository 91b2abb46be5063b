"""A torch optimizer's weights in the core's terms. They may be frozen, thawed, moved or added to.

An index counts all the optimizer's tensors, frozen or not. Call everything with autograd off.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from clopt._change import Action
from clopt._checkpoint import arrays
from clopt._params.groups import Group
from clopt._params.param import FROZEN, Param
from clopt._params.params import NewGroup, Params
from clopt._rules.axes import LINES
from clopt._rules.declare import Declaration
from clopt._rules.tensor_rule import TensorRule
from clopt._tensors.shards import Shard
from clopt.torch import _views as views
from clopt.torch._backends.base import TorchBackend
from clopt.torch._gradients import Gradients
from clopt.torch._sharding import tensors as sharding

Groups = Sequence[dict[str, Any]]


def all_params(groups: Groups) -> list[torch.Tensor]:
    params: list[torch.Tensor] = []
    for group in groups:
        params += group["params"]
    return params


def names_of(groups: Groups) -> list[str | None]:
    return [n for g in groups for n in g.get("param_names") or [None] * len(g["params"])]


def label_of(names: Sequence[str | None], index: int, what: str = "params") -> str:
    return f"{what}[{index if names[index] is None else names[index]!r}]"


def is_filled(param: torch.Tensor) -> bool:
    """Whether it has values. A lazy module's weight has none yet, and nor has one on meta."""
    return not (torch.nn.parameter.is_lazy(param) or param.is_meta)


def require_filled(
    params: Sequence[torch.Tensor], names: Sequence[str | None], indices: Iterable[int]
) -> None:
    for index in indices:
        if not is_filled(params[index]):
            raise ValueError(
                f"{label_of(names, index)} is lazy or on meta, and has no values yet; run its "
                "module once, or load them"
            )


def trained_among(params: Sequence[torch.Tensor], state: Mapping[Any, Any]) -> list[int]:
    """A weight that has no values yet counts as frozen."""
    return [
        k
        for k, p in enumerate(params)
        if (p.requires_grad and is_filled(p)) or p.grad is not None or state.get(p)
    ]


class _Trained(NamedTuple):
    facts: object  # as the core has the weight. None makes it count as changed.
    storage: object  # If torch moves the weight, the core's array must still have its memory.


class Weights:
    """The tensors that the core has been given, and how they were then."""

    def __init__(self, backend: TorchBackend) -> None:
        self._backend = backend
        self.tensors: list[torch.Tensor] = []
        self.names: list[str | None] = []
        self.trained: dict[int, _Trained] = {}
        self._sizes: list[int] = []  # of the groups
        self._sharded: dict[int, torch.Tensor] = {}
        self._complex: set[int] = set()
        self._viewed = False  # Some are DTensors or complex, so that the core has views of them.
        # The trained ones, the frozen ones, and a watch on the former. None after any change.
        self._watched: tuple[list[torch.Tensor], list[torch.Tensor], views.Watch] | None = None
        self._bucket_watches: WeakKeyDictionary[Gradients, views.Watch] = WeakKeyDictionary()
        self._last_touched: tuple[object, list[int], list[torch.Tensor]] = None, [], []

    def is_prefix_of(self, groups: Groups) -> bool:
        """Whether these groups start with the known ones. False if a tensor came or went there."""
        known = groups[: len(self._sizes)]
        sizes = [len(group["params"]) for group in known]
        return sizes == self._sizes and views.identical(all_params(known), self.tensors)

    def unchanged(self, state: Mapping[Any, Any], only: Sequence[torch.Tensor] | None) -> bool:
        """The quick test of every step. If it says no, ask `changed` and `thawed`.

        Gradient release asks about `only` the weights that it is about to update. Those that it has
        updated are of another class until the step ends, and so would never pass.
        """
        if not self._watched:
            return False
        trained, frozen, watch = self._watched
        if frozen and _thawed(frozen, state):
            return False
        if only is None:
            return watch.unchanged(self._local(trained))
        bucket = self.gradients.of(only)
        indices = [k for k in bucket.among if k in self.trained]
        weights = self._local([self.tensors[k] for k in indices])
        if bucket not in self._bucket_watches:
            if list(map(views.facts, weights)) != [self.trained[k].facts for k in indices]:
                return False
            self._bucket_watches[bucket] = views.Watch(weights)
        return self._bucket_watches[bucket].unchanged(weights)

    def changed(self) -> list[int]:
        """The trained weights that have other memory, or another shape, layout or dtype."""
        facts = {k: views.facts(views.local(self.tensors[k])) for k in self.trained}
        return [k for k, known in self.trained.items() if known.facts != facts[k]]

    def thawed(self, state: Mapping[Any, Any]) -> list[int]:
        """The frozen weights that have since been given a gradient or state."""
        frozen = (k for k in range(len(self.tensors)) if k not in self.trained)
        return [k for k in frozen if _thawed([self.tensors[k]], state)]

    def watch(self) -> None:
        """Take the weights as they are now for the ones that `unchanged` compares with."""
        trained = [self.tensors[k] for k in self.trained]
        frozen = [param for k, param in enumerate(self.tensors) if k not in self.trained]
        labels = [label_of(self.names, k, "grads") for k in range(len(self.tensors))]
        self.gradients = Gradients(list(self.tensors), labels)
        self._watched = trained, frozen, views.Watch(self._local(trained))

    def are_on_this_device(self, tensors: Iterable[torch.Tensor]) -> bool:
        return all(views.local(tensor).device == self._backend.where for tensor in tensors)

    def new_groups(
        self, groups: Groups, checked: Sequence[Group], trained: Sequence[int]
    ) -> tuple[list[NewGroup], Callable[[], None]]:
        """These groups for the core, and what to call once it has taken them.

        `trained` has the positions, among these groups' tensors, of those that are not frozen.
        """
        first, first_group = len(self.tensors), len(self._sizes)
        tensors, names = all_params(groups), names_of(groups)
        chosen = {first + k: tensors[k] for k in trained}
        arrays, noted = self._arrays(chosen, self.names + names), _as_they_are(chosen)
        new, start = [], first
        for group, options in zip(groups, checked, strict=True):
            own = [arrays.get(start + k, FROZEN) for k in range(len(group["params"]))]
            new.append(NewGroup(options, own, names_of([group])))
            start += len(own)

        def accept() -> None:
            self._watched, self.tensors[first:], self.names[first:] = None, tensors, names
            self._sizes[first_group:] = [len(each.arrays) for each in new]
            self.trained |= noted

        return new, accept

    def update(self, params: Params, indices: Sequence[int]) -> None:
        """Have the core step these weights as they now are."""
        chosen, thawed = {k: self.tensors[k] for k in indices}, set(indices) - self.trained.keys()
        self._watched = None
        # If this is interrupted, they count as changed, and the next step tries again.
        for k in indices:
            self.trained[k] = _Trained(None, None if k in thawed else self.trained[k].storage)
        try:
            params.set_weights(self._arrays(chosen, self.names))
        except (TypeError, ValueError):  # They were refused, so those that were frozen stay so.
            self.trained = {k: each for k, each in self.trained.items() if k not in thawed}
            raise
        self.trained |= _as_they_are(chosen)

    def resize(
        self, params: Params, index: int, new: torch.Tensor, keep: Any, show: Action
    ) -> None:
        """Put `new` in a weight's place. `show` joins that change."""
        noted: dict[int, _Trained] = {}

        def accept() -> None:
            self._watched, self.tensors[index], self._last_touched = None, new, (None, [], [])
            self.trained |= noted

        if index not in self.trained:
            params.commit([accept, show])
            return
        label, old = label_of(self.names, index), self.tensors[index]
        if views.is_distributed(old) or views.is_distributed(new) or index in self._sharded:
            raise ValueError(f"{label} is shared among ranks, so it cannot be resized")
        if (new.device, new.dtype) != (old.device, old.dtype):
            raise ValueError(f"the new weight must be {old.dtype} on {old.device}, as {label} is")
        # If it is refused, a back end that keeps copies is given the old weight again.
        self._watched, self.trained[index] = None, self.trained[index]._replace(facts=None)
        array, noted = self._arrays({index: new}, self.names)[index], _as_they_are({index: new})

        def values_from(row: int) -> Any:
            return arrays.read(label, "weight", views.local(new)[row:])

        params.resize(index, array, keep, values_from, [accept, show])

    def freeze(self, params: Params, indices: Sequence[int]) -> None:
        """Undo the `update` of weights that were frozen, and have not been stepped since."""
        self._watched = None
        params.set_weights(dict.fromkeys(indices, FROZEN))
        self.trained = {k: each for k, each in self.trained.items() if k not in indices}

    def _arrays(
        self, chosen: Mapping[int, torch.Tensor], names: Sequence[str | None]
    ) -> dict[int, Any]:
        """Check these weights, and return them as arrays."""
        for part in map(views.own_part, chosen.values()):
            # Mapped from a file, it may be unaligned, and would be copied twice at every step.
            is_plain = part.is_cpu and part.layout == torch.strided and self._backend.in_place
            if is_plain and part.data_ptr() % part.element_size():
                part.data = part.data.clone()
        weights, where = {k: views.local(param) for k, param in chosen.items()}, self._backend.where
        for index, weight in weights.items():
            views.require_plain(label := label_of(names, index), weight)
            if not views.layout(weight).dense:
                raise ValueError(f"{label} has gaps, or elements that overlap; pass a dense copy")
            if weight.device != where:
                raise ValueError(
                    f"{label} is on {weight.device} and {label_of(names, min(weights))} on "
                    f"{where}; give each device an optimizer of its own"
                )
            views.require_memory(label, weight)
        if not self._backend.in_place:
            every = {k: views.local(self.tensors[k]) for k in self.trained} | weights
            views.refuse_ties((label_of(names, k), weight) for k, weight in every.items())
        self._viewed |= any(weights[k] is not param for k, param in chosen.items())
        self._complex -= chosen.keys()
        self._complex |= {k for k, param in chosen.items() if param.is_complex()}
        for index, param in chosen.items():
            self._sharded.pop(index, None)  # A group that was refused may have had this index.
            if sharding.is_sharded(param):
                self._sharded[index] = param
        return self._backend.weight_arrays(weights)

    def is_complex(self, index: int) -> bool:
        return index in self._complex

    def shard_of(self, index: int) -> Shard | None:
        return sharding.shard_of(self._sharded[index]) if index in self._sharded else None

    def require_steppable(
        self, param: Param, as_matrix: Callable[[], TensorRule], declaration: Declaration
    ) -> None:
        """Refuse a rule that cannot take this weight as a shard, or as pairs of real numbers."""
        by, rule = declaration.name, param.rule
        if param.index in self._complex and not param.frozen:
            has_axes = any(
                s.level in LINES or s.words & {"fan_in", "fan_out"} for s in rule.sections
            )
            if rule.iteration or has_axes or declaration.only_sparse:
                raise ValueError(
                    f"{param.weight.label} is complex, which {by} does not take; give it to "
                    "another optimizer, such as AdamW"
                )
        if param.index in self._sharded and not param.frozen:
            flattened = sharding.flattened(self._sharded[param.index])
            sharding.require_shardable(param, as_matrix() if flattened else None, by)

    def touch(self, which: Sequence[object]) -> list[int]:
        """Tell autograd of the weights that were written, in case a graph has saved one.

        `which` has None for the others. Returns the indices of the former.
        """
        if which is not self._last_touched[0]:
            indices = [index for index in self.trained if which[index] is not None]
            params = [self.tensors[index] for index in indices]
            # Keep only a tuple, which holds layouts. A list holds the gradients themselves.
            key = which if isinstance(which, tuple) else None
            shards = self._local(params) if self._viewed else []
            self._last_touched = key, indices, params + shards
        torch.autograd.graph.increment_version(self._last_touched[2])
        return self._last_touched[1]

    def _local(self, params: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(views.local, params)) if self._viewed else params


def _thawed(frozen: Sequence[torch.Tensor], state: Mapping[Any, Any]) -> bool:
    return any(param.grad is not None for param in frozen) or any(map(state.get, frozen))


def _as_they_are(params: Mapping[int, torch.Tensor]) -> dict[int, _Trained]:
    weights = {k: views.local(param) for k, param in params.items()}
    return {k: _Trained(views.facts(w), w.untyped_storage()) for k, w in weights.items()}
