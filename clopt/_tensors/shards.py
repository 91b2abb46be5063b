"""Weights of which each rank holds a part, and what the core needs of those ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from clopt._devices.device import Buffer, Device
from clopt._dtypes import DType


class Ranks(ABC):
    """A group of processes. All of them must make the same calls, in the same order."""

    @property
    @abstractmethod
    def rank(self) -> int:
        """This process's number in the group."""

    @abstractmethod
    def add_up(self, device: Device, buffer: Buffer, count: int, dtype: DType) -> None:
        """Replace the buffer's first `count` numbers by their sums over the ranks."""

    @abstractmethod
    def exchange(
        self,
        device: Device,
        source: Buffer,
        sent: Sequence[int],
        target: Buffer,
        received: Sequence[int],
    ) -> Callable[[], None]:
        """Start to send so many bytes to each rank in turn, and to receive so many from each.

        Returns the function to call before the device next uses either buffer.
        """


class Cut(NamedTuple):
    axis: int  # of the weight, counted from the end
    ranks: Ranks  # Together they hold all of that axis.


Cuts: TypeAlias = tuple[Cut, ...]


class Part(NamedTuple):
    """What one rank holds of a weight."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]
    replica: tuple[int, ...]  # The ranks that have the same one hold the whole weight once.


class Shard(NamedTuple):
    """How a weight is divided over a mesh of ranks. Each rank's part is in C order."""

    shape: tuple[int, ...]  # of the whole weight
    cuts: Cuts
    mesh: tuple[tuple[int | None, int], ...]  # for each axis: the weight's that it cuts, and length
    team: Ranks | None  # a group that has every part, and can share out work on whole matrices
    places: tuple[tuple[int, ...], ...]  # the coordinates in the mesh of each rank of the team

    def parts(self) -> list[Part]:
        """The part of each rank of the team. An axis is divided as by `torch.chunk`."""
        found = []
        for place in self.places:
            starts, shape, replica = [0] * len(self.shape), list(self.shape), []
            for (axis, count), index in zip(self.mesh, place, strict=True):
                if axis is None:
                    replica.append(index)
                else:
                    each = -(-shape[axis] // count)
                    before = min(index * each, shape[axis])
                    starts[axis] += before
                    shape[axis] = min(each, shape[axis] - before)
            found.append(Part(tuple(starts), tuple(shape), tuple(replica)))
        return found
