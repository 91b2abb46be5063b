"""CUDA memory that NVIDIA's OpenCL works on in place.

torch's own allocations cannot be exported, so blocks come from CUDA's virtual memory API, and
enter OpenCL by file descriptor.
"""

import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from clopt._devices.borrowed import ExternalMemory, UnavailableError
from clopt._devices.device import Buffer
from clopt._errors import DeviceError
from clopt._tensors.arena import pack


def _cuda() -> Any:
    try:
        from cuda.bindings import driver as bindings
    except ImportError:
        raise UnavailableError("the package cuda-bindings is not installed") from None
    return bindings


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"CUDA failed in {function.__name__}: {status.name}")
    return results[0] if results else None


@dataclass(eq=False)
class _Block:
    """Mapped memory, which is freed with this object."""

    address: int
    buffer: Buffer


@dataclass(eq=False)
class _Slice:
    """Part of a block. torch keeps it, and so the block, while a tensor views it."""

    block: _Block
    offset: int
    nbytes: int

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.block.address + self.offset, False)
        return {"data": data, "shape": (self.nbytes,), "typestr": "|u1", "version": 2}


class SharedGpu:
    """One GPU, as both APIs see it."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda" or torch.version.hip or sys.platform != "linux":
            raise UnavailableError("only CUDA on Linux can share memory with OpenCL")
        cuda = _cuda()
        torch.cuda.synchronize(device)  # This makes torch create its context.
        handle = _call(cuda.cuDeviceGet, device.index)
        # The two APIs number their devices differently.
        self.opencl = ExternalMemory(bytes(_call(cuda.cuDeviceGetUuid, handle).bytes))
        self.device = device
        self._slices: weakref.WeakValueDictionary[int, _Slice] = weakref.WeakValueDictionary()

    def allocate(self, sizes: Sequence[int]) -> list[torch.Tensor]:
        """Zeroed bytes of each size, packed, but each a storage of its own, as savers expect."""
        tensors = []
        max_buffer = self.opencl.queue.device.max_mem_alloc_size
        for view, size in zip(
            pack(sizes, self._block, max_buffer, alignment=512), sizes, strict=True
        ):
            if not size:
                tensors.append(torch.zeros(0, dtype=torch.uint8, device=self.device))
                continue
            block: Any = view.memory[0]
            part = self._slices[block.address + view.offset] = _Slice(block, view.offset, size)
            tensors.append(torch.as_tensor(part, device=self.device).zero_())
        return tensors

    def locate(self, tensor: torch.Tensor) -> tuple[Buffer, int] | None:
        """The buffer and the offset of a tensor that is in shared memory."""
        part = self._slices.get(tensor.untyped_storage().data_ptr())
        return (
            (part.block.buffer, tensor.data_ptr() - part.block.address)
            if part and tensor.numel()
            else None
        )

    def _block(self, nbytes: int) -> _Block:
        with torch.cuda.device(self.device), ExitStack() as undo:
            torch.cuda.synchronize()  # The driver's calls need torch's context to be current.
            cuda = _cuda()
            handle, size = self._create(nbytes)
            undo.callback(cuda.cuMemRelease, handle)
            address = _call(cuda.cuMemAddressReserve, size, 0, 0, 0)
            undo.callback(cuda.cuMemAddressFree, address, size)
            _call(cuda.cuMemMap, address, size, 0, handle, 0)
            undo.callback(cuda.cuMemUnmap, address, size)
            undo.callback(torch.cuda.synchronize, self.device)  # Kernels may still be using it.
            access = cuda.CUmemAccessDesc()
            access.location = self._properties().location
            access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            _call(cuda.cuMemSetAccess, address, size, [access], 1)
            block = _Block(int(address), self._import(handle, size))
            weakref.finalize(block, _free, undo.pop_all(), os.getpid()).atexit = False
        return block

    def _properties(self) -> Any:
        cuda = _cuda()
        properties = cuda.CUmemAllocationProp()
        properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.device.index
        kinds = cuda.CUmemAllocationHandleType
        properties.requestedHandleTypes = kinds.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        return properties

    def _create(self, nbytes: int) -> tuple[Any, int]:
        cuda, properties = _cuda(), self._properties()
        least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        grain = _call(cuda.cuMemGetAllocationGranularity, properties, least)
        size = max(-(-nbytes // grain), 1) * grain
        try:
            return _call(cuda.cuMemCreate, size, properties, 0), size
        except DeviceError:
            torch.cuda.empty_cache()  # torch may be holding memory that it does not use.
            return _call(cuda.cuMemCreate, size, properties, 0), size

    def _import(self, handle: Any, size: int) -> Buffer:
        kind = self._properties().requestedHandleTypes
        descriptor = _call(_cuda().cuMemExportToShareableHandle, handle, kind, 0)
        return self.opencl.buffer(int(descriptor), size)


def _free(undo: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked data loader must not touch CUDA.
        undo.close()


@cache
def shared_gpu(device: torch.device) -> SharedGpu:
    return SharedGpu(device)
