"""OpenCL objects and memory that another library made."""

import ctypes
import os
import sys
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import pyopencl as cl

from clopt._devices import driver
from clopt._devices.arrays import DeviceArray
from clopt._devices.choice import queue_on
from clopt._devices.device import Buffer
from clopt._devices.opencl import Queue
from clopt._errors import DeviceError

_DEVICE_UUID, _OPAQUE_FD = 0x106A, 0x2060


class UnavailableError(DeviceError):
    """This device's memory cannot be shared. The message says why."""


def queue_at(handle: int) -> Queue:
    return cl.CommandQueue.from_int_ptr(handle)


def buffer_at(handle: int) -> Buffer:
    return cl.Buffer.from_int_ptr(handle)


def copy_buffer(queue: Queue, target: DeviceArray, source: DeviceArray) -> None:
    buffers: Any = target.data, source.data
    cl.enqueue_copy(queue, *buffers).wait()


def loader_library() -> str | None:
    """pyopencl's extension. Symbols looked up through it are those of the loader that it uses."""
    return sys.modules[cl.Buffer.__module__].__file__


@cache
def _opencl() -> ctypes.CDLL:
    library = ctypes.CDLL(loader_library())
    library.clGetExtensionFunctionAddressForPlatform.restype = c_void_p
    library.clCreateBufferWithProperties.restype = c_void_p
    return library


def _uuid(device: cl.Device) -> bytes | None:
    uuid, handle = ctypes.create_string_buffer(16), c_void_p(device.int_ptr)
    failed = _opencl().clGetDeviceInfo(handle, _DEVICE_UUID, c_size_t(16), uuid, None)
    return None if failed else uuid.raw


class ExternalMemory:
    """cl_khr_external_memory, which pyopencl does not wrap, on the GPU with this UUID."""

    def __init__(self, uuid: bytes) -> None:
        gpu = next((d for d in driver.devices().values() if _uuid(d) == uuid), None)
        if gpu is None or "cl_khr_external_memory_opaque_fd" not in gpu.extensions:
            raise UnavailableError("NVIDIA's OpenCL driver is absent, or cannot import memory")
        self.queue = queue_on(gpu)
        self._functions = {verb: self._function(verb) for verb in ("Acquire", "Release")}

    def buffer(self, descriptor: int, size: int) -> Buffer:
        """It takes the file descriptor over."""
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
            os.close(descriptor)
            raise UnavailableError(f"OpenCL could not import CUDA's memory: error {status.value}")
        return cl.Buffer.from_int_ptr(memory, retain=False)

    def enqueue(self, verb: str, buffers: Sequence[Buffer]) -> None:
        """Acquire or Release these buffers."""
        handles = (c_void_p * len(buffers))(*(buffer.int_ptr for buffer in buffers))
        call = self._functions[verb]
        if buffers and (status := call(self.queue.int_ptr, len(buffers), handles, 0, None, None)):
            raise DeviceError(f"OpenCL could not take or return CUDA's memory: error {status}")

    def _function(self, verb: str) -> Any:
        name = f"clEnqueue{verb}ExternalMemObjectsKHR"
        platform = c_void_p(self.queue.device.platform.int_ptr)
        address = _opencl().clGetExtensionFunctionAddressForPlatform(platform, name.encode())
        if not address:
            raise UnavailableError(f"the OpenCL driver lacks {name}")
        kind = ctypes.CFUNCTYPE(c_int, c_void_p, c_uint, c_void_p, c_uint, c_void_p, c_void_p)
        return kind(address)
