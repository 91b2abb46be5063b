"""torch's CUDA stream, and the same code on a CPU, above a stand-in for the vendor's driver."""

import ctypes
import itertools
import re
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
import torch
from torch.overrides import TorchFunctionMode

from clopt._devices import compiler
from clopt._devices.cards.card import Block
from clopt._devices.cards.compiler import Compiler
from clopt._devices.cards.driver_card import CALLS, DriverCard, Visit
from clopt._devices.choice import host_queue
from clopt._devices.profile import VENDORS, profile_of
from clopt.torch._backends import products, table, vendors
from clopt.torch._backends import stream as backend
from clopt.torch._backends.array import TensorArray


def take_cpu_tensors(monkeypatch, vendor):
    """Have clopt treat the CPU as a card of this vendor's."""
    monkeypatch.setitem(table.IN_PLACE, "cpu", backend.OnStream)
    monkeypatch.setitem(vendors.VENDORS, "cpu", vendor)
    forget_cards(monkeypatch)


def forget_cards(monkeypatch):
    for name in ("card_at", "_checked_card_at", "_stream_for"):
        monkeypatch.setattr(backend, name, cache(getattr(backend, name).__wrapped__))


class OnPocl(Compiler):
    """Its binary is the place of a program in a list."""

    description, is_proven = "PoCL", True

    def __init__(self):
        self.programs = []

    def compile(self, source, *flags):
        self.programs.append((compiler.program(host_queue(), source, *flags), source.text))
        return b"%d" % (len(self.programs) - 1)


class Driver:
    """CUDA's driver on PoCL. Work has ended when a call returns, as torch's own has on a CPU.

    It asserts what CUDA requires, and logs the calls that order one stream after another.
    """

    def __init__(self, programs):
        self.programs, self.kernels, self.handles = programs, [None], itertools.count(100)
        self.current, self.recorded, self.may_wait = 7, None, True
        self.contexts, self.side, self.events, self.log = 0, None, {}, []
        self.failing, self.pinned, self.lanes = set(), {}, set()
        self.users = {}  # by a block's address, the streams that it is kept for

    def table(self):
        return {name: partial(self._call, name) for name in CALLS}

    def _call(self, name, *arguments):
        assert len(arguments) == len(CALLS[name])
        anywhere = ("is_capturing", "query_event", "destroy_event", "error_name")
        assert self.contexts or name in anywhere
        if name in self.failing:
            return 700
        getattr(self, name)(
            *((a.value or 0) if type(a) is ctypes.c_void_p else a for a in arguments)
        )
        return 0

    def enqueue(self, stream, work):
        assert stream in (self.current, self.side, *self.lanes)
        work() if self.recorded is None or stream == self.side else self.recorded.append(work)

    def push_context(self):
        self.contexts += 1
        return 0

    def pop_context(self):
        self.contexts -= 1
        return 0

    def allocate_pinned(self, result, size, flags):
        result[0] = (memory := np.full(size, 0xCD, np.uint8)).ctypes.data
        self.pinned[result[0]] = memory

    def free_pinned(self, address):
        del self.pinned[address]

    def exchange_capture_mode(self, mode):
        pass

    def error_name(self, status, result):
        result[0] = b"ILLEGAL_ADDRESS"

    def create_stream(self, result, flags):
        result[0] = self.side = next(self.handles)

    def wait_for_stream(self, stream):
        assert stream == self.side or (self.may_wait and self.recorded is None)
        self.log += [("the host", "follows", stream)] * (stream != self.side)

    def is_capturing(self, stream, result):
        result[0] = self.recorded is not None

    def follow_event(self, stream, event, flags):
        self.log.append((stream, "follows", self.events[event]))

    def create_event(self, result, flags):
        result[0] = next(self.handles)

    def destroy_event(self, event):
        self.events.pop(event, None)

    def record_event(self, event, stream):
        assert stream in (self.current, *self.lanes) and self.recorded is None
        self.events[event] = stream

    def query_event(self, event):
        assert event in self.events

    def wait_for_event(self, event):
        assert self.may_wait
        self.log.append(("the host", "follows", self.events[event]))

    def fill(self, target, byte, size, stream):
        self.enqueue(stream, partial(ctypes.memset, target, byte, size))

    def upload(self, target, source, size, stream):
        assert stream == self.side or self.recorded is None
        self.enqueue(stream, partial(ctypes.memmove, target, source, size))

    download = upload

    def load_module(self, result, binary):
        result[0] = int(binary) + 1

    def get_function(self, result, module, name):
        (program, text), result[0] = self.programs[module - 1], len(self.kernels)
        kernel = cl.Kernel(program, name.decode())
        self.kernels.append((kernel, argument_sizes(kernel, text)))

    def get_function_attribute(self, result, attribute, function):
        result[0] = 1024

    def launch(self, function, groups, _y, _z, group, _j, _k, shared, stream, pointers, extra):
        kernel, sizes = self.kernels[function]
        values = [ctypes.string_at(pointers[k], size or 8) for k, size in enumerate(sizes)]

        def run():
            given = [v if size else buffer_at(v) for v, size in zip(values, sizes, strict=True)]
            kernel.set_args(*given)
            cl.enqueue_nd_range_kernel(host_queue(), kernel, (groups * group,), (group,)).wait()

        self.enqueue(stream, run)


