"""torch's process groups, as the core uses them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import distributed as dist

from clopt._devices.cards.stream import Stream
from clopt._devices.device import Buffer, Device
from clopt._dtypes import DType
from clopt._tensors.shards import Ranks
from clopt.torch import _views as views

_own_gloo: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by process group


@dataclass(frozen=True)
class Group(Ranks):
    """A copy of an optimizer shares its process groups."""

    group: Any

    def __deepcopy__(self, _: object) -> "Group":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("an optimizer with a process_group cannot be pickled; use state_dict()")

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    @property
    def members(self) -> list[int]:
        """Their ranks among all processes."""
        return dist.get_process_group_ranks(self.group)

    @property
    def nearest_device(self) -> torch.device | None:
        """The CPU if the group can exchange its tensors, and otherwise this rank's card."""
        on_host = "cpu" in dist.get_backend_config(self.group)
        return torch.device("cpu") if on_host else torch.accelerator.current_accelerator()

    def greatest(self, numbers: Sequence[int]) -> list[int]:
        """The greatest of each number among the ranks. Without gloo, this waits for the card."""
        if "cpu:gloo" not in dist.get_backend_config(self.group):
            told = torch.tensor(numbers, device=self.nearest_device)
            dist.all_reduce(told, dist.ReduceOp.MAX, self.group)
            return told.tolist()
        # The group's own gloo may be busy in another thread, as for torch's `async_save`.
        if self.group not in _own_gloo:
            c10d: Any = dist  # Its stubs lack what follows.
            store = c10d.PrefixStore("clopt", self.group.get_group_store())
            _own_gloo[self.group] = c10d.ProcessGroupGloo(store, self.rank, len(self.members))
        told = torch.tensor(numbers, device="cpu")
        _own_gloo[self.group].allreduce(told, dist.ReduceOp.MAX).wait()
        return told.tolist()

    def add_up(
        self, device: Device, buffer: Buffer, count: int, dtype: DType, mean: bool = False
    ) -> None:
        data = self._fetch(device, buffer, count * dtype.itemsize)
        dist.all_reduce(numbers := data.view(views.TORCH_DTYPES[dtype]), group=self.group)
        if mean:
            numbers /= len(self.members)
        _put_back(device, buffer, data)

    def exchange(
        self,
        device: Device,
        source: Buffer,
        sent: Sequence[int],
        target: Buffer,
        received: Sequence[int],
    ) -> Callable[[], None]:
        going = self._fetch(device, source, sum(sent))
        size = sum(received)
        coming = target.owner[:size] if isinstance(device, Stream) else going.new_empty(size)
        transfer = dist.all_to_all_single(
            coming, going, list(received), list(sent), self.group, async_op=True
        )

        def finish() -> None:
            assert transfer
            transfer.wait()  # With NCCL, it is the stream that waits, and not the host.
            _put_back(device, target, coming)

        return finish

    def _fetch(self, device: Device, buffer: Buffer, nbytes: int) -> torch.Tensor:
        """A stream's memory is torch's own. An OpenCL device's has to be copied."""
        if isinstance(device, Stream):
            own: torch.Tensor = buffer.owner[:nbytes]
            return own
        data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        if nbytes:
            device.download(buffer, 0, data.numpy())
        device.wait()
        return data.to(self.nearest_device)


def _put_back(device: Device, buffer: Buffer, data: torch.Tensor) -> None:
    if data.numel() and not isinstance(device, Stream):
        device.upload(buffer, 0, data.cpu().numpy())


def checked_group(group: object) -> Group | None:
    if group is None:
        return None
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"process_group must be a ProcessGroup that this rank is in, or None, not {group!r}"
        )
    return Group(group)
