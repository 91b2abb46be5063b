"""A stand-in for libamdhip64, whose C functions run real code objects on the interpreter.

Work is put off until something waits for it, so a missing wait gives a wrong answer. Every access
of a kernel or a copy must lie in one allocation.
"""

import bisect
import ctypes
import inspect
import itertools
from collections import defaultdict, deque
from ctypes import c_char_p, c_int, c_size_t, c_ubyte, c_uint
from ctypes import c_void_p as P
from functools import cache, partial

import numpy as np
from rdna3.code_object import CodeObject, elf_at
from rdna3.machine import Kernel

CARD = 1  # The card under test. Each thread starts on card 0, and must be left there.
NOT_READY, LAUNCH_FAILURE = 600, 719
_ERROR_NAME = ctypes.create_string_buffer(b"hipErrorLaunchFailure")
_FOR_ANY_CARD = ("Device", "Error", "ErrorName", "Version", "Capturing", "Query", "Destroy")


class Memory:
    """Allocations, which are kept alive, so that no address is used twice."""

    def __init__(self):
        self._starts, self._allocations = [], {}

    def add(self, address, size, owner):
        if size and not self.has(address, size):
            bisect.insort(self._starts, address)
            self._allocations[address] = size, owner

    def allocate(self, size):
        self.add((data := np.full(size, 255, np.uint8)).ctypes.data, size, data)
        return data.ctypes.data

    def has(self, address, size):
        below = bisect.bisect(self._starts, address)
        start = self._starts[below - 1] if below else None
        return start is not None and address + size <= start + self._allocations[start][0]

    def view(self, address, size):
        assert self.has(address, size), f"{size} bytes at {address:#x} are in no allocation"
        return np.frombuffer((c_ubyte * size).from_address(address), np.uint8)


class Stream:
    def __init__(self):
        self._work, self.enqueued = deque(), 0
        self.graph = None  # the work that is being captured
        self.is_eager = False  # It runs its work as early as it may, and not as late.

    def enqueue(self, work):
        if self.graph is None:
            self._work.append(work)
            self.enqueued += 1
            if self.is_eager:
                self.run()
        else:
            self.graph.append(work)

    def has_run(self, count):
        return self.enqueued - len(self._work) >= count

    def run(self, count=None):
        """Do the first so many pieces of work, or else all."""
        while not self.has_run(self.enqueued if count is None else count):
            self._work.popleft()()


@cache
def _kernel_of(elf, comgr):
    return Kernel(CodeObject(elf), comgr)


def _put(kind, place, value):
    kind.from_address(place).value = value


