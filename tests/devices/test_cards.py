"""Opening a card: its libraries, its compiler, and its ring of pinned memory."""

import ctypes
import shutil
import sys
from collections import deque
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clopt
from clopt._devices import compiler, driver
from clopt._devices.cards import cuda, driver_card, hip, ptx, staging
from clopt._devices.profile import VENDORS

HAS_CLANG = shutil.which("clang-15") and Path("/usr/lib/clc", ptx._LIBCLC).exists()
needs_clang = pytest.mark.skipif(not HAS_CLANG, reason="needs clang-15 and libclc-15")


@pytest.mark.parametrize("vendor", [cuda, hip])
def test_a_vendors_table_is_whole(vendor):
    assert vendor.SYMBOLS.keys() == vendor.ARGUMENTS.keys() >= driver_card.CALLS.keys()


def test_a_table_calls_a_library_with_whole_addresses():
    table = driver_card.functions_in(ctypes.CDLL(None), {"upload": "memcpy"}, driver_card.CALLS)
    source, target = np.arange(4.0), np.zeros(4)
    table["upload"](target.ctypes.data, source.ctypes.data, 24, None)
    assert target.tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("system", "stem", "rocm", "first"),
    [
        ("linux", "amdhip64", "6.3.42134-abc", "libamdhip64.so.6"),
        ("linux", "amd_comgr", "6.3.42134", "libamd_comgr.so.2"),
        ("linux", "amd_comgr", "6.4.1", "libamd_comgr.so.3"),
        ("win32", "amdhip64", "7.1.0", "amdhip64_7.dll"),
        ("win32", "amd_comgr", "7.1.0", "amd_comgr_3.dll"),
    ],
)
def test_rocms_libraries_are_looked_for_beside_torch_first(
    monkeypatch, tmp_path, system, stem, rocm, first
):
    monkeypatch.setitem(sys.modules, "rocm_sdk", None)
    monkeypatch.setattr(hip, "sys", SimpleNamespace(platform=system))
    names = hip.library_names(stem, rocm, tmp_path)
    assert names[0] == first
    (tmp_path / names[-1]).touch()
    monkeypatch.setitem(sys.modules, "rocm_sdk", SimpleNamespace(find_libraries=lambda _: ["sdk"]))
    assert hip.library_names(stem, rocm, tmp_path) == [tmp_path / names[-1], "sdk", *names]


def opencl_card(domain, capability=(9, 0)):
    return SimpleNamespace(
        platform=SimpleNamespace(name="NVIDIA CUDA"),
        compute_capability_major_nv=capability[0],
        compute_capability_minor_nv=capability[1],
        pci_domain_id_nv=domain,
        pci_bus_id_nv=0,
        driver_version=f"of domain {domain}",
    )


@pytest.fixture
def open_cuda(monkeypatch):
    """Opens a card of compute capability 9.0 in PCI domain 2, beside these OpenCL devices."""

    def open_cuda(*devices, mode=0):
        attributes = {cuda.MAJOR: 9, cuda.PCI_DOMAIN: 2, cuda.COMPUTE_MODE: mode}

        class Library:
            def __getitem__(self, symbol):
                return partial(self.call, symbol)

            def call(self, symbol, *arguments):
                if symbol == "cuDeviceGetAttribute":
                    arguments[0]._obj.value = attributes.get(arguments[1], 0)
                elif symbol in ("cuStreamCreate", "cuMemHostAlloc"):
                    arguments[0][0] = 1
                return 0

        monkeypatch.setattr(cuda, "first_library", lambda *_: Library())
        monkeypatch.setattr(cuda, "profile_of", lambda _: VENDORS["nvidia"])
        monkeypatch.setattr(driver, "devices", lambda: dict(enumerate(devices)))
        return cuda.cuda_card(0, lambda: None)

    return open_cuda


def test_cards_that_differ_only_in_their_pci_domain(open_cuda):
    card = open_cuda(*map(opencl_card, (1, 2, 3)))
    assert (card.facts["compiler"], card.profile.ptx) == ("NVIDIA's OpenCL of domain 2", True)


@needs_clang
@pytest.mark.parametrize(
    ("devices", "mode"),
    [([], 0), ([opencl_card(2, (8, 6))], 0), ([opencl_card(2)], cuda.EXCLUSIVE)],
    ids=["no OpenCL", "another architecture", "one context only"],
)
def test_clang_takes_the_place_of_nvidias_opencl(open_cuda, devices, mode):
    card = open_cuda(*devices, mode=mode)
    assert (card.profile.ptx, card.profile.tensor_cores, card.compiler.is_proven) == (
        True,
        True,
        False,
    )
    assert b".target sm_80" in card.compiler.compile(compiler.probe())


@needs_clang
def test_clangs_binaries_are_kept_on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("CLOPT_CACHE_DIR", str(tmp_path))
    before = clopt.cache_info()
    made = [ptx.ByClang((major, 0)).compile(compiler.probe()) for major in (7, 8, 9)]
    assert made[0] != made[1] == made[2]
    assert np.subtract(clopt.cache_info(), before).tolist() == [2, 1, 0]


@pytest.mark.parametrize("missing", ["clang", "libclc", pytest.param("nothing", marks=needs_clang)])
def test_without_a_compiler_the_packages_are_named(open_cuda, monkeypatch, tmp_path, missing):
    monkeypatch.setattr(ptx, "_LIBCLC_FOLDERS", [tmp_path])
    monkeypatch.setenv("CLOPT_CACHE_DIR", str(tmp_path))
    if missing == "nothing":
        (tmp_path / ptx._LIBCLC).write_text("of a newer LLVM")
    else:
        monkeypatch.setattr(shutil, "which", lambda _: missing != "clang" and "clang")
    with pytest.raises(clopt.DeviceError, match=rf"{missing}\b.*clang-15 libclc-15.*offload=True"):
        open_cuda().compiler.compile(compiler.probe())


class LazyCard:
    """It copies only when it is waited for. An event is a count of copies."""

    def __init__(self):
        self.queue, self.done, self.waits = deque(), 0, 0

    def allocate_pinned(self, nbytes):
        self.pinned = np.zeros(nbytes, np.uint8)
        return self.pinned.ctypes.data

    def upload(self, target, source, nbytes, stream):
        assert 0 <= source - self.pinned.ctypes.data <= self.pinned.size - nbytes
        self.queue.append(partial(ctypes.memmove, target, source, nbytes))

    def record(self, stream):
        return self.done + len(self.queue)

    def side_stream(self):
        return nullcontext()

    def wait_for_event(self, event):
        self.waits += 1
        while self.done < event:
            self.queue.popleft()()
            self.done += 1


@given(st.lists(st.integers(0, 1500), max_size=20))
def test_the_ring_keeps_each_upload_until_it_is_read(sizes):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(staging, "RING_BYTES", 1024)
        ring, random = staging.Staging(card := LazyCard()), np.random.default_rng(0)
        sources = [random.integers(256, size=size, dtype=np.uint8) for size in sizes]
        targets = [np.zeros_like(source) for source in sources]
        for source, target in zip(sources, targets, strict=True):
            ring.upload(target.ctypes.data, reused := source.copy(), 0)
            reused[:] = 0
    assert not card.waits or sum(sizes) > 1024
    card.wait_for_event(card.record(0))
    assert list(map(bytes, targets)) == list(map(bytes, sources))
