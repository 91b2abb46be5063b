"""Machines with an AMD or an Intel card, as torch would show them.

No build of torch for either runs without a card, so CPU tensors stand for the card's. Each of
torch's operations first waits for the current stream, which puts it in that stream's order.
"""

import ctypes
import os
import sys
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch
from hip_library import CARD, HipLibrary
from streams import NoReading, take_cpu_tensors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from clopt._devices.cards import unavailable
from clopt.torch._backends import vendors
from clopt.torch._loss import autograd

INSTALLED = Path(os.environ["CLOPT_TEST_VENDORS"]).absolute()  # by `make vendors`
COMGR = INSTALLED / "rocm/lib/libamd_comgr.so.2"
HIP = INSTALLED / "rocm/lib/libamdhip64.so.6"
ROCM = "6.3.42134"
_TOUCH_NO_DATA = ("empty", "new_empty", "empty_like", "empty_strided", "set_", "promote_types")


@cache
def comgr_library():
    return ctypes.CDLL(COMGR)


@cache
def dpctl_module():
    """With Intel's CPU runtime as its device."""
    sys.path.append(str(next(INSTALLED.glob("sycl/lib/python*/site-packages"))))
    os.environ["OCL_ICD_FILENAMES"] = str(INSTALLED / "sycl/lib/libintelocl.so")
    try:
        import dpctl

        dpctl.get_devices()
    finally:
        del os.environ["OCL_ICD_FILENAMES"]
    return dpctl


class Machine(TorchDispatchMode):
    """While entered, it runs torch's operations. It also plays `torch.cuda` or `torch.xpu`."""

    device = "cpu"
    eager_lanes = False

    def __init__(self, monkeypatch, kind):
        super().__init__()
        self.current, self.may_wait = self.Stream(), True
        members = {
            "module": self,
            "current_stream": lambda *_: self.current,
            "synchronize": lambda *_: self.finish(),
            "open": lambda vendor, _: kind.open(vendor, torch.device("cpu", CARD)),
        }
        take_cpu_tensors(monkeypatch, type(kind.__name__, (kind,), members)())
        monkeypatch.setattr(autograd, "_is_recorded", torch.compiler.is_compiling)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)  # Nothing is freed.
        tolist = torch.Tensor.tolist  # On a CPU it is no operation of the dispatcher's.
        monkeypatch.setattr(torch.Tensor, "tolist", lambda x: self.synchronize() or tolist(x))

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        run = partial(function, *arguments, **options or {})
        inputs = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        is_work = function.namespace == "aten" and not function.is_view
        if not is_work or function.overloadpacket.__name__ in _TOUCH_NO_DATA:
            result = run()
        else:
            result = self.in_turn(run)
        for tensor in [*inputs, *tree_leaves(result)]:
            if isinstance(tensor, torch.Tensor):
                self.keep(tensor.untyped_storage())
        return result

    def in_turn(self, operation):
        self.synchronize()
        return operation()

    @contextmanager
    def stream(self, handle):
        before, self.current = self.current, handle
        try:
            yield
        finally:
            self.current = before

    def get_stream_from_external(self, handle, where):
        return handle

    def current_stream(self, where):
        event = SimpleNamespace(query=lambda: False, synchronize=self.synchronize)
        return SimpleNamespace(sycl_queue=self.current, record_event=lambda: event)

    def device_count(self):
        return 1

    def set_device(self, where):
        pass

    def empty_cache(self):
        pass


class Rocm(Machine):
    def __init__(self, monkeypatch):
        self.hip, self.architecture = HipLibrary(comgr_library()), "gfx1100"
        super().__init__(monkeypatch, vendors.Amd)
        self.libraries = {"amdhip64": [HIP], "amd_comgr": [COMGR]}
        sdk = SimpleNamespace(find_libraries=lambda name: self.libraries[name])
        monkeypatch.setitem(sys.modules, "rocm_sdk", sdk)
        monkeypatch.setattr(torch.version, "hip", ROCM)
        monkeypatch.setattr(unavailable, "ctypes", SimpleNamespace(CDLL=self._load))

    def _load(self, name, **options):
        return self.hip if name == str(HIP) else ctypes.CDLL(name, **options)

    def Stream(self, where=None, priority=0):
        self.hip.streams[handle := next(self.hip.handles)].is_eager = priority and self.eager_lanes
        return handle

    def get_device_properties(self, where):
        return SimpleNamespace(name="an interpreted Radeon", gcnArchName=self.architecture)

    def synchronize(self, where=None):
        self.hip.streams[self.current].run()

    def finish(self):
        for stream in list(self.hip.streams.values()):
            stream.run()

    def is_current_stream_capturing(self):
        return self.hip.streams[self.current].graph is not None

    def keep(self, storage):
        self.hip.memory.add(storage.data_ptr(), storage.nbytes(), storage)

    def in_turn(self, operation):
        if (graph := self.hip.streams[self.current].graph) is None:
            return super().in_turn(operation)
        if operation.func._schema.is_mutable:
            graph.append(operation)
            return operation.keywords.get("out", operation.args[0])
        result = operation()
        assert isinstance(result, torch.Tensor), "a graph cannot give the host a number"
        graph.append(lambda: result.copy_(operation()))
        return result

    def capture(self, call):
        """Returns a function that replays the graph."""
        self.synchronize()
        stream = self.hip.streams[self.current]
        stream.graph = graph = []
        try:
            call()
        finally:
            stream.graph = None
        return torch.no_grad()(lambda: self.synchronize() or [work() for work in graph])

    @contextmanager
    def busy(self):
        """Nothing in the block may wait for the current stream."""
        self.hip.waited_for.clear()
        with NoReading():
            yield
        assert self.current not in self.hip.waited_for


class Xpu(Machine):
    def __init__(self, monkeypatch):
        self._queues, self._kept = {}, []
        super().__init__(monkeypatch, vendors.Intel)

    def Stream(self, where=None, priority=0):
        queue = dpctl_module().SyclQueue("opencl:cpu", property="in_order")
        self._queues[queue.addressof_ref()] = queue
        return queue.addressof_ref()

    def get_device_properties(self, where):
        return SimpleNamespace(name="Intel's CPU runtime", has_bfloat16_conversions=False)

    def synchronize(self, where=None):
        if self.current in self._queues:  # clopt's side stream runs none of torch's work.
            self._queues[self.current].wait()

    def keep(self, storage):
        self._kept.append(storage)

    def finish(self):
        for queue in self._queues.values():
            queue.wait()

    def __exit__(self, *error):
        self.finish()
        super().__exit__(*error)
