"""What is missing or fails is named with its remedy, and changes nothing."""

import sys

import machines
import pytest
import torch
from support import own_rule

import clopt
import clopt.torch
from clopt._devices.cards import ocloc, sycl


def assert_refused(reason):
    with pytest.raises(ValueError, match=rf"(?s)params\[0\].*{reason}.*offload=True"):
        clopt.torch.SGD([torch.ones(3, requires_grad=True)])


@pytest.mark.parametrize(
    ("library", "name"), [("amdhip64", "HIP"), ("amd_comgr", "AMD's compiler")]
)
def test_a_missing_library_of_rocm(rocm, monkeypatch, library, name):
    real = machines.ctypes.CDLL

    def load(path, **options):
        return real(f"/nowhere/{path}" if library in str(path) else path, **options)

    rocm.libraries[library] = []
    monkeypatch.setattr(machines.ctypes, "CDLL", load)
    assert_refused(f"{name} was not found; install a build of torch for ROCm.*lib{library}")


def test_an_unknown_architecture(rocm):
    rocm.architecture = "gfx9999"
    assert_refused("does not know the architecture gfx9999; install")


def test_the_real_hip_with_no_such_card(rocm, monkeypatch):
    rocm.libraries["amdhip64"] = [machines.HIP.resolve()]  # The stand-in has the link's name.
    monkeypatch.setattr(machines, "CARD", 99)
    assert_refused("hipError(No|Invalid)Device")


def test_no_dpctl(xpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "dpctl", None)
    assert_refused("dpctl could not be imported.*extra xpu")


def test_no_ocloc(xpu, monkeypatch):
    monkeypatch.setattr(ocloc, "library_names", lambda: ["libnonesuch.so"])
    assert_refused("libocloc did not run.*libnonesuch.*intel-ocloc")


def test_a_mistake_in_a_rule_is_traced_to_its_line(machine, tmp_path):
    rule = own_rule(tmp_path, "p = p - lr * g;\np = p * nonesuch(g, g);\n")
    with pytest.raises(clopt.BuildError, match=r"own\.cl\.j2:2: .*nonesuch"):
        clopt.torch.adapt(rule)([torch.ones(3, requires_grad=True)])


def test_a_rule_has_opencls_constants(machine, tmp_path):
    rule = own_rule(tmp_path, "p = p * M_PI_F + g * (FLT_EPSILON * (scalar)SHRT_MIN + 0.5);")
    (weight := torch.ones(1, requires_grad=True)).grad = torch.ones(1)
    clopt.torch.adapt(rule)([weight]).step()
    assert weight.item() == pytest.approx(torch.pi - 2**-8 + 0.5)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 10}], ids=["plain", "clipping"])
def test_a_failed_launch_changes_nothing(machine, monkeypatch, options):
    failing = machine.hip.failing if isinstance(machine, machines.Rocm) else set()
    real = sycl.interface

    def interface():
        submit = (functions := real())["Queue_SubmitNDRange"]
        return functions | {"Queue_SubmitNDRange": lambda *a: None if failing else submit(*a)}

    monkeypatch.setattr(sycl, "interface", interface)
    (weight := torch.zeros(3, requires_grad=True)).grad = torch.ones(3)
    (optimizer := clopt.torch.SGD([weight], 1, momentum=0.5, **options)).step()
    failing.add("hipModuleLaunchKernel")
    with pytest.raises(clopt.DeviceError, match=r"could not be launched.*offload=True"):
        optimizer.step()
    entry = optimizer.state[weight]
    assert (weight[0], entry["momentum_buffer"][0], entry["step"], optimizer.steps) == (-1, 1, 1, 1)
    failing.clear()
    optimizer.step()
    assert weight.tolist() == [-2.5] * 3
    assert isinstance(machine, machines.Xpu) or not machine.hip.last_error
