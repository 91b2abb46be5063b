"""Every program through the compilers that torch's cards get."""

import re
from dataclasses import replace
from itertools import product

import pytest
import torch
from machines import INSTALLED, ROCM, comgr_library
from rdna3.code_object import CodeObject
from support import counted, run

import clopt
import clopt.torch
from clopt._devices.cards import sycl
from clopt._devices.cards.comgr import Comgr
from clopt._devices.cards.ocloc import Ocloc
from clopt._devices.cards.ptx import ByClang
from clopt._devices.profile import VENDORS
from clopt._dtypes import BFLOAT16, FLOAT16
from clopt._launch.kernel import source_of
from clopt._ops import products

WAVES = {"gfx1030": 32, "gfx1100": 32, "gfx1200": 32, "gfx90a": 64, "gfx942:sramecc+:xnack-": 64}
KERNEL, FLOAT64 = 6, 10  # capabilities in SPIR-V
IN_MEMORY = ".vgpr_spill_count", ".private_segment_fixed_size"


@pytest.mark.parametrize("architecture", WAVES)
def test_amd_spills_nothing(every_program, architecture):
    compiler = Comgr(comgr_library(), architecture, ROCM)
    for name, source, flags in every_program(VENDORS["amd"]):
        kernel = (code := CodeObject(compiler.compile(source, *flags))).kernel
        assert [kernel[cost] for cost in IN_MEMORY] == [0, 0], name
        # Scalars spill into the lanes of a vector register. The sparse walker may fill one.
        allowed = WAVES[architecture] if name == "update_rows" else 0
        assert kernel[".sgpr_spill_count"] <= allowed, name
        assert (kernel[".wavefront_size"], code.undefined) == (WAVES[architecture], []), name
        assert not [each for each in kernel[".args"] if "hidden" in each[".value_kind"]], name


def capabilities(spirv):
    """They are the first instructions after a header of five words, and have two words each."""
    words = memoryview(spirv).cast("I")[5:]
    count = next(k for k, word in enumerate(words[::2]) if word != 0x20011)
    return set(words[1 : 2 * count : 2])


def test_a_card_without_float64_is_given_none(xpu, monkeypatch):
    """Such as Arc's A series. Neither kernels nor torch's own operations may need it."""
    monkeypatch.setattr(sycl, "FP64_ASPECT", 2)  # "is a GPU", which this device is not
    with pytest.raises((TypeError, clopt.DeviceError), match="float64"):
        clopt.torch.SGD([torch.ones(1, dtype=torch.float64, requires_grad=True)])
    loads, real = counted(monkeypatch, sycl.SyclCard, "load"), xpu.in_turn

    def in_turn(operation):
        result = real(operation)
        assert getattr(result, "dtype", None) != torch.float64, operation
        return result

    monkeypatch.setattr(xpu, "in_turn", in_turn)
    for kind in (clopt.torch.Prodigy, clopt.torch.Muon):
        weight = torch.ones(4, 8, requires_grad=True)
        optimizer = kind([weight], max_grad_norm=1, scaler=clopt.LossScaler(), ema_decay=0.5)
        loss = clopt.torch.linear_cross_entropy(torch.ones(2, 8), weight, torch.tensor([0, 1]))
        optimizer.scale_loss(loss).backward()
        clopt.torch.clip_grad_norm_(weight, 1)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        assert (optimizer.steps, optimizer.ema()[0].dtype) == (1, torch.float32)
    assert {FLOAT64 in capabilities(binary) for _, binary, _ in loads} == {False}


def test_no_spirv_needs_float64(every_program):
    compiler = Ocloc()
    for name, source, flags in every_program(VENDORS["intel"]):
        assert capabilities(compiler.compile(source, *flags)) & {KERNEL, FLOAT64} == {KERNEL}, name


def test_nvidias_assembler_takes_clangs_ptx(every_program, tmp_path):
    profile, compiler = replace(VENDORS["nvidia"], ptx=True), ByClang((9, 0))
    kinds = product((BFLOAT16, FLOAT16), ("gram", "polynomial", "multiply", "apply"))
    programs = every_program(profile) + [
        (kernel.name, source_of(kernel, profile), kernel.flags(profile))
        for kernel in (products._kernel(profile, *kind) for kind in kinds)
    ]
    for name, source, flags in programs:
        (tmp_path / "kernel.ptx").write_bytes(compiler.compile(source, *flags))
        ptxas = INSTALLED / "triton/backends/nvidia/bin/ptxas"
        log = run(ptxas, "-v", "-arch=sm_90", "kernel.ptx", cwd=tmp_path).stderr
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, name
