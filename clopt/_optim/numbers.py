"""Groups' numbers on the device. They are data, so changing one compiles nothing."""

import array
from collections.abc import Sequence

import numpy as np

from clopt._devices.device import Device
from clopt._params.groups import Group
from clopt._params.param import Param
from clopt._params.progress import Progress
from clopt._rules.tensor_rule import TensorRule
from clopt._tensors.view import View

_ALIGNMENT = 8


class Numbers:
    """A `Numbers` of kernels/step/uniforms.cl.j2 for each rule in each group."""

    def __init__(self, device: Device, params: Sequence[Param]) -> None:
        self._device = device
        self._offsets: dict[tuple[int, int], tuple[TensorRule, int]] = {}  # by group and rule's id
        size = 0
        for param in params:
            if (key := (param.group, id(param.rule))) not in self._offsets:
                self._offsets[key] = param.rule, size
                size += len(param.rule.numbers) * param.rule.arithmetic.itemsize
                size += -size % _ALIGNMENT
        self._buffer = device.zeros(size)
        self._written: tuple[object, bytes] = (None, b"")  # for what, and the bytes

    def view(self, param: Param) -> View:
        return View((self._buffer,), self._offsets[param.group, id(param.rule)][1])

    def update(self, groups: Sequence[Group], progress: Progress, grad_scale: float) -> None:
        options = [group.options for group in groups]
        steps = progress.steps if any(callable(each["lr"]) for each in options) else 0
        if (wanted := (options, steps, grad_scale)) == self._written[0]:
            return
        numbers = [
            group.numbers(steps) | {"grad_factor": -grad_scale if each["maximize"] else grad_scale}
            for group, each in zip(groups, options, strict=True)
        ]
        content = bytearray()
        for (group, _), (rule, _) in self._offsets.items():
            content += array.array(
                rule.arithmetic.char, map(numbers[group].__getitem__, rule.numbers)
            )
            content += bytes(-len(content) % _ALIGNMENT)
        if content != self._written[1]:
            self._written = None, b""
            self._device.upload(self._buffer, 0, np.frombuffer(content, np.uint8))
        self._written = wanted, bytes(content)
