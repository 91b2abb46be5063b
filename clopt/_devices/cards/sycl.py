"""Intel's cards, through the C interface to SYCL that comes with dpctl. A stream is a queue."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np

from clopt._devices.cards.card import Block, Card
from clopt._devices.cards.ocloc import Ocloc
from clopt._devices.cards.unavailable import UnavailableError, first_library
from clopt._devices.device import Event, Launch, Program
from clopt._devices.profile import VENDORS, Profile
from clopt._devices.signals import handlers_kept
from clopt._errors import DeviceError

_P = c_void_p

# Each function's result and arguments. On a failure it returns a null pointer.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "Device_GetName": (c_char_p, _P),
    "Device_GetDriverVersion": (c_char_p, _P),
    "Device_HasAspect": (c_bool, _P, c_int),
    "Device_GetLocalMemSize": (c_uint64, _P),
    "Device_GetMaxMemAllocSize": (c_uint64, _P),
    "Queue_GetContext": (_P, _P),
    "Queue_GetDevice": (_P, _P),
    "Queue_Create": (_P, _P, _P, _P, c_int),
    "Queue_Wait": (None, _P),
    "Queue_Memset": (_P, _P, _P, c_uint8, c_size_t),
    "Queue_Memcpy": (_P, _P, _P, _P, c_size_t),
    "Queue_SubmitBarrier": (_P, _P),
    "Queue_SubmitBarrierForEvents": (_P, _P, _P, c_size_t),
    "Queue_SubmitNDRange": (_P, _P, _P, _P, _P, c_size_t, _P, _P, c_size_t, _P, c_size_t),
    "Event_GetCommandExecutionStatus": (c_int, _P),
    "Event_Wait": (None, _P),
    "Event_Delete": (None, _P),
    "KernelBundle_CreateFromSpirv": (_P, _P, _P, _P, c_size_t, _P),
    "KernelBundle_GetKernel": (_P, _P, _P),
    "Kernel_GetWorkGroupSize": (c_size_t, _P),
    "malloc_host": (_P, c_size_t, _P),
    "free_with_queue": (None, _P, _P),
}
IN_ORDER, FP64_ASPECT, COMPLETE, POINTER = 2, 6, 3, 10
NUMBERS: dict[type, int] = {
    np.int64: 6,
    np.float32: 8,
    np.float64: 9,
}  # the types of a kernel's other arguments


def interface() -> dict[str, Any]:
    try:
        with handlers_kept():
            folder = Path(str(import_module("dpctl").__file__)).parent
    except ImportError as error:
        raise UnavailableError(
            f"dpctl could not be imported ({error}); install clopt with its extra xpu, and "
            "name your torch's exact version in that command, so that pip keeps it"
        ) from None
    name = "DPCTLSyclInterface.dll" if os.name == "nt" else "libDPCTLSyclInterface.so"
    library = first_library([folder / name], "dpctl is incomplete; install it again")
    functions = {name: library[f"DPCTL{name}"] for name in FUNCTIONS}
    for name, function in functions.items():
        function.restype, *function.argtypes = FUNCTIONS[name]
    return functions


class _Event:
    def __init__(self, handle: int, delete: Callable[[int], None]) -> None:
        self.handle, self._delete = handle, delete

    def __del__(self) -> None:
        self._delete(self.handle)


class SyclCard(Card):
    def __init__(self, queue: int, is_capturing: Callable[[], bool]) -> None:
        """`queue` is any of the framework's on this card. Only the framework knows of graphs."""
        self._sycl, self._is_capturing, self.name = interface(), is_capturing, "a SYCL device"
        self._context = self._call("Queue_GetContext", queue)
        self._device = device = self._call("Queue_GetDevice", queue)
        self._side = self._call("Queue_Create", self._context, device, None, IN_ORDER)
        self._kernels: dict[tuple[Program, str], int] = {}
        name, version = (self._ask(what).decode() for what in ("GetName", "GetDriverVersion"))
        super().__init__(name.strip(), version, Ocloc(), self._profile())

    def _ask(self, what: str, *arguments: int) -> Any:
        return self._sycl[f"Device_{what}"](self._device, *arguments)

    def _profile(self) -> Profile:
        usual = VENDORS["intel"]
        return replace(
            usual,
            fp64=self._ask("HasAspect", FP64_ASPECT),
            local_memory=self._ask("GetLocalMemSize"),
            # Intel's compiler may keep an offset into a buffer in 32 bits.
            max_buffer=min(usual.max_buffer, self._ask("GetMaxMemAllocSize")),
        )

    def load(self, binary: bytes, flags: Sequence[str]) -> Program:
        code = binary, len(binary), " ".join(flags).encode()
        with handlers_kept():  # The driver compiles SPIR-V further.
            return self._call("KernelBundle_CreateFromSpirv", self._context, self._device, *code)

    def launch(
        self, program: Program, name: str, groups: int, group: int, stream: c_void_p
    ) -> Launch | None:
        if (key := (program, name)) not in self._kernels:
            self._kernels[key] = self._call("KernelBundle_GetKernel", program, name.encode())
        if group > self._sycl["Kernel_GetWorkGroupSize"](kernel := self._kernels[key]):
            return None
        arguments = _Arguments(self.profile.max_arguments)
        given = arguments.values, arguments.types, arguments.count
        sizes = (c_size_t * 3)(groups * group), (c_size_t * 3)(group), 1
        submit = partial(self._sycl["Queue_SubmitNDRange"], kernel, stream, *given, *sizes, None, 0)
        # A launch returns an event, which is not needed, or else null.
        events, the_same = tee(iter(submit, -1))
        results = zip(map(bool, events), map(self._sycl["Event_Delete"], the_same), strict=False)
        command = self._launcher(results, (True, None), lambda _: "SYCL refused it")
        return Launch(arguments.set, [command])

    @contextmanager
    def side_stream(self) -> Iterator[int]:
        yield self._side
        self.wait_for_stream(self._side)

    def allocate_pinned(self, nbytes: int) -> int:
        return self._call("malloc_host", nbytes, self._side)

    def free_pinned(self, address: int) -> None:
        self._sycl["free_with_queue"](address, self._side)

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        self._enqueue("Queue_Memset", stream, address, 0, nbytes)

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        if nbytes:  # An empty array's address may be null, which SYCL refuses.
            self._enqueue("Queue_Memcpy", stream, target, source, nbytes)

    download = upload

    def wait_for_stream(self, stream: int) -> None:
        self._sycl["Queue_Wait"](stream)

    def is_capturing(self, stream: int) -> bool:
        return self._is_capturing()

    def record(self, stream: int) -> Event:
        return self._enqueue("Queue_SubmitBarrier", stream)

    def follow(self, event: Event, stream: int) -> None:
        self._enqueue("Queue_SubmitBarrierForEvents", stream, byref(_P(event.handle)), 1)

    def has_ended(self, event: Event) -> bool:
        return bool(self._sycl["Event_GetCommandExecutionStatus"](event.handle) == COMPLETE)

    def wait_for_event(self, event: Event) -> None:
        self._sycl["Event_Wait"](event.handle)

    def _enqueue(self, name: str, *arguments: Any) -> _Event:
        return _Event(self._call(name, *arguments), self._sycl["Event_Delete"])

    def _call(self, name: str, *arguments: Any) -> int:
        if not (result := self._sycl[name](*arguments)):
            raise DeviceError(f"{name} failed on {self.name}; DPCTL_VERBOSITY=error shows why")
        return int(result)


class _Arguments:
    """A buffer is given as its address, and a number as a pointer to it."""

    def __init__(self, most: int) -> None:
        self.values, self.types, self.count = (_P * most)(), (c_int * most)(), c_size_t()
        self._numbers = (c_uint64 * most)()
        vars(self.values)["numbers"] = self._numbers  # They must last as long as the pointers.

    def set(self, index: int, value: Block | np.generic | None) -> None:
        if isinstance(value, np.generic):
            self._numbers[index] = int.from_bytes(value.tobytes(), "little")
            self.values[index] = ctypes.addressof(self._numbers) + 8 * index
            self.types[index] = NUMBERS[type(value)]
        else:
            self.values[index], self.types[index] = value.address if value else None, POINTER
        self.count.value = max(self.count.value, index + 1)
