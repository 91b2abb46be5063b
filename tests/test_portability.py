"""Devices that we do not have: their limits imposed on ours, and their compilers' view."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import table
from support import FORMATS, device, joined, normal, run

import clopt
from clopt._cli import check, known_answers
from clopt._launch import plan, stream
from clopt._launch.kernel import source_of
from clopt._runtime.render import KERNELS

GPU = {"serial": False, "fp64": False, "exact_divide": False, "max_group": 256}
VENDORS = {
    "minimum": GPU
    | {"max_arguments": 128, "max_group": 1, "max_buffer": 2**20, "host_memory": "staged"},
    "amd": GPU | {"max_arguments": 128, "fp64": True, "host_memory": "staged"},
    "intel": GPU | {"max_arguments": 256, "max_buffer": 2**32, "host_memory": "mapped"},
    "apple": GPU | {"max_arguments": 31, "host_memory": "mapped"},
    "rusticl": GPU | {"max_arguments": 512, "max_buffer": 2**31 - 1, "host_memory": "staged"},
}


@pytest.mark.parametrize("vendor", VENDORS)
def test_known_answers_within_a_vendors_limits(impose, monkeypatch, vendor):
    profile = stream.stream_of(impose(**VENDORS[vendor])).profile
    real = plan.programs.kernel

    def counted(program, name):  # PoCL takes more than it says, so passing proves nothing.
        kernel = real(program, name)
        assert kernel.num_args <= profile.max_arguments
        return kernel

    monkeypatch.setattr(plan.programs, "kernel", counted)
    for name, family in known_answers.FAMILIES.items():
        if name != "float64" or profile.fp64:
            assert check._fault(family) is None, name


@pytest.mark.parametrize("format_name", ["float32", "bfloat16-24"])
def test_tensors_larger_than_the_largest_buffer(impose, monkeypatch, format_name):
    dtype, storage = FORMATS[format_name]

    def trained(**limits):
        impose(host_memory="staged", **limits)
        params = table.weights([(300_001,), (70_000,), (5,)], dtype)
        optimizer = table.train(
            "AdamW", params, {"lr": 0.05, "ema_decay": 0.5} | storage, range(2, 4)
        )
        optimizer.load_state_dict(optimizer.state_dict())
        table.train("AdamW", params, {"lr": 0.05}, [4], optimizer)
        (logits,) = normal([(100, 1001)])
        clopt.cross_entropy(logits, np.arange(100), grad=logits)
        decoded = optimizer.state_dict(portable=True)["state"][0]["exp_avg"]
        return joined([*params, *optimizer.ema(), logits, decoded])

    wanted, sizes, real = trained(), [], stream.cl.Buffer
    monkeypatch.setattr(stream.cl, "Buffer", lambda *a: sizes.append(a[2]) or real(*a))
    np.testing.assert_array_equal(trained(max_buffer=2**18), wanted)
    assert 2**17 <= max(sizes) <= 2**18


def launch_everything():
    shapes = [(4, 4), (4,)]
    for name in table.TABLE:
        params = clopt.to_device(normal(shapes))
        optimizer = getattr(clopt, name)(params, **table.options_of(name))
        optimizer.step(clopt.zeros_like(params))
    optimizer.eval()
    optimizer.train()
    for dtype, storage in list(FORMATS.values())[2:]:
        params = [device(np.ones((4, 4)), dtype)]
        optimizer = clopt.AdamW(params, scaler=clopt.LossScaler(), ema_decay=0.5, **storage)
        optimizer.step([clopt.zeros_like(params[0]).T], zero_grads=True)
    optimizer.ema()
    x, y = device(np.ones((2, 300)), "float16"), device(np.ones((2, 300)), "bfloat16")
    for function in (clopt.clip_grad_norm, clopt.clip_grad_value, clopt.scale_grads):
        function(x, 1)
    clopt.grad_norm(x, np.inf)
    clopt.accumulate(x, y)
    for loss in ("mse_loss", "half_squared_error", "l1_loss", "huber_loss", "bce_with_logits"):
        getattr(clopt, loss)(x, y, grad=x)
    clopt.cross_entropy(x, [0, 1], grad=x, weight=y[0], label_smoothing=0.1, softcap=1)
    clopt.cross_entropy(x.T, y.T, grad=x.T, reduction="none")


@pytest.fixture
def sources(impose, monkeypatch):
    """The programs of every template, for a device with neither fp64 nor fp16."""

    def sources(**profile):
        impose(fp64=False, **profile)
        found = {}

        def record(self, kernel, *_):
            source = source_of(kernel, self.stream.profile)
            found[source.text] = source

        monkeypatch.setattr(plan.Plan, "add", record)
        monkeypatch.setattr(clopt._grads, "shared_replay", lambda _: clopt._launch.replay.Replay(1))
        monkeypatch.setattr(clopt._losses.call, "shared_replay", clopt._grads.shared_replay)
        launch_everything()
        return [*found.values(), plan.programs.probe()]

    return sources


STRICT = ["-target", "spir", "-fsyntax-only", "-Xclang", "-cl-ext=-cl_khr_fp64,-cl_khr_fp16"]
AMD = ["-target", "amdgcn-amd-amdhsa", "-mcpu=gfx1030", "-nogpulib", "-O1", "-S"]


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.parametrize(
    ("serial", "target"), [(True, STRICT), (False, STRICT), (False, AMD)], ids=["cpu", "gpu", "amd"]
)
def test_clang_takes_every_template(sources, tmp_path, serial, target):
    programs = sources(serial=serial, max_group=256, max_arguments=128)
    for k, source in enumerate(programs):
        (tmp_path / f"{k}.cl").write_text(source.text)
        assert not re.search(r"\bdouble", source.text)
    flags = ["-cl-std=CL1.2", "-Werror", "-Wdouble-promotion", "-Wno-pass-failed", *target]
    flags += ["-cl-no-stdinc", "-include", "opencl-c.h"]  # clang 14's own ties vload_half to fp16.
    run("clang", *flags, *tmp_path.glob("*.cl"), cwd=tmp_path)
    used = {Path(line.origin[0]) for source in programs for line in source._lines if line.origin}
    # These leave no whole line of their own.
    silent = {"adamw", "decoupled_decay", "rows"}
    assert {path.name.split(".")[0] for path in set(KERNELS.rglob("*.j2")) - used} <= silent
