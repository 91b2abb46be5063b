"""The class that every optimizer, built in or a user's own, derives from."""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, ClassVar

from clopt import _checks
from clopt._change import Change
from clopt._checkpoint import file, load, matching, save
from clopt._devices.arrays import DeviceArray, device_for
from clopt._devices.device import Device
from clopt._devices.driver import guard
from clopt._optim import ema, template
from clopt._optim.clipping import StepResult, checked_max_norm
from clopt._optim.given import GivenGroups, as_groups, index_of, new_group
from clopt._optim.signature import Rate, keywords_of, only_shows_keywords, show_keywords
from clopt._optim.sparse import Rows, with_rows
from clopt._optim.step import Stepper
from clopt._params.backend import Backend, Owner
from clopt._params.groups import (
    COMMON,
    GLOBAL,
    checked_option,
    defaults_of,
    rate_at,
    refuse_unknown,
    warn_of_unused_bits,
)
from clopt._params.params import Params
from clopt._rules.declare import Declaration, Hyper, State
from clopt._tensors.tensor import Readable

Grads = Iterable[Readable | Rows | None] | Mapping[str, Any]

DEFAULT: Any = inspect.Parameter.empty


def require_constructed(optimizer: object, member: str, name: str) -> None:
    """For the setter of `name`, which cannot take hold before the optimizer has this member."""
    if not hasattr(optimizer, member):
        raise TypeError(
            f"{name} is the optimizer's own setting; assign it after super().__init__()"
        )


def _values_from(weight: Any, row: int) -> Any:
    return (weight.get() if isinstance(weight, DeviceArray) else weight)[row:]


