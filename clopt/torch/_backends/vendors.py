"""What differs between torch's builds for NVIDIA's, AMD's and Intel's cards."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch

from clopt._devices.cards.card import Card
from clopt._devices.cards.cuda import cuda_card
from clopt._devices.cards.hip import hip_card
from clopt._devices.cards.sycl import SyclCard


class Vendor(ABC):
    module: Any = torch.cuda  # with the streams, events and properties
    # Muon's matrices are full of such numbers. AMD's MI200 takes them for 0. Others are untried.
    multiplies_subnormal_float16 = False

    @abstractmethod
    def open(self, where: torch.device) -> Card:
        """Raises UnavailableError if a library is missing, or does not know the card."""

    def current_stream(self, where: torch.device) -> int:
        return torch._C._cuda_getCurrentRawStream(where.index)  # The public way makes an object.

    def record_event(self, where: torch.device) -> Any:
        """torch's event for the end of all that is now on the current stream."""
        return self.module.current_stream(where).record_event()

    def urgent_stream(self, where: torch.device) -> int:
        """The handle of a side stream whose kernels go ahead of the usual ones."""
        with self.module.stream(self.module.Stream(where, priority=-1)):
            return self.current_stream(where)

    def keep_for_current_stream(self, tensor: torch.Tensor) -> None:
        """Keep torch from reusing this memory, once freed, until the current stream is done."""
        tensor.record_stream(self.module.current_stream(tensor.device))

    def synchronize(self, where: torch.device) -> None:
        self.module.synchronize(where)

    def is_capturing(self) -> bool:
        # `bool()` is False, for a torch that has no graphs on these cards.
        return bool(getattr(self.module, "is_current_stream_capturing", bool)())

    @abstractmethod
    def has_bfloat16(self, where: torch.device) -> bool:
        """Whether it has instructions for such products. Without them, float32 is far faster."""

    def adds_to_float32(self, where: torch.device, dtype: torch.dtype) -> bool:
        """Whether torch is known to add a product of such factors to a float32 total."""
        return False


class Nvidia(Vendor):
    multiplies_subnormal_float16 = True

    def open(self, where: torch.device) -> Card:
        return cuda_card(where.index, torch.cuda.empty_cache)

    def has_bfloat16(self, where: torch.device) -> bool:
        return torch.cuda.get_device_capability(where) >= (8, 0)

    def adds_to_float32(self, where: torch.device, dtype: torch.dtype) -> bool:
        return dtype == torch.float16 or self.has_bfloat16(where)


class Amd(Vendor):
    def open(self, where: torch.device) -> Card:
        card, folder = self.module.get_device_properties(where), Path(torch.__file__).parent / "lib"
        return hip_card(where.index, card.name, card.gcnArchName, str(torch.version.hip), folder)

    def has_bfloat16(self, where: torch.device) -> bool:
        architecture: str = self.module.get_device_properties(where).gcnArchName
        return not architecture.startswith(("gfx8", "gfx900", "gfx906", "gfx90c", "gfx10"))


class Intel(Vendor):
    module = torch.xpu

    def open(self, where: torch.device) -> Card:
        return SyclCard(self.module.current_stream(where).sycl_queue, self.is_capturing)

    def current_stream(self, where: torch.device) -> int:
        return torch._C._xpu_getCurrentRawStream(where.index)

    def has_bfloat16(self, where: torch.device) -> bool:
        return bool(self.module.get_device_properties(where).has_bfloat16_conversions)


# By the type of the device. ROCm's is called "cuda" too.
VENDORS: dict[str, Vendor] = {"cuda": Amd() if torch.version.hip else Nvidia(), "xpu": Intel()}


def cards() -> list[torch.device]:
    """Every card that this build of torch sees."""
    counts = {kind: vendor.module.device_count() for kind, vendor in VENDORS.items()}
    return [torch.device(kind, index) for kind, count in counts.items() for index in range(count)]
