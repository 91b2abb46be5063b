"""The program cache, across processes."""

import subprocess
import sys

import pytest
from support import environment, python, queue_in_another_context

import clopt
from clopt._devices import compiler
from clopt._programs import disk

STEP = """
import numpy as np, clopt
p = np.ones(3, np.float32)
clopt.SGD([p], 0.5).step([p.copy()])
assert (p == 0.5).all()
print(*clopt.cache_info()[:2])
"""


def step(folder, prelude="", **variables):
    done = python("-W", "error", "-c", prelude + STEP, CLOPT_CACHE_DIR=folder, **variables)
    assert not done.stderr
    return tuple(map(int, done.stdout.split()))


def test_a_second_process_builds_nothing_and_damage_costs_a_build(tmp_path):
    builds, _ = step(tmp_path)
    assert builds >= 2
    assert step(tmp_path) == (0, builds)
    first, second, *_ = tmp_path.iterdir()
    first.write_bytes(first.read_bytes()[:-100])
    second.write_bytes(second.read_bytes()[:-1] + b"?")
    assert step(tmp_path) == (2, builds - 2)
    assert step(tmp_path) == (0, builds)


def test_another_driver_builds_afresh(tmp_path):
    builds, _ = step(tmp_path)
    assert step(tmp_path, "import pyopencl; pyopencl.Device.driver_version = 'newer'") == (
        builds,
        0,
    )


def test_a_binary_that_the_driver_refuses_is_rebuilt(tmp_path):
    builds, _ = step(tmp_path)
    refuse = """
import pyopencl as cl
real = cl.Program
cl.Program = lambda context, *rest: real(context, "?" if len(rest) == 2 else rest[0])
"""
    done = python("-c", refuse + STEP, CLOPT_CACHE_DIR=tmp_path)
    assert done.stdout.split() == [str(builds), "0"]


def test_folders_that_cannot_be_used(tmp_path):
    """A file in the way stops even root. pyopencl keeps a cache there too."""
    (blocked := tmp_path / "file").write_text("")
    assert step(blocked / "clopt", XDG_CACHE_HOME=blocked, POCL_CACHE_DIR=tmp_path / "pocl")[1] == 0
    step(tmp_path / "missing" / "folder")
    assert any((tmp_path / "missing" / "folder").iterdir())


def test_eight_processes_at_once(tmp_path):
    command, variables = [sys.executable, "-c", STEP], environment(CLOPT_CACHE_DIR=tmp_path)
    children = [
        subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) for _ in range(8)
    ]
    assert [child.wait(300) for child in children] == [0] * 8
    assert step(tmp_path) == (0, len(list(tmp_path.iterdir())))


def test_its_size_is_bounded_and_other_files_are_spared(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk, "MAX_BYTES", 3500)
    (notes := tmp_path / "notes.bin").write_bytes(bytes(5000))
    keys = [f"{k:064x}" for k in range(5)]
    for age, key in enumerate(keys):
        disk.write(key, bytes(1000))
        disk.os.utime(tmp_path / f"{key}.bin", (age, age))
        assert disk.read(keys[0])
    assert [bool(disk.read(key)) for key in keys] == [True, False, False, True, True]
    assert "3 programs" in python("-m", "clopt", "cache").stdout
    assert "0 programs" in python("-m", "clopt", "cache", "--clear").stdout
    assert list(tmp_path.iterdir()) == [notes]


def test_fast_math_is_refused_even_with_a_warm_cache(tmp_path):
    step(tmp_path)
    fast = {"PYOPENCL_BUILD_OPTIONS": "-cl-fast-relaxed-math", "CLOPT_CACHE_DIR": tmp_path}
    assert "take it out of PYOPENCL_BUILD_OPTIONS" in python("-c", STEP, check=False, **fast).stderr


def test_a_driver_that_compiles_nothing_is_named(monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-Dglobal=?")
    queue = queue_in_another_context()
    with pytest.raises(clopt.DeviceError, match=r"cannot compile\. .*(Install|Start)"):
        compiler.program(queue, compiler.probe())
