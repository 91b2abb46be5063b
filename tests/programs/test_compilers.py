"""Every template through other vendors' compilers, which need no GPU."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import table
from support import FORMATS, THREE_BYTES, device, normal, run

import clopt
from clopt._devices import cuda
from clopt._devices.profile import CPU, VENDORS
from clopt._dtypes import BFLOAT16, FLOAT32
from clopt._launch import cache, plan
from clopt._launch.kernel import source_of
from clopt._losses.chain import chain
from clopt._ops import norm, products
from clopt._optim.capture import Graphs
from clopt._programs.render import KERNELS
from clopt._tensors.view import View

ROCM = next(Path("/usr/lib").glob("*/amdgcn/bitcode"), None)  # Debian's rocm-device-libs
CLANG = shutil.which("clang-15") or shutil.which("clang")


def launch_everything():
    shapes = [(4, 4), (4,)]
    for name in table.TABLE:
        params = clopt.to_device(normal(shapes))
        optimizer = getattr(clopt, name)(params, **table.options_of(name))
        optimizer.step(clopt.zeros_like(params))
    (optimizer := clopt.ScheduleFreeAdamW(params)).step(clopt.zeros_like(params))
    optimizer.eval()
    optimizer.train()
    long_and_interleaved = [np.ones((4100, 2), "f"), np.ones((2, 3, 4), "f").transpose(2, 0, 1)]
    optimizer = clopt.Muon(long_and_interleaved, stacked=True)
    optimizer.step([np.ones_like(p) for p in long_and_interleaved])
    clopt.AdamW(params, caution=True).step(clopt.zeros_like(params))
    for dtype, storage in list(FORMATS.values())[2:]:
        params = [device(np.ones((4, 4)), dtype)]
        optimizer = clopt.AdamW(params, scaler=clopt.LossScaler(), ema_decay=0.5, **storage)
        optimizer.step([clopt.zeros_like(params[0]).T], zero_grads=True)
        clopt.AdamW(params, **storage).step(clopt.zeros_like(params))
    optimizer.ema()
    clopt.AdEMAMix(params, **THREE_BYTES).step(clopt.zeros_like(params))
    plan.planned(stream := optimizer._params.device, Graphs(stream).add_count)
    plan.planned(stream, lambda new: norm.add_finished_norms(new, [(View(), 0)], FLOAT32, [View()]))
    x, y = device(np.ones((2, 300)), "float16"), device(np.ones((2, 300)), "bfloat16")
    for function in (clopt.clip_grad_norm, clopt.clip_grad_value, clopt.scale_grads):
        function(x, 1)
    clopt.grad_norm(x, np.inf)
    clopt.accumulate(x, y)
    chain(stream, device(2), [x])
    for loss in ("mse_loss", "half_squared_error", "l1_loss", "huber_loss", "bce_with_logits"):
        getattr(clopt, loss)(x, y, grad=x)
    clopt.cross_entropy(x, [0, 1], grad=x, weight=y[0], label_smoothing=0.1, softcap=1)
    clopt.cross_entropy(x.T, y.T, grad=x.T, reduction="none")
    for dtype, classes in (("float32", 10), ("float32", 50257), ("bfloat16", 50257)):
        clopt.cross_entropy(x := device(np.ones((2, classes)), dtype), [0, 1], grad=x)


@pytest.fixture
def programs(impose, monkeypatch, tmp_path):
    """The programs of every template as files, by the options that each is built with."""

    def programs(profile):
        impose(profile := replace(profile, tensor_cores=False))
        found = {}

        def record(self, kernel, *_):
            source = source_of(kernel, profile)
            found[source.text] = kernel, source

        monkeypatch.setattr(plan.Plan, "_add_launches", record)
        monkeypatch.setattr(cache, "_shared", cache._shared.__wrapped__)
        launch_everything()
        lines = [line for _, source in found.values() for line in source._lines if line.origin]
        unused = set(KERNELS.rglob("*.j2")) - {Path(line.origin[0]) for line in lines}
        # The first is no pass, and the rest leave no whole line of their own.
        assert {p.name.split(".")[0] for p in unused} <= {
            "probe",
            "adamw",
            "decoupled_decay",
            "entry",
            "cross_entropy_gpu" if profile.serial else "cross_entropy_cpu",
            *(["portable", "quads"] if profile.serial else ["vector"]),
            *["tensor_cores", "ptx"],  # They have a test of their own.
        }
        files = {}
        for k, (kernel, source) in enumerate(found.values()):
            (path := tmp_path / f"{k}_{kernel.name}.cl").write_text(source.text)
            files.setdefault(("-cl-std=CL1.2", *kernel.flags(profile)), []).append(path)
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
    assert (b"%ctaid.x" in made, b"get_group_id" in made, cuda.checked(made)) == (True, False, made)
    for other in (made.replace(b"%ctaid.x", b"%envreg0"), b"\x7fELF"):
        with pytest.raises(clopt.DeviceError, match=r"PTX.*offload=True"):
            cuda.checked(other)


@pytest.mark.skipif(not CLANG, reason="needs clang")
def test_the_tensor_cores_compile_to_their_instructions(tmp_path):
    target = ["-target", "nvptx64-nvidia-nvcl", "-march=sm_80", "-Werror"]
    for kernel in products._kernels(VENDORS["nvidia"], BFLOAT16):
        (tmp_path / "product.cl").write_text(source_of(kernel, VENDORS["nvidia"]).text)
        run(CLANG, "-cl-std=CL1.2", *target, "-S", "product.cl", cwd=tmp_path)
        made = (tmp_path / "product.s").read_text()
        assert "mma.sync" in made and "__local_depot" not in made  # The sums stay in registers.
        assert kernel.tile_bytes < 48 * 1024


@pytest.mark.skipif(not (CLANG and ROCM), reason="needs clang and rocm-device-libs")
@pytest.mark.parametrize("gpu", ["gfx1030", "gfx90a"])
def test_amd_spills_nothing(programs, tmp_path, gpu):
    target = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={gpu}", f"--rocm-device-lib-path={ROCM}"]
    for options, files in programs(VENDORS["amd"]).items():
        run(CLANG, *options, *target, "-O3", "-S", *files, cwd=tmp_path)
        for file in files:
            assembly = file.with_suffix(".s").read_text()
            costs = re.findall(
                r"\.([sv]gpr_spill_count|private_segment_fixed_size): +(\d+)", assembly
            )
            assert [count for _, count in costs] == ["0"] * 3, (file, costs)


@pytest.mark.skipif(not shutil.which("ocloc"), reason="needs ocloc, from intel-opencl-icd")
def test_intels_gpu_compiler_has_nothing_to_say(programs, tmp_path):
    """It would warn of a spill."""
    for options, files in programs(VENDORS["intel"]).items():
        for file in files:
            command = ["compile", "-file", file, "-device", "dg2", "-options", " ".join(options)]
            done = run("ocloc", *command, cwd=tmp_path)
            assert (done.stdout + done.stderr).strip() == "Build succeeded.", file