class HipLibrary:
    """The annotations are those of the C functions."""

    def __init__(self, comgr):
        self.memory, self.pinned = Memory(), Memory()
        self.streams, self.events, self.kernels = defaultdict(Stream), {}, {}
        self.current_card, self.last_error, self.waited_for = 0, 0, []
        self.failing, self.faults = set(), []  # symbols; what went wrong inside a call
        self._comgr, self.handles, self._capture_mode = comgr, itertools.count(100), 0

    def __getitem__(self, symbol):
        method = getattr(self, symbol)
        types = [each.annotation for each in inspect.signature(method).parameters.values()]
        return ctypes.CFUNCTYPE(c_int, *types)(partial(self._call, symbol))

    def _call(self, symbol, *arguments):
        try:
            assert self.current_card == CARD or symbol.endswith(_FOR_ANY_CARD), symbol
            if symbol not in self.failing:
                return getattr(self, symbol)(*(each or 0 for each in arguments)) or 0
        except Exception as fault:  # It cannot pass through C.
            self.faults.append(fault)
        self.last_error = LAUNCH_FAILURE
        return LAUNCH_FAILURE

    def hipGetDevice(self, result: P):
        _put(c_int, result, self.current_card)

    def hipSetDevice(self, index: c_int):
        self.current_card = index

    def hipRuntimeGetVersion(self, result: P):
        _put(c_int, result, 60342134)

    def hipGetLastError(self):
        error, self.last_error = self.last_error, 0
        return error

    def hipDrvGetErrorName(self, status: c_int, result: P):
        _put(P, result, ctypes.addressof(_ERROR_NAME))

    def hipThreadExchangeStreamCaptureMode(self, mode: P):
        before, self._capture_mode = self._capture_mode, c_int.from_address(mode).value
        _put(c_int, mode, before)

    def _require_no_capture(self, stream=None):
        """Any capture forbids a wait. In the relaxed mode, only the stream's own does."""
        streams = [stream] if self._capture_mode == 2 else self.streams.values()
        assert all(each is None or each.graph is None for each in streams), "spoils a capture"

    def hipStreamCreateWithFlags(self, result: P, flags: c_uint):
        assert flags == 1, "such a stream would wait for the default one"
        _put(P, result, next(self.handles))

    def hipStreamSynchronize(self, stream: P):
        self._require_no_capture(self.streams[stream])
        self.waited_for.append(stream)
        self.streams[stream].run()

    def hipStreamIsCapturing(self, stream: P, result: P):
        _put(c_int, result, self.streams[stream].graph is not None)

    def hipStreamWaitEvent(self, stream: P, event: P, flags: c_uint):
        assert self.streams[stream].graph is None
        other, count = self.events[event]
        self.streams[stream].enqueue(partial(self.streams[other].run, count))

    def hipEventCreateWithFlags(self, result: P, flags: c_uint):
        _put(P, result, next(self.handles))

    def hipEventDestroy(self, event: P):
        self.events.pop(event, None)

    def hipEventRecord(self, event: P, stream: P):
        assert self.streams[stream].graph is None
        self.events[event] = stream, self.streams[stream].enqueued

    def hipEventQuery(self, event: P):
        stream, count = self.events[event]
        return 0 if self.streams[stream].has_run(count) else NOT_READY

    def hipEventSynchronize(self, event: P):
        stream, count = self.events[event]
        self.waited_for.append(stream)
        self.streams[stream].run(count)

    def hipHostMalloc(self, result: P, size: c_size_t, flags: c_uint):
        self._require_no_capture()
        _put(P, result, address := self.pinned.allocate(size))
        self.memory.add(address, size, None)  # Kernels can reach it too.

    def hipHostFree(self, address: P):
        assert self.pinned.has(address, 1)

    def hipMemsetD8Async(self, target: P, byte: c_ubyte, size: c_size_t, stream: P):
        self.streams[stream].enqueue(partial(self.memory.view(target, size).fill, byte))

    def hipMemcpyHtoDAsync(self, target: P, source: P, size: c_size_t, stream: P):
        self._copy(target, source, size, stream, on_card=target)
        if not self.pinned.has(source, size):
            self.hipStreamSynchronize(stream)

    def hipMemcpyDtoHAsync(self, target: P, source: P, size: c_size_t, stream: P):
        self._copy(target, source, size, stream, on_card=source)

    def _copy(self, target, source, size, stream, on_card):
        assert not size or self.memory.has(on_card, size), "a copy leaves its allocation"
        self.streams[stream].enqueue(partial(ctypes.memmove, target, source, size))

    def hipModuleLoadData(self, result: P, image: P):
        self._require_no_capture()
        self.kernels[handle := next(self.handles)] = _kernel_of(elf_at(image), self._comgr)
        _put(P, result, handle)

    def hipModuleGetFunction(self, result: P, module: P, name: c_char_p):
        assert name.decode() == self.kernels[module].code.kernel[".name"]
        _put(P, result, module)

    def hipFuncGetAttribute(self, result: P, attribute: c_int, function: P):
        key = {0: ".max_flat_workgroup_size"}[attribute]
        _put(c_int, result, self.kernels[function].code.kernel[key])

    def hipModuleLaunchKernel(
        self,
        function: P,
        groups: c_uint,
        groups_y: c_uint,
        groups_z: c_uint,
        group: c_uint,
        group_y: c_uint,
        group_z: c_uint,
        local_bytes: c_uint,
        stream: P,
        pointers: P,
        extra: P,
    ):
        kernel = self.kernels[function]
        about = kernel.code.kernel
        assert [group, group_y, group_z] == about[".reqd_workgroup_size"]
        assert (groups > 0, groups_y, groups_z, local_bytes, extra) == (True, 1, 1, 0, 0)
        # A kernel may load its arguments in blocks of up to 64 bytes.
        arguments = self.memory.allocate(about[".kernarg_segment_size"] + 64)
        values = (P * len(about[".args"])).from_address(pointers)
        for value, argument in zip(values, about[".args"], strict=True):
            assert not argument[".value_kind"].startswith("hidden")
            ctypes.memmove(arguments + argument[".offset"], value, argument[".size"])
        self.streams[stream].enqueue(partial(kernel.run, groups, group, arguments, self.memory))
