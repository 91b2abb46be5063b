"""Groups' numbers on the device. They are data, so changing one compiles nothing."""

import array
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from clopt._devices.arrays import FrameworkArray
from clopt._devices.device import Device
from clopt._params.groups import checked_option, rate_at
from clopt._params.params import Params
from clopt._rules.declare import Declaration
from clopt._rules.tensor_rule import TensorRule
from clopt._tensors.view import View

_ALIGNMENT = 8


class Numbers:
    """A `Numbers` of kernels/step/uniforms.cl.j2 for each rule in each group."""

    def __init__(self, device: Device, rules: Iterable[tuple[int, TensorRule]]) -> None:
        """Each rule comes with its group."""
        self._device = device
        self._offsets: dict[tuple[int, int], tuple[TensorRule, int]] = {}  # by group and rule's id
        size = 0
        for group, rule in rules:
            if (key := (group, id(rule))) not in self._offsets:
                self._offsets[key] = rule, size
                size += len(rule.numbers) * rule.arithmetic.itemsize
                size += -size % _ALIGNMENT
        self._buffer = device.zeros(size)
        self._written: tuple[object, bytes] = (None, b"")  # for what, and the bytes
        self._used = False

    def view(self, group: int, rule: TensorRule) -> View:
        return View((self._buffer,), self._offsets[group, id(rule)][1])

    def update(
        self, params: Params, rates: Mapping[int, FrameworkArray], grad_scale: float
    ) -> None:
        """Upload the numbers if one is new. `rates` are those on the device, by group."""
        options = [group.options for group in params.groups]
        copied = [k for k in rates if not self._derives_from_rate(params, k)]
        for k in rates.keys() - copied:
            if self._device.capturing():
                raise ValueError(
                    f"{params.declaration.name} derives numbers from lr on the host, so a graph "
                    "cannot read its rate from a tensor; derive them in its template"
                )
            options[k] = options[k] | {
                "lr": checked_option(params.declaration, "lr", rates[k].get())
            }
        steps = params.progress.steps if any(callable(each["lr"]) for each in options) else 0
        if (wanted := (options, steps, grad_scale, copied)) != self._written[0]:
            self._write(params.declaration, *wanted)
        if copied:
            self._copy_rates({k: rates[k] for k in copied})

    def _copy_rates(self, rates: Mapping[int, FrameworkArray]) -> None:
        self._device.follow(())  # The last step may be reading the old ones, on another stream.
        for (group, _), (rule, offset) in self._offsets.items():
            if group in rates and "lr" in rule.numbers:
                offset += rule.numbers.index("lr") * rule.arithmetic.itemsize
                self._device.array(self._buffer, (), rule.arithmetic, offset).set(rates[group])

    def _derives_from_rate(self, params: Params, group: int) -> bool:
        rules = [rule for (k, _), (rule, _) in self._offsets.items() if k == group]
        derived = params.declaration.derived_from_rate(params.groups[group].options)
        return any(not derived.isdisjoint(rule.numbers) for rule in rules)

    def _write(
        self,
        declaration: Declaration,
        options: list[dict[str, Any]],
        steps: int,
        grad_scale: float,
        copied: list[int],
    ) -> None:
        numbers = [
            declaration.numbers(each | {"lr": rate_at(declaration, each["lr"], steps)})
            | {"grad_factor": -grad_scale if each["maximize"] else grad_scale}
            for each in options
        ]
        content = bytearray()
        for (group, _), (rule, _) in self._offsets.items():
            content += array.array(
                rule.arithmetic.char, map(numbers[group].__getitem__, rule.numbers)
            )
            content += bytes(-len(content) % _ALIGNMENT)
        if content != self._written[1]:
            # Nothing can be reading new memory, and this way a graph does not record the copy.
            send = self._device.upload if self._used else self._device.write
            self._written, self._used = (None, b""), True
            send(self._buffer, 0, np.frombuffer(content, np.uint8))
        # A rate that is copied in will change the bytes.
        self._written = (options, steps, grad_scale, copied), b"" if copied else bytes(content)
