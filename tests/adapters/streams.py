"""torch's CUDA stream, and a stand-in on a CPU that has all above the launch run the same code."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

from clopt._devices.choice import host_queue
from clopt._devices.opencl import OpenCLDevice
from clopt._devices.profile import VENDORS, profile_of
from clopt.torch import _on_stream, _optimizer, _reach
from clopt.torch._array import TensorArray


class StandIn(OpenCLDevice):
    """Work has ended when a call returns, since torch's own is not in the queue."""

    def __init__(self, stream, profile):
        super().__init__(host_queue(), replace(profile, uses_host_memory=False, tensor_cores=False))
        self._stream = stream

    def empty(self, nbytes):
        return self.wrap(torch.zeros(max(nbytes, 1), dtype=torch.uint8).numpy())

    def array(self, buffer, shape, dtype, offset=0, strides=None):
        memory = torch.from_numpy(buffer.hostbuf)[offset:] if buffer else torch.device("cpu")
        return TensorArray.over(self, memory, shape, dtype, strides)

    def capturing(self):
        return self._stream.recorded is not None

    def launch(self, *arguments):
        launch = super().launch(*arguments)
        return launch._replace(commands=[partial(self._run, each) for each in launch.commands])

    def _run(self, command):
        self._stream.enqueue(lambda: command().wait())
        return self.marker()()

    def upload(self, *arguments):
        self.refuse_capture()
        super().upload(*arguments)
        self.queue.finish()

    def read(self, *arguments):
        assert self._stream.may_wait
        super().read(*arguments)

    def wait(self):
        assert self._stream.may_wait
        self.refuse_capture()
        super().wait()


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
        self.recorded, self.may_wait, copy = None, True, TensorArray.set
        monkeypatch.setattr(_optimizer, "OnHost", _on_stream.OnStream)
        monkeypatch.setattr(_on_stream, "TorchStream", lambda _: StandIn(self, profile))
        monkeypatch.setattr(_reach, "on_host", lambda _: False)
        monkeypatch.setattr(_reach, "_stream_of", cache(lambda *_: StandIn(self, profile)))
        monkeypatch.setattr(TensorArray, "set", lambda *pair: self.enqueue(partial(copy, *pair)))

    def enqueue(self, work):
        work() if self.recorded is None else self.recorded.append(work)

    def capture(self, call):
        self.recorded = recorded = []
        try:
            call()
        finally:
            self.recorded = None
        return lambda: [work() for work in recorded]

    @contextmanager
    def busy(self):
        self.may_wait = False
        with NoReading():
            yield
        self.may_wait = True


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