class Optimizer:
    """Updates weights in place, with one fused kernel for many tensors.

    `params` is an iterable of tensors, a mapping from name to tensor, or a sequence of groups
    `{"params": ..., **overrides}`. `lr` is a number, or a function of `steps`. The keywords are
    the subclass's hyperparameters, and those that docs/reference.md lists for every optimizer.

    A subclass sets `template`, `hyperparameters` and `states`, and may define `check` and
    `constants`. See docs/writing-an-optimizer.md.
    """

    template: ClassVar[str | os.PathLike[str]]
    hyperparameters: ClassVar[Mapping[str, Hyper]]
    states: ClassVar[Mapping[str, State]] = {}

    _declaration: ClassVar[Declaration]
    _needs_small_steps: ClassVar[bool] = False
    _only_sparse: ClassVar[bool] = False

    @staticmethod
    def _rests(options: Mapping[str, Any]) -> bool:
        """Whether a gradient of 0 changes nothing, so that a sparse one gives the dense result."""
        return False

    @staticmethod
    def check(options: Mapping[str, Any]) -> None:
        """Raise ValueError if a group's options, each valid alone, do not go together."""

    @staticmethod
    def constants(options: Mapping[str, Any]) -> Mapping[str, float]:
        """More numbers for the template, derived from a group's options in double precision."""
        return {}

    def __init_subclass__(cls) -> None:
        if not (hasattr(cls, "template") and hasattr(cls, "hyperparameters")):
            return
        author = template.author_of(cls)
        if taken := cls.hyperparameters.keys() & (COMMON | GLOBAL).keys():
            raise TypeError(f"{cls.__name__}: every optimizer has {min(taken)!r} already")
        cls._declaration = Declaration(
            author.__name__,
            template.find(author),
            dict(cls.hyperparameters),
            dict(cls.states),
            cls.check,
            cls.constants,
            cls._needs_small_steps,
            author._rests if template.is_built_in(author) else Optimizer._rests,
            cls._only_sparse,
        )
        if cls.__init__ is Optimizer.__init__ or only_shows_keywords(cls.__init__):
            show_keywords(cls, keywords_of(cls._declaration))

    def __init__(self, params: Any, lr: Rate = DEFAULT, **options: Any) -> None:
        self._set_up(params, options if lr is DEFAULT else options | {"lr": lr}, Backend)

    def _set_up(
        self, params: Any, options: dict[str, Any], make_backend: Callable[[Device], Backend]
    ) -> None:
        """The constructor's work. clopt.tinygrad calls this with a back end of its own."""
        if not hasattr(self, "_declaration"):
            raise TypeError(f"{type(self).__name__} must set `template` and `hyperparameters`")
        declaration = template.fresh_declaration(type(self), self._declaration)
        defaults = defaults_of(declaration)
        refuse_unknown(type(self).__name__, options, defaults | GLOBAL)
        options = defaults | GLOBAL | options
        # A default that every group overrides is checked all the same.
        self._defaults = {
            name: value if value is DEFAULT else checked_option(declaration, name, value)
            for name, value in options.items()
            if name in defaults
        }
        groups = [new_group(declaration, given, self._defaults) for given in as_groups(params)]
        if not (arrays := [array for new in groups for array in new.arrays]):
            raise ValueError("params is empty; if it is a generator, it may have been used up")
        self._lock, self._groups = threading.RLock(), GivenGroups()
        self._groups.put(0, groups, self._groups.new_names(groups, 0))
        with guard:
            backend = make_backend(device_for(arrays, options["queue"]))
            self._stepper = Stepper(declaration, backend, Owner(), groups, options)
        self._params = self._stepper.params
        warn_of_unused_bits(self._params.groups, (array.dtype.itemsize for array in arrays))

    def _current(self) -> Params:
        """The params, once they have taken up the user's edits of the weights and the groups."""
        self._params.require_whole()
        if not self._stepper.arrays_are_fixed:
            self._groups.follow_weights(self._params)
        self._groups.follow_options(self._params)
        return self._params

    def step(
        self, grads: Grads, *, grad_scale: float = 1.0, zero_grads: bool = False
    ) -> StepResult:
        """Unscale, check and clip the gradients, and update the weights.

        `grads` is a sequence in the order of the weights, or a mapping by name. None, or an
        absent name, leaves that weight, its state and its step count alone. `Rows` is a gradient of
        some rows. `grad_scale` multiplies the gradients as they are read. `zero_grads` clears them
        afterwards.

        Returns a `StepResult`. With device arrays the call does not wait for the device, unless a
        schedule needs to know how many steps were skipped. A gradient or an option that does not
        fit raises ValueError or TypeError before anything changes.
        """
        grad_scale = _checks.number("grad_scale", grad_scale)
        with guard, self._lock:
            in_order = self._groups.in_order(grads, len(self._current().all))
            any_sparse = Rows in set(map(type, in_order))
            given = with_rows(self._params, in_order) if any_sparse else in_order
            return self._stepper.step(given, grad_scale, bool(zero_grads))

    @property
    def lr(self) -> float:
        """The first group's next rate. Setting it, to a number or a schedule, sets every group."""
        lr = self.param_groups[0]["lr"]
        return rate_at(self._declaration, lr, self.steps if callable(lr) else 0)

    @lr.setter
    def lr(self, lr: Rate) -> None:
        require_constructed(self, "_stepper", "lr")
        lr = checked_option(self._declaration, "lr", lr)
        with self._lock:
            Change(partial(group.update, lr=lr) for group in self.param_groups).make()

    @property
    def max_grad_norm(self) -> float | None:
        """The limit of the gradients' global norm, or None. A new one holds from the next step."""
        return self._stepper.clipping.max_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        require_constructed(self, "_stepper", "max_grad_norm")
        with self._lock:
            self._stepper.set_max_norm(checked_max_norm(limit))

    @property
    def steps(self) -> int:
        """How many steps were applied. Skipped ones do not count, so this may wait for a step."""
        with guard, self._lock:
            self._stepper.strays.report()
            return self._params.progress.steps

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's tensors and options. An edit to an option holds from the next step."""
        return self._groups.dicts

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add the group `{"params": ..., **overrides}`.

        In a sequence of gradients, its weights' come after those of the earlier groups. A group
        that is refused, with ValueError or TypeError, leaves the optimizer as it was.
        """
        with guard, self._lock:
            groups = [new_group(self._params.declaration, param_group, self._defaults)]
            names = self._groups.new_names(groups, len(self._params.all))
            self._params.add(
                groups, [partial(self._groups.put, len(self._params.groups), groups, names)]
            )

    def resize(self, old: Any, new: Any, keep: Any = None) -> None:
        """Step the weight `new` in the place of `old`, with the state of the rows that it keeps.

        `keep` is the indices of the old rows that `new` starts with, or a mask of them. By default
        it is all. Any further rows get fresh state. Raises ValueError, and changes nothing, if
        `old` is not a weight of this optimizer or if the shapes do not fit.
        """
        with guard, self._lock:
            self._groups.follow_options(params := self._params)  # `old` may have grown in place.
            index = index_of(old, [param.weight.array for param in params.all])
            show = partial(self._groups.put_weight, params.all[index], new)
            keep = keep.get() if isinstance(keep, DeviceArray) else keep
            params.resize(index, new, keep, partial(_values_from, new), [show])

    def ema(self) -> Any:
        """A copy of the weights' running average: a dict if they have names, else a list.

        Raises ValueError if no group has an `ema_decay`.
        """
        with guard, self._lock:
            names, copies = self._groups.indices, ema.averages(self._current())
            return dict(zip(names, copies, strict=True)) if len(names) == len(copies) else copies

    def averaged(self) -> AbstractContextManager[None]:
        """A `with` block inside which the weights hold their running average.

        On leaving it, they get every bit back. A step or a load inside it raises `clopt.Error`.
        """
        return ema.swapped(self._params, self._swap_average)

    def _swap_average(self, inward: bool) -> None:
        with guard, self._lock:
            self._groups.follow_weights(self._params)
            (ema.swap_in if inward else ema.swap_out)(self._params)

    @property
    def state_nbytes(self) -> int:
        """Bytes of state on the device, residuals and the average included."""
        with guard, self._lock:
            return sum(param.nbytes for param in self._current().all)

    def state_dict(self, portable: bool = False) -> dict[str, Any]:
        """A copy of the state in torch's layout, with NumPy values, that keeps every stored bit.

        With `portable`, narrow state is decoded and residuals are left out, as torch needs.
        Its loader also needs each array as a tensor, from `torch.from_numpy`.
        """
        with guard, self._lock:
            self._stepper.strays.report()
            with suppress(ValueError):  # A step refuses a negative rate, but it can be saved.
                self._current()
            save.require_loadable(self._params, self._groups.options(self._params))
            return save.state_dict(self._params, self.param_groups, portable)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from clopt's or torch's state dict.

        Raises CheckpointError, and changes nothing, if it is damaged or does not fit.
        """
        with guard, self._lock:
            options = self._groups.options(self._params)
            self._groups.follow_weights(self._params)
            saved = matching.match(self._params, state_dict)
            show = partial(self._groups.show_loaded, self._params, options, saved.groups)
            load.load(self._params, saved, options, [show])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state, without the weights, as one safetensors file.

        Raises CheckpointError if that fails. An earlier file at this path then stays whole.
        """
        file.save(self.state_dict(), path, self._params)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file that `save` wrote.

        Raises CheckpointError, and changes nothing, if it is missing, damaged or does not fit.
        """
        self.load_state_dict(file.load(path, self._params))

    def source(self) -> str:
        """The OpenCL C of a step, for gradients that are stored as their weights are."""
        with guard, self._lock:
            self._current()
            texts = dict.fromkeys(source.text for source, _ in self._stepper.sources())
        return f"\n// {'=' * 77}\n\n".join(texts)

    # The methods that built-in optimizers add call only these two, which the adapters have too.
    def _change_mode(self, training: bool, template: str) -> None:
        with guard, self._lock:
            self._current()
            self._stepper.change_mode(training, template)

    def _shared_state(self) -> dict[str, float]:
        with guard, self._lock:
            return self._params.progress.shared.read()

    def __repr__(self) -> str:
        params = self._params
        return f"<{type(self).__name__} of {len(params.all)} tensors on {params.device.name}>"

    def __reduce__(self) -> Any:
        raise TypeError("an optimizer cannot be pickled or copied; use state_dict() or save()")
