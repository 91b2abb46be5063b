"""OpenCL objects and memory that another library made."""

import sys
from typing import Any

import pyopencl as cl

from clopt._devices.arrays import DeviceArray
from clopt._devices.device import Buffer
from clopt._devices.opencl import Queue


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
