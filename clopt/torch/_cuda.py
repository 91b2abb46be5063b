"""CUDA memory that NVIDIA's OpenCL works on in place. All that knows of both APIs is here.

torch's own allocations cannot be exported, so blocks come from CUDA's virtual memory API, and
enter OpenCL by file descriptor through cl_khr_external_memory, which pyopencl does not wrap.
"""

import ctypes
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

import pyopencl as cl
import torch

from clopt._errors import DeviceError
from clopt._launch.arena import pack
from clopt._launch.stream import stream_of
from clopt._runtime import driver
from clopt._runtime.choice import queue_on

_DEVICE_UUID = 0x106A
_OPAQUE_FD = 0x2060


class UnavailableError(DeviceError):
    """This device's memory cannot be shared. The message says why."""


@cache
def _opencl() -> ctypes.CDLL:
    # Symbols are looked up through pyopencl's extension, so this is the loader that it uses.
    library = ctypes.CDLL(sys.modules[cl.Buffer.__module__].__file__)
    library.clGetExtensionFunctionAddressForPlatform.restype = c_void_p
    library.clCreateBufferWithProperties.restype = c_void_p
    return library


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


def _uuid(device: cl.Device) -> bytes | None:
    uuid = ctypes.create_string_buffer(16)
    failed = _opencl().clGetDeviceInfo(
        c_void_p(device.int_ptr), _DEVICE_UUID, c_size_t(16), uuid, None
    )
    return None if failed else uuid.raw


@dataclass(eq=False)
class _Block:
    """Mapped memory, which is freed with this object."""

    address: int
    buffer: cl.Buffer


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
        uuid = bytes(_call(cuda.cuDeviceGetUuid, handle).bytes)
        # The two APIs number their devices differently.
        twin = next((d for d in driver.devices().values() if _uuid(d) == uuid), None)
        if twin is None or "cl_khr_external_memory_opaque_fd" not in twin.extensions:
            raise UnavailableError("NVIDIA's OpenCL driver is absent, or cannot import memory")
        self.device, self.queue = device, queue_on(twin)
        self._slices: weakref.WeakValueDictionary[int, _Slice] = weakref.WeakValueDictionary()
        self._acquire = self._extension(twin, "clEnqueueAcquireExternalMemObjectsKHR")
        self._release = self._extension(twin, "clEnqueueReleaseExternalMemObjectsKHR")

    def allocate(self, sizes: Sequence[int]) -> list[torch.Tensor]:
        """Zeroed bytes of each size, packed, but each a storage of its own, as savers expect."""
        tensors = []
        max_buffer = self.queue.device.max_mem_alloc_size
        new_block: Any = self._block
        for place, size in zip(
            pack(sizes, new_block, max_buffer, alignment=512), sizes, strict=True
        ):
            if not size:
                tensors.append(torch.zeros(0, dtype=torch.uint8, device=self.device))
                continue
            block: Any = place.buffers[0]
            part = self._slices[block.address + place.offset] = _Slice(block, place.offset, size)
            tensors.append(torch.as_tensor(part, device=self.device).zero_())
        return tensors

    def locate(self, tensor: torch.Tensor) -> tuple[cl.Buffer, int] | None:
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

    @contextmanager
    def lent(self, buffers: Sequence[cl.Buffer]) -> Iterator[None]:
        """OpenCL's turn: after the work on torch's current stream, and before any that follows.

        The host does the waiting. CUDA can only import a semaphore, and NVIDIA's OpenCL, though
        it lists the extension, refuses to create one that can be exported.
        """
        handles = (c_void_p * len(buffers))(*(buffer.int_ptr for buffer in buffers))
        torch.cuda.current_stream(self.device).synchronize()
        self._hand_over(self._acquire, handles)
        try:
            yield
        finally:
            self._hand_over(self._release, handles)
            stream_of(self.queue).wait()

    def _hand_over(self, function: Any, handles: Any) -> None:
        if len(handles) and (
            status := function(self.queue.int_ptr, len(handles), handles, 0, None, None)
        ):
            raise DeviceError(f"OpenCL could not take or return CUDA's memory: error {status}")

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

    def _import(self, handle: Any, size: int) -> cl.Buffer:
        kind = self._properties().requestedHandleTypes
        descriptor = int(_call(_cuda().cuMemExportToShareableHandle, handle, kind, 0))
        status = c_int()
        memory = _opencl().clCreateBufferWithProperties(
            c_void_p(self.queue.context.int_ptr),
            (c_uint64 * 3)(_OPAQUE_FD, descriptor, 0),
            c_uint64(cl.mem_flags.READ_WRITE),
            c_size_t(size),
            None,
            ctypes.byref(status),
        )
        if status.value:
            os.close(descriptor)  # After a success it is OpenCL's.
            raise UnavailableError(f"OpenCL could not import CUDA's memory: error {status.value}")
        buffer: Any = cl.Buffer.from_int_ptr(memory, retain=False)
        return buffer  # type: ignore[no-any-return]

    @staticmethod
    def _extension(device: cl.Device, name: str) -> Any:
        platform = c_void_p(device.platform.int_ptr)
        address = _opencl().clGetExtensionFunctionAddressForPlatform(platform, name.encode())
        if not address:
            raise UnavailableError(f"the OpenCL driver lacks {name}")
        return ctypes.CFUNCTYPE(c_int, c_void_p, c_uint, c_void_p, c_uint, c_void_p, c_void_p)(
            address
        )


def _free(undo: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked data loader must not touch CUDA.
        undo.close()


@cache
def shared_gpu(device: torch.device) -> SharedGpu:
    return SharedGpu(device)