def argument_sizes(kernel, text):
    """The bytes of each argument, or 0 for a pointer. Only the source tells them."""
    declared = re.search(rf"void {kernel.function_name}\((.*?)\) {{", text, re.DOTALL)[1].split(",")
    wide = r"long|scalar" if "typedef double scalar" in text else "long"
    sizes = [0 if re.search(r"\*|SLOTS", d) else 8 if re.search(wide, d) else 4 for d in declared]
    return [0] * (kernel.num_args - len(sizes)) + sizes  # Each SLOTS() stands for many pointers.


def buffer_at(pointer):
    """PoCL works on the host's memory in place, and does not mind where a buffer ends."""
    if not (address := int.from_bytes(pointer, "little")):
        return None
    first = np.frombuffer((ctypes.c_char * 1).from_address(address), np.uint8)
    return cl.Buffer(host_queue().context, cl.mem_flags.USE_HOST_PTR, hostbuf=first)


class NoReading(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function.__name__ not in ("item", "tolist", "cpu", "__float__", "__bool__")
        return function(*arguments, **options or {})


class OnTheCpu:
    device = "cpu"

    def __init__(self, monkeypatch, name):
        profile = profile_of(host_queue().device)
        if not profile.uses_host_memory:
            pytest.skip("needs a CPU runtime that takes addresses")
        profile = VENDORS["nvidia"] if name == "nvidia-shape" else profile
        profile = replace(profile, uses_host_memory=False, tensor_cores=False)
        self.driver = driver = Driver((pocl := OnPocl()).programs)
        visit, copy = Visit([driver.push_context], driver.pop_context), TensorArray.set
        card = DriverCard(driver.table(), lambda: visit, "a stand-in", "1", pocl, profile)

        class StandIn(vendors.Vendor):
            def open(self, where):
                return card

            def current_stream(self, where):
                return driver.current

            def record_event(self, where):
                def synchronize():
                    assert driver.may_wait
                    driver.log.append(("the host", "follows", "torch's event"))

                return SimpleNamespace(query=lambda: False, synchronize=synchronize)

            def urgent_stream(self, where):
                driver.lanes.add(handle := next(driver.handles))
                return handle

            def keep_for_current_stream(self, tensor):
                pass

            def synchronize(self, where):
                pass

            def is_capturing(self):
                return driver.recorded is not None

            def has_bfloat16(self, where):
                return False

        def allocate(_, nbytes, stream):
            memory = torch.full((nbytes,), 0xAB, dtype=torch.uint8)
            return Block(memory.data_ptr(), memory)

        def mark_used(_, blocks, stream=None):
            for block in blocks:
                driver.users.setdefault(block.address, set()).add(stream or driver.current)

        take_cpu_tensors(monkeypatch, StandIn())
        monkeypatch.setattr(backend.TorchStream, "_allocate", allocate)
        monkeypatch.setattr(backend.TorchStream, "_mark_used", mark_used)
        # These are torch's own work, which a real graph would record too.
        monkeypatch.setattr(TensorArray, "set", lambda *pair: self.enqueue(partial(copy, *pair)))
        monkeypatch.setattr(products, "_multiply", partial(self.deferred, products._multiply))

    def enqueue(self, work):
        self.driver.enqueue(self.driver.current, work)

    def deferred(self, function, *arguments):
        self.enqueue(partial(function, *arguments))

    def capture(self, call):
        self.driver.recorded = recorded = []
        try:
            call()
        finally:
            self.driver.recorded = None
        return lambda: [work() for work in recorded]

    @contextmanager
    def busy(self):
        self.driver.may_wait = False
        with NoReading():
            yield
        self.driver.may_wait = True


class OnCuda:
    device = "cuda"

    def capture(self, call):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        return graph.replay

    @contextmanager
    def busy(self):
        """Earlier work must still be running at the end of the block."""
        torch.cuda._sleep(2**32)  # cycles
        (earlier := torch.cuda.Event()).record()
        yield
        assert not earlier.query()


@pytest.fixture(params=["cpu-shape", "nvidia-shape", "cuda"])
def stream(request, monkeypatch):
    return stream_named(request.param, monkeypatch)


def stream_named(name, monkeypatch):
    if name != "cuda":
        return OnTheCpu(monkeypatch, name)
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return OnCuda()
