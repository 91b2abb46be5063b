"""Every template through other vendors' compilers, which need no GPU."""

import re
import shutil
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support import run

import clopt
from clopt._devices.cards import ptx
from clopt._devices.profile import CPU, VENDORS
from clopt._dtypes import BFLOAT16, FLOAT16
from clopt._launch.kernel import source_of
from clopt._ops import products

CLANG = shutil.which("clang-15") or shutil.which("clang")


@pytest.fixture
def programs(every_program, tmp_path):
    """The programs of every template as files, by the options that each is built with."""

    def programs(profile):
        files = {}
        for k, (name, source, flags) in enumerate(every_program(profile)):
            (path := tmp_path / f"{k}_{name}.cl").write_text(source.text)
            files.setdefault(("-cl-std=CL1.2", *flags), []).append(path)
        return files

    return programs


@pytest.mark.skipif(not CLANG, reason="needs clang")
@pytest.mark.parametrize(
    "profile", [CPU, VENDORS["apple"], VENDORS["nvidia"]], ids=["cpu", "portable", "nvidia"]
)
def test_strict_opencl_c_without_extensions(programs, tmp_path, profile):
    strict = ["-cl-std=CL1.2", "-target", "spir", "-Werror", "-Wdouble-promotion", "-cl-no-stdinc"]
    strict += ["-Xclang", "-cl-ext=-cl_khr_fp64,-cl_khr_fp16"]
    # clang 14's built-in declarations tie vload_half to fp16. This header is slow: parse it once.
    (tmp_path / "header.cl").write_text("#include <opencl-c.h>\n")
    run(CLANG, *strict, "-S", "-Xclang", "-emit-pch", "header.cl", "-o", "header.pch", cwd=tmp_path)
    for files in programs(profile).values():
        assert not [file for file in files if re.search(r"\bdouble", file.read_text())]
        run(CLANG, *strict, "-fsyntax-only", "-include-pch", "header.pch", *files, cwd=tmp_path)


@pytest.mark.skipif(not CLANG, reason="needs clang")
def test_what_cuda_launches_takes_its_group_from_cudas_register(impose, tmp_path):
    impose(replace(VENDORS["nvidia"], ptx=True))
    source = clopt.AdamW([np.ones(1, np.float32)], max_grad_norm=1)._stepper.sources()[-1][0]
    (tmp_path / "update.cl").write_text(source.text)
    run(CLANG, "-cl-std=CL1.2", "-target", "nvptx64-nvidia-nvcl", "-S", "update.cl", cwd=tmp_path)
    made = (tmp_path / "update.s").read_bytes()
    assert (b"%ctaid.x" in made, b"get_group_id" in made, ptx.checked(made)) == (True, False, made)
    for other in (made.replace(b"%ctaid.x", b"%envreg0"), b"\x7fELF"):
        with pytest.raises(clopt.DeviceError, match=r"PTX.*offload=True"):
            ptx.checked(other)


@pytest.mark.skipif(not CLANG, reason="needs clang")
def test_the_tensor_cores_compile_to_their_instructions(tmp_path):
    target = ["-target", "nvptx64-nvidia-nvcl", "-march=sm_80", "-Werror"]
    for dtype, kind in product((BFLOAT16, FLOAT16), ("gram", "polynomial", "multiply", "apply")):
        kernel = products._kernel(VENDORS["nvidia"], dtype, kind)
        (tmp_path / "product.cl").write_text(source_of(kernel, VENDORS["nvidia"]).text)
        run(CLANG, "-cl-std=CL1.2", *target, "-S", "product.cl", cwd=tmp_path)
        made = (tmp_path / "product.s").read_text()
        assert "mma.sync" in made
        # The sums stay in registers. Only two halves may not, as vload_half is not linked in here.
        on_stack = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", made)))
        assert on_stack <= (4 if dtype == FLOAT16 else 0)
        assert kernel.tile_bytes < 48 * 1024


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ocloc"), reason="needs ocloc, from intel-opencl-icd")
def test_intels_gpu_compiler_has_nothing_to_say(programs, tmp_path):
    """It would warn of a spill."""
    for options, files in programs(VENDORS["intel"]).items():
        for file in files:
            command = ["compile", "-file", file, "-device", "dg2", "-options", " ".join(options)]
            done = run("ocloc", *command, cwd=tmp_path)
            assert (done.stdout + done.stderr).strip() == "Build succeeded.", file
