"""A clopt optimizer on a set of torch tensors, for as long as those stay where they are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from clopt._optim.groups import defaults_of
from clopt._optim.judge import StepResult
from clopt._optim.optimizer import Optimizer
from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._cuda import UnavailableError
from clopt.torch._in_place import InPlace
from clopt.torch._offload import Offload
from clopt.torch._residence import Residence

Groups = Sequence[dict[str, Any]]


def all_params(groups: Groups) -> list[torch.Tensor]:
    return [param for group in groups for param in group["params"]]


def _labels(groups: Groups) -> list[str]:
    names = [name for group in groups for name in group.get("param_names", ())]
    params = all_params(groups)
    return [
        f"params[{key!r}]" for key in (names if len(names) == len(params) else range(len(params)))
    ]


def _plain(value: Any) -> Any:
    """torch's schedulers may keep a number in a tensor, or a pair in a list, and edit it there."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return value.item() if isinstance(value, torch.Tensor) else value


def _residence(
    params: Sequence[torch.Tensor], labels: Sequence[str], offload: bool, queue: Any
) -> Residence:
    weights = [views.local(param) for param in params]
    for label, weight in zip(labels, weights, strict=True):
        views.require_plain(label, weight)
        if not views.layout(weight).dense:
            raise ValueError(f"{label} has gaps, or elements that overlap; pass a dense copy")
        if weight.device != weights[0].device:
            raise ValueError(
                f"{label} is on {weight.device} and {labels[0]} on {weights[0].device}; "
                "give each device an optimizer of its own"
            )
    views.refuse_ties(labels, weights)
    device = weights[0].device if weights else torch.device("cpu")
    if device.type == "meta":
        raise ValueError(f"{labels[0]} is on meta, which has no memory to step or to offload=True")
    if offload:
        return Offload(weights, queue)
    if device.type == "cpu":
        return Residence(weights, queue)
    try:
        if any(isinstance(param, DTensor) for param in params):
            raise UnavailableError("sharded weights cannot be moved")
        return InPlace(weights, queue)
    except UnavailableError as reason:
        raise ValueError(
            f"{labels[0]} is on {device}, where it cannot be stepped in place ({reason}); "
            "pass offload=True to step it through host memory"
        ) from None


class Binding:
    """`wanted` names, by id, the frozen tensors that need state all the same."""

    def __init__(
        self,
        kind: type[Optimizer],
        groups: Groups,
        settings: Mapping[str, Any],
        zero: Any,
        wanted: set[int],
    ) -> None:
        self._all = all_params(groups)
        self._sizes = [len(group["params"]) for group in groups]
        trained = [p.requires_grad or p.grad is not None or id(p) in wanted for p in self._all]
        chosen = [k for k in range(len(trained)) if trained[k] or not any(trained)]
        self.params = [self._all[k] for k in chosen]
        self._ids = set(map(id, self.params))
        self._frozen = [param for param in self._all if id(param) not in self._ids]
        every_label = _labels(groups)
        self._labels = [every_label[k] for k in chosen]
        self._sharded = any(isinstance(param, DTensor) for param in self.params)
        self._names = tuple(defaults_of(kind._declaration))
        options = dict(settings)
        residence = _residence(self.params, self._labels, options.pop("offload"), options["queue"])
        self.residence = residence
        arrays = iter(residence.weights)
        own_groups = [
            self._options(group)
            | {"params": [next(arrays) for p in group["params"] if id(p) in self._ids]}
            for group in groups
        ]
        self.core = kind.__new__(kind)
        self.core._allocate = residence.allocate
        self.core._whole_model = zero is None and 0 < len(chosen) == len(trained)
        options["queue"] = residence.stream.queue
        kind.__init__(self.core, own_groups, **options)
        engine = self.core._engine
        engine.roster.turn = residence.turn
        # Errors and random rounding should not depend on which tensors are frozen.
        members = zip(engine.roster.members, chosen, self._labels, strict=True)
        engine.roster.commit(
            [replace(m, stream=k, weight=m.weight._replace(label=label)) for m, k, label in members]
        )
        if engine.judge.active:
            engine.judge.sum_across = sharding.sum_across(self.params, zero)
        self._addresses = self._current_addresses()
        self._checked = -1
        self.follow(groups)

    def fits(self, groups: Groups, wanted: set[int]) -> bool:
        """Whether the tensors are still the ones, and where they were."""
        return (
            list(map(id, all_params(groups))) == list(map(id, self._all))
            and [len(group["params"]) for group in groups] == self._sizes
            and self._current_addresses() == self._addresses
            and not any(p.grad is not None or id(p) in wanted for p in self._frozen)
        )

    def follow(self, groups: Groups) -> None:
        """Take up the groups' options."""
        roster = self.core._engine.roster
        for group, own in zip(groups, roster.groups, strict=True):
            own.live.update(self._options(group))
        self.core._engine.refresh()
        if self._checked != roster.version:
            for param, member in zip(self.params, roster.members, strict=True):
                sharding.require_shardable(param, member, roster.declaration.name)
            self._checked = roster.version

    def step(self, grad_scale: float) -> tuple[StepResult, list[torch.Tensor | None]]:
        grads = [param.grad for param in self.params]
        for index, grad in enumerate(grads):
            if grad is None:
                continue
            if (
                self._sharded
                or grad.layout != torch.strided
                or grad.dtype not in views.NUMPY_DTYPES
            ):
                label = self._labels[index].replace("params", "grads", 1)
                views.require_plain(label, grad)
                sharding.require_reduced(label, self.params[index], grad)
                grads[index] = views.local(grad)
        result = self.residence.step(self.core, grads, grad_scale)
        self.changed([p for p, grad in zip(self.params, grads, strict=True) if grad is not None])
        return result, grads

    def changed(self, params: list[torch.Tensor]) -> None:
        """Let autograd notice a graph that saved these weights before they changed."""
        if self._sharded:
            params = params + [views.local(param) for param in params]
        torch.autograd.graph.increment_version(params)

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _plain(group[name]) for name in self._names}

    def _current_addresses(self) -> list[object]:
        params = list(map(views.local, self.params)) if self._sharded else self.params
        return [*map(torch.Tensor.data_ptr, params), *map(torch.Tensor.stride, params)]
