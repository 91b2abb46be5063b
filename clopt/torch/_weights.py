"""Following a torch optimizer's weights, which may be frozen, thawed, moved or added to."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch

from clopt._devices.arrays import device_for
from clopt._devices.device import Device
from clopt._devices.opencl import Queue
from clopt._optim.adapter import FROZEN, Adapter, Param, TensorRule, defaults_of, later_options
from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._gradients import Gradients
from clopt.torch._options import PLAIN, plain, switches_of
from clopt.torch._products import TorchProducts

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


class Weights(Adapter, ABC):
    """Call it with autograd off. Indices count all the optimizer's tensors, frozen or not."""

    owns_groups = True

    def __init__(
        self, optimizer: Any, device: torch.device, trained: Sequence[int], options: dict[str, Any]
    ) -> None:
        self._optimizer: Any = weakref.proxy(optimizer)
        self._torch_device, self._ranks = device, options.pop("process_group")
        self.option_names = tuple(defaults_of(optimizer._kind._declaration))
        self.switches = switches_of(optimizer._kind)
        self._later = later_options(optimizer._kind._declaration)
        self._device = device_for((), queue := self._queue(options["queue"]))
        if self._device.profile.ptx or self._device.profile.uses_host_memory:
            self.products = TorchProducts(
                device if self._device.profile.ptx else torch.device("cpu")
            )
        groups = optimizer.param_groups
        self.tensors, self._names = all_params(groups), names_of(groups)
        self._sizes = [len(group["params"]) for group in groups]
        # For each weight that is trained: its facts as the core has it, and its memory. A weight
        # that torch moves leaves that behind, still valid and still ours.
        self._trained: dict[int, tuple[object, object]] = {}
        # By their ids, the arrays of such weights, and whether each has lost its shape.
        self._sharded: dict[int, tuple[Any, bool]] = {}
        self._distributed = False
        # The trained, the frozen, and a watch on the former. None after any change.
        self._watched: tuple[list[torch.Tensor], list[torch.Tensor], views.Watch] | None = None
        shared_out = optimizer._zero is not None or self._ranks
        self.whole_model = not shared_out and 0 < len(trained) == len(self.tensors)
        with self._handing_over(trained) as arrays:
            firsts = accumulate(self._sizes, initial=0)
            own = [self._group(g, arrays, first) for g, first in zip(groups, firsts, strict=False)]
            for group in own:  # A scheduler may have run past its end. It is a step that minds.
                group["lr"] = max(group["lr"], 0.0) if type(group["lr"]) is float else group["lr"]
            self.create(optimizer._kind, own, **options | {"queue": queue})
            self._find_ranks()
        self._watch()

    @abstractmethod
    def _queue(self, given: Queue | None) -> Queue | Device: ...

    @abstractmethod
    def _arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        """What the core is to step in the place of these."""

    @abstractmethod
    def _state_was_replaced(self, indices: Iterable[int]) -> bool: ...

    @abstractmethod
    def _has_state(self, params: Sequence[torch.Tensor]) -> bool:
        """Whether someone has put an entry for one of these frozen weights."""

    def follow_weights(self) -> bool:
        """False if they have changed too much to be followed."""
        groups = self._optimizer.param_groups
        count = len(self.core.param_groups)
        self._forget_from(count)
        if [len(group["params"]) for group in groups[:count]] != self._sizes or not views.identical(
            all_params(groups[:count]), self.tensors
        ):
            return False
        if self._watched and len(groups) == count:
            trained, frozen, watch = self._watched
            if not self._thawed(frozen) and watch.unchanged(self._local(trained)):
                return True
        self._watched = None
        frozen_at = [k for k in range(len(self.tensors)) if k not in self._trained]
        changed = [
            k
            for k, (facts, _) in self._trained.items()
            if facts != views.facts(views.local(self.tensors[k]))
        ]
        if changed and self._state_was_replaced(changed):
            return False  # Someone has fitted the state to the new weight, or will be told to.
        changed += [k for k in frozen_at if self._thawed([self.tensors[k]])]
        if not (self.hand_over(changed) and all(map(self._add, groups[count:]))):
            return False
        self._watch()
        return True

    def _thawed(self, frozen: Sequence[torch.Tensor]) -> bool:
        return any(param.grad is not None for param in frozen) or self._has_state(frozen)

    def _watch(self) -> None:
        trained = [self.tensors[k] for k in self._trained]
        frozen = [param for k, param in enumerate(self.tensors) if k not in self._trained]
        labels = [label_of(self._names, k, "grads") for k in range(len(self.tensors))]
        self._gradients = Gradients(list(self.tensors), labels)
        self._watched = trained, frozen, views.Watch(self._local(trained))

    def add_last_group(self) -> bool:
        """The short way, which does not look at the other groups. False if that will not do."""
        groups = self._optimizer.param_groups
        return len(groups) == len(self.core.param_groups) + 1 and self._add(groups[-1])

    def hand_over(self, indices: Sequence[int]) -> bool:
        """Have the core step these weights as they now are. False if one is on another device."""
        if self._elsewhere(indices):
            return False
        if indices:
            with self._handing_over(indices) as arrays:
                self._find_ranks()
                self.set_weights(arrays)
        return True

    def _add(self, group: dict[str, Any]) -> bool:
        self._forget_from(len(self.core.param_groups))
        first = len(self.tensors)
        self._sizes.append(len(group["params"]))
        self._names[first:], self.tensors[first:] = names_of([group]), group["params"]
        trained = [first + k for k in trained_among(group["params"], self._optimizer.state)]
        if self._elsewhere(trained):
            return False
        with self._handing_over(trained) as arrays:
            self._find_ranks()
            self.add_group(self._group(group, arrays, first))
        return True

    def _forget_from(self, count: int) -> None:
        """Drop a group that the core did not take."""
        if len(self._sizes) > count:
            first = sum(self._sizes[:count])
            self._trained = {k: each for k, each in self._trained.items() if k < first}
            del self.tensors[first:], self._names[first:], self._sizes[count:]

    def _elsewhere(self, indices: Iterable[int]) -> bool:
        return any(views.local(self.tensors[k]).device != self._torch_device for k in indices)

    @contextmanager
    def _handing_over(self, indices: Sequence[int]) -> Iterator[dict[int, Any]]:
        """These weights, checked, as arrays. Unless the block ends, they count as changed."""
        weights = {index: views.local(self.tensors[index]) for index in indices}
        for index, weight in weights.items():
            views.require_plain(label := label_of(self._names, index), weight)
            if not views.layout(weight).dense:
                raise ValueError(f"{label} has gaps, or elements that overlap; pass a dense copy")
            if weight.device != self._torch_device:
                raise ValueError(
                    f"{label} is on {weight.device} and {label_of(self._names, indices[0])} on "
                    f"{self._torch_device}; give each device an optimizer of its own"
                )
            views.require_memory(label, weight)
        thawed, self._watched = [k for k in indices if k not in self._trained], None
        self._trained |= {k: (None, self._trained.get(k, (None, None))[1]) for k in indices}
        self._distributed |= any(views.is_distributed(self.tensors[k]) for k in indices)
        try:
            arrays = self._arrays(weights) if weights else {}
            self._sharded |= {
                id(arrays[k]): (arrays[k], sharding.flattened(self.tensors[k]))
                for k in indices
                if sharding.is_sharded(self.tensors[k])
            }
            yield arrays
        except (TypeError, ValueError):  # They were refused, and so stay frozen.
            self._trained = {k: each for k, each in self._trained.items() if k not in thawed}
            raise
        self._trained |= {k: (views.facts(w), w.untyped_storage()) for k, w in weights.items()}

    def set_max_norm(self, limit: float | None) -> None:
        self._find_ranks(needed=limit is not None)
        super().set_max_norm(limit)

    def _find_ranks(self, needed: bool = False) -> None:
        if needed or self.sums_over_tensors:
            trained = [self.tensors[index] for index in self._trained]
            self.sum_across = sharding.sum_across(trained, self._optimizer._zero, self._ranks)

    def _local(self, params: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(views.local, params)) if self._distributed else params

    def _labelled(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((label_of(self._names, k), views.local(self.tensors[k])) for k in self._trained)

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        group = {**self._later, **group}
        return {
            name: value if type(value := group[name]) in PLAIN else plain(value, name)
            for name in self.option_names
        }

    def _group(
        self, group: dict[str, Any], arrays: Mapping[int, Any], first: int
    ) -> dict[str, Any]:
        params = [arrays.get(first + k, FROZEN) for k in range(len(group["params"]))]
        return self._options(group) | {"params": params}

    def name_of(self, index: int) -> str | None:
        return self._names[index]

    def check(self, param: Param, as_matrix: Callable[[], TensorRule]) -> None:
        if id(param.weight.array) in self._sharded:
            flattened = self._sharded[id(param.weight.array)][1]
            hidden = as_matrix() if flattened else None
            sharding.require_shardable(param, hidden, self._optimizer._kind.__name__)
