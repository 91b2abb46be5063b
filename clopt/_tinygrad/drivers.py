"""Giving tinygrad a device when it finds none.

It asks the system's loader for its first platform. That loader may be absent, knows nothing of
drivers from pip, and may list one without a device first.
"""

import ctypes
from typing import Any

from tinygrad.runtime import ops_cl
from tinygrad.runtime.autogen import opencl

from clopt._devices import driver
from clopt._devices.borrowed import loader_library
from clopt._devices.choice import default_queue
from clopt._devices.opencl import Queue
from clopt._devices.signals import handlers_kept

_api: Any = opencl
_CLDevice: Any = ops_cl.CLDevice


def offer(queue: Queue) -> None:
    """Make this queue's device tinygrad's "CL", unless it has opened one already."""
    if _CLDevice.device_ids is None:
        ctypes.CDLL.__init__(_api.dll, loader_library())
        _api.dll._loaded_.add(_api.dll.nm)
        _CLDevice.device_ids = [ctypes.cast(queue.device.int_ptr, _api.cl_device_id)]


def _finds_a_device() -> bool:
    platform, count = _api.cl_platform_id(), ctypes.c_uint32()
    try:
        if _api.clGetPlatformIDs(1, platform, count) or not count.value:
            return False
    except AttributeError:  # It has no loader.
        return False
    return not _api.clGetDeviceIDs(platform, _api.CL_DEVICE_TYPE_ALL, 0, None, count)


def stand_by() -> None:
    """Offer the default device when tinygrad first needs one. Until then no driver is touched."""
    open_device = _CLDevice.__init__

    def open_any_device(self: Any, *arguments: Any) -> None:
        with handlers_kept():
            if _CLDevice.device_ids is None:
                driver.platforms()  # If the two share a loader, its first call settles its list.
                if not _finds_a_device():
                    offer(default_queue())
            open_device(self, *arguments)

    _CLDevice.__init__ = open_any_device
