"""Finding drivers, choosing among their devices, and saying what to do when none works."""

import os
import platform
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pyopencl as cl
import pytest
from support import python

import clopt
from clopt._devices import advice, choice, driver, loader
from clopt._devices.profile import INTEL_CPU, POCL

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="is about Linux's loader")

NVIDIA, INTEL = "libnvidia-opencl.so.1", "/prefix/lib/libintelocl.so"


@pytest.fixture
def system(monkeypatch, tmp_path):
    """A system with these drivers registered, and Intel's runtime from pip."""

    def system(*registered, intel=INTEL, **variables):
        for name in (loader.FILENAMES, loader.VENDORS, "POCL_CACHE_DIR", "XDG_CACHE_HOME"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
        for name in ("prefix", "base_prefix"):
            monkeypatch.setattr(sys, name, str(tmp_path / "conda"))
        for k, library in enumerate(registered):
            (tmp_path / f"{k}.icd").write_text(library + "\n")
        for name, value in ({"OPENCL_VENDOR_PATH": "."} | variables).items():
            monkeypatch.setenv(name, str(tmp_path) if value == "." else value)
        monkeypatch.setattr(loader, "intel_runtime", lambda: intel)

    return system


@pytest.mark.parametrize(
    ("registered", "variables", "shown"),
    [
        ([], {}, f"{NVIDIA}:{INTEL}"),
        (["libpocl.so.2"], {}, f"{NVIDIA}:{INTEL}"),
        ([f"/usr/lib/{NVIDIA}"], {}, INTEL),
        ([NVIDIA, "/opt/intel/libintelocl.so"], {}, None),
        ([], {"OCL_ICD_FILENAMES": "mine.so"}, "mine.so"),
        (["libpocl.so.2"], {"OCL_ICD_VENDORS": "."}, None),
        ([], {"OCL_ICD_VENDORS": "libpocl.so.2"}, None),
        ([], {"OCL_ICD_VENDORS": "."}, INTEL),
    ],
)
def test_what_the_loader_is_shown(system, monkeypatch, registered, variables, shown):
    system(*registered, **variables)
    before, seen = dict(os.environ), []
    monkeypatch.setattr(cl, "get_platforms", lambda: seen.append(os.getenv(loader.FILENAMES)) or [])
    assert driver.devices() == {}
    assert (seen, os.environ) == ([shown], before)


@pytest.mark.parametrize("pyopencl_from", ["pip", "conda"])
def test_a_driver_from_conda_is_shown_to_pips_loader(system, tmp_path, pyopencl_from):
    system(intel=None)
    for path in ("etc/OpenCL/vendors/pocl.icd", f"{pyopencl_from}-meta/pyopencl-2026.1-0.json"):
        (file := tmp_path / "conda" / path).parent.mkdir(parents=True)
        file.write_text("/conda/lib/libpocl.so.2\n")
    own = ["/conda/lib/libpocl.so.2"] if pyopencl_from == "pip" else []
    assert loader.unregistered() == [NVIDIA, *own]


def test_on_macos_pyopencl_must_come_from_conda_too(monkeypatch):
    monkeypatch.setattr(advice, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "none"})
    assert advice.command() == "conda install -c conda-forge pyopencl pocl"


def fake(name, kind="CPU", version="", memory=1, integrated=False):
    return SimpleNamespace(
        platform=SimpleNamespace(name=name, version=version),
        type=getattr(cl.device_type, kind),
        global_mem_size=memory,
        host_unified_memory=integrated,
        max_compute_units=64 if name == "rusticl" else 2,
    )


@pytest.mark.parametrize(
    ("version", "processor", "refused"),
    [
        ("PoCL 3.0-rc2", "AuthenticAMD avx2 avx512f", True),
        ("PoCL 3.0-rc2", "AuthenticAMD avx2", False),
        ("PoCL 3.0-rc2", "GenuineIntel avx2 avx512f", False),
        ("PoCL 3.1", "AuthenticAMD avx2 avx512f", False),
    ],
)
def test_pips_pocl_is_passed_over_where_it_would_abort(monkeypatch, version, processor, refused):
    device = fake(POCL, version=version)
    vars(device).update(name="cpu", available=True, compiler_available=True)
    monkeypatch.setattr(choice, "_processor", lambda: set(processor.split()))
    monkeypatch.setattr(choice, "_context_on", lambda _: "context")
    monkeypatch.setattr(cl, "CommandQueue", lambda _: "queue")
    with pytest.raises(clopt.DeviceError, match="AVX-512") if refused else nullcontext():
        assert choice.queue_on.__wrapped__(device) == "queue"


