"""Groups' numbers on the device. They are data, so changing one compiles nothing."""

import array
from collections.abc import Sequence

import pyopencl as cl

from clopt._launch.place import Place
from clopt._launch.stream import Stream
from clopt._optim.groups import Group
from clopt._optim.members import Member
from clopt._optim.recipe import Recipe

_ALIGNMENT = 8


class Numbers:
    """One record for each recipe in each group."""

    def __init__(self, stream: Stream, members: Sequence[Member]) -> None:
        self._stream = stream
        self._offsets: dict[tuple[int, Recipe], int] = {}
        size = 0
        for member in members:
            if (member.group, member.recipe) not in self._offsets:
                self._offsets[member.group, member.recipe] = size
                size += len(member.recipe.numbers) * member.recipe.arithmetic.itemsize
                size += -size % _ALIGNMENT
        self._buffer = stream.allocate(size)
        self._content = b""

    def place(self, member: Member) -> Place:
        return Place((self._buffer,), self._offsets[member.group, member.recipe])

    def update(self, groups: Sequence[Group], steps: int, grad_scale: float) -> None:
        numbers = [group.numbers(steps) for group in groups]
        for group, its_numbers in zip(groups, numbers, strict=True):
            its_numbers["grad_factor"] = -grad_scale if group.options["maximize"] else grad_scale
        content = bytearray()
        for group_index, recipe in self._offsets:
            values = map(numbers[group_index].__getitem__, recipe.numbers)
            content += array.array(recipe.arithmetic.char, values)
            content += bytes(-len(content) % _ALIGNMENT)
        if content == self._content:
            return
        self._content, stream = b"", self._stream
        stream.watch([cl.enqueue_copy(stream.queue, self._buffer, content, is_blocking=False)])
        self._content = bytes(content)
