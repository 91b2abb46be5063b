import os
import sys
import tempfile
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import pyopencl as cl
import pytest
from every_program import every_program  # noqa: F401
from hypothesis import settings
from support import can_offload

import clopt
from clopt._devices import arrays, opencl
from clopt._devices.profile import CPU, POCL, VENDORS, Profile, profile_of

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# No test downloads a model, but bitsandbytes and TRL would contact the hub by themselves.
os.environ.setdefault("HF_HUB_OFFLINE", "1")


def _keep_triton_from_crashing():
    """It crashes if it is imported after another LLVM, and torch imports it wherever it can."""
    if "oclgrind" in os.environ.get("LD_PRELOAD", ""):
        sys.modules["triton"] = None
    elif find_spec("triton"):
        import_module("triton")


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):
        # The workers fill the cores already, and torch's idle threads would spin on them.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    _keep_triton_from_crashing()
    if "CLOPT_CACHE_DIR" in os.environ:
        return
    on_pocl = clopt.default_queue().device.platform.name == POCL
    if on_pocl and "CLOPT_TEST_VENDORS" not in os.environ:
        # Workers share PoCL's own cache. To fill ours too makes each build half as long again.
        os.environ["CLOPT_CACHE_DIR"] = os.devnull
    else:
        # Workers inherit the folder, and so share what they compile.
        folder = tempfile.TemporaryDirectory(prefix="clopt-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["CLOPT_CACHE_DIR"] = folder.name


def pytest_report_header():
    device = clopt.default_queue().device
    return f"device: {device.name}, {device.platform.version}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A machine may have a driver for its GPU alone."""
    try:
        return (yield)
    except clopt.DeviceError as error:
        if "offloaded state would sit on" in str(error) and not can_offload():
            pytest.skip("offload needs a driver for the CPU")
        raise


@cache
def _queue_for(profile, properties):
    default = clopt.default_queue()
    return cl.CommandQueue(default.context, default.device, properties)


@pytest.fixture
def impose(monkeypatch):
    """Make the default queue one whose device seems to have this profile, or these limits."""

    def impose(profile=None, properties=0, **changes):
        device = clopt.default_queue().device
        real = profile_of(device)
        if profile is None and changes.get("serial", real.serial) != real.serial:
            tuned = CPU if changes["serial"] else Profile()
            changes = {name: getattr(tuned, name) for name in ("slots", "switch_slots")} | changes
        profile = replace(profile or real, **changes)
        profile = replace(
            profile,
            fp64=profile.fp64 and real.fp64,
            exact_divide=profile.exact_divide and real.exact_divide,
            tensor_cores=profile.tensor_cores and real.tensor_cores,
            max_group=min(profile.max_group, device.max_work_group_size),
        )
        queue = _queue_for(profile, properties)
        opencl.device_of(queue, profile)
        monkeypatch.setattr(arrays, "default_queue", lambda: queue)
        return queue

    return impose


def pytest_generate_tests(metafunc):
    if "shape" in metafunc.fixturenames:
        # "gpu-shape" is a GPU's own, or else the one for AMD, Intel and Apple.
        shapes = ["cpu-shape", "gpu-shape"]
        on_pocl = clopt.default_queue().device.platform.name == POCL
        if on_pocl and metafunc.definition.get_closest_marker("core"):
            shapes.append("nvidia-shape")
        metafunc.parametrize("shape", shapes, indirect=True)


@pytest.fixture
def shape(request, impose):
    """Runs a test in each launch shape, whatever the device is."""
    if request.param == "nvidia-shape":
        return impose(VENDORS["nvidia"])
    return impose(serial=request.param == "cpu-shape", tensor_cores=False)


@pytest.fixture(params=["native", "staged"])
def host_memory(request, impose):
    """Staged buffers are apart from the host's memory, so a missing copy gives a wrong answer."""
    return impose() if request.param == "native" else impose(uses_host_memory=False)


@pytest.fixture(autouse=True)
def float64_is_optional(request):
    cases = getattr(request.node, "callspec", None)
    needed = cases and any(isinstance(v, str) and v == "float64" for v in cases.params.values())
    if needed and not profile_of(clopt.default_queue().device).fp64:
        pytest.skip("the device has no float64")


@pytest.fixture(autouse=True)
def accelerate_starts_afresh():
    """Its state is global. A trainer that raises while accumulating would stop all later steps."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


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