def test_the_order_of_preference():
    gpus = [fake("NVIDIA", "GPU", memory=8), fake("AMD", "GPU", memory=4)]
    gpus.append(fake("Intel", "GPU", memory=32, integrated=True))
    cpus = [fake(POCL), fake(POCL, version="PoCL 3.0-rc2"), fake(INTEL_CPU), fake("rusticl")]
    layered = [fake("OpenCLOn12", "GPU", memory=64), fake("OpenCLOn12")]
    backwards = (gpus + cpus + layered)[::-1]
    assert sorted(backwards, key=choice._rank, reverse=True) == gpus + cpus + layered
    assert sorted(backwards, key=choice._rank_for_host, reverse=True)[:7] == cpus + gpus


@pytest.mark.parametrize(
    ("release", "command"),
    [
        ({"ID": "ubuntu", "ID_LIKE": "debian"}, "sudo apt install pocl-opencl-icd"),
        ({"ID": "fedora"}, "sudo dnf install pocl"),
        ({"ID": "manjaro", "ID_LIKE": "arch"}, "sudo pacman -S pocl"),
        ({"ID": "rocky", "ID_LIKE": "rhel centos fedora"}, "conda install -c conda-forge pocl"),
    ],
)
def test_without_a_driver_the_error_has_this_systems_command(system, monkeypatch, release, command):
    system(intel=None)
    monkeypatch.setattr(cl, "get_platforms", list)
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)
    with pytest.raises(clopt.DeviceError, match=f"no working OpenCL device. Install.*: {command}"):
        choice._first_working([])


def test_a_driver_that_is_installed_and_unseen_is_named(system, monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", list)
    system()
    assert advice.remedy().endswith(f"runtime. Start Python with OCL_ICD_FILENAMES={INTEL}")
    system(intel=None, OCL_ICD_VENDORS=".")
    assert advice.remedy().startswith("OCL_ICD_VENDORS may be hiding a driver.")


def test_an_unusable_home_is_named():
    if not any(found.name == POCL for found in driver.platforms()):
        pytest.skip("needs PoCL")
    script = f"""
import pyopencl as cl, clopt
everything = cl.get_platforms
cl.get_platforms = lambda: [p for p in everything() if p.name == {POCL!r}]
clopt.default_queue()
"""
    unset = dict.fromkeys(["XDG_CACHE_HOME", "POCL_CACHE_DIR", "PYOPENCL_CTX"])
    last = python("-c", script, check=False, HOME="/dev/null", **unset).stderr.splitlines()[-1]
    assert "cannot write its cache, /dev/null/.cache/pocl. Set HOME or POCL_CACHE_DIR" in last


def test_tinygrad_without_a_loader_gets_the_default_device():
    script = """
import clopt.tinygrad
from tinygrad import Device, Tensor
assert not clopt._devices.driver._touched
optimizer = clopt.tinygrad.SGD([w := Tensor([1.0, 2.0], device="CL")], 0.25)
w.square().sum().backward()
optimizer.step()
assert w.tolist() == [0.5, 1]
assert Device["CL"].device_name == clopt.default_queue().device.name
"""
    python("-c", script, OPENCL_PATH=os.__file__, DEV="CL")


SIGNALS = """
import signal, threading, numpy as np, clopt

def train():
    {}

heard, numbers = [], [signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGXCPU]
for number in numbers:
    signal.signal(number, lambda number, _: heard.append(number))
signal.signal(signal.SIGHUP, signal.SIG_IGN)
(thread := threading.Thread(target=train)).start()
thread.join()
for number in (*numbers, signal.SIGHUP):
    signal.raise_signal(number)
print(heard == numbers)
"""


@pytest.mark.parametrize(
    "training",
    [
        "clopt.SGD([p := np.ones(3, 'f')]).step([p.copy()])",
        "import tinygrad; clopt.tinygrad.SGD([tinygrad.Tensor([1.0], device='CL')])",
    ],
    ids=["core", "tinygrad"],
)
def test_signal_handlers_outlast_opening_a_device(training):
    done = python("-c", SIGNALS.format(training), DEV="CL")
    assert (done.stdout.strip(), done.stderr) == ("True", "")
