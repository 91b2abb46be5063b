import os
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pyopencl as cl
import pytest
from hypothesis import settings

import clopt
from clopt._launch import stream, tensors
from clopt._runtime.profile import profile_of

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Workers inherit the folder, and so share what they compile.
    if "CLOPT_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="clopt-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["CLOPT_CACHE_DIR"] = folder.name
    # Only pyopencl's own loader sees PoCL from pip, so tinygrad has to borrow that loader.
    if "PoCL 3.0" in clopt.default_queue().device.platform.version:
        for loader in Path(cl.__file__).parent.glob(".libs/libOpenCL*"):
            os.environ.setdefault("OPENCL_PATH", str(loader))


def pytest_report_header():
    device = clopt.default_queue().device
    return f"device: {device.name}, {device.platform.version}"


@cache
def _queue_for(profile, properties):
    default = clopt.default_queue()
    return cl.CommandQueue(default.context, default.device, properties)


@pytest.fixture
def impose(monkeypatch):
    """Make the default queue one whose device seems to have these limits."""

    def impose(properties=0, **changes):
        real = profile_of(clopt.default_queue().device)
        profile = replace(real, **changes)
        profile = replace(profile, max_group=min(profile.max_group, _most_items()))
        queue = _queue_for(profile, properties)
        stream._streams.get(queue, lambda: stream.Stream(queue, profile))
        monkeypatch.setattr(tensors, "default_queue", lambda: queue)
        return queue

    return impose


def _most_items():
    return clopt.default_queue().device.max_work_group_size


@pytest.fixture(params=["cpu-shape", "gpu-shape"])
def shape(request, impose):
    """Runs a test in both launch shapes, whatever the device is."""
    return impose(serial=request.param == "cpu-shape")


@pytest.fixture(params=["native", "mapped", "staged"])
def host_memory(request, impose):
    """Staged buffers are apart from the host's memory, so a missing copy gives a wrong answer."""
    return impose() if request.param == "native" else impose(host_memory=request.param)


@pytest.fixture(autouse=True)
def oclgrind_is_silent(request):
    """Oclgrind prints races and stray accesses, and carries on. Here they fail the test."""
    if not clopt.default_queue().device.name.startswith("Oclgrind"):
        yield
        return
    capture = request.getfixturevalue("capfd")
    yield
    report = capture.readouterr().err
    assert "Kernel:" not in report, report
