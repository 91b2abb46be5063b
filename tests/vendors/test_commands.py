"""`clopt devices`, `check` and `bench` on torch's cards, with no OpenCL driver."""

import json
from pathlib import Path

import pytest
from machines import Rocm
from support import python

from clopt._cli.main import main
from clopt._devices import choice, driver
from clopt._known_answers import FAMILIES


@pytest.fixture(autouse=True)
def no_opencl(monkeypatch):
    monkeypatch.setattr(driver, "devices", dict)
    for name in ("_default_queue", "_host_queue"):
        monkeypatch.setattr(choice, name, getattr(choice, name).__wrapped__)


def test_devices(machine, capsys):
    assert main(["devices"]) == 0
    out = capsys.readouterr().out
    assert "cpu:0  through torch" in out
    assert "comgr 2.8 of ROCm 6.3.42134 for gfx1100" in out or "for SPIR-V" in out


def test_devices_tells_why_a_card_does_not_work(rocm, capsys):
    rocm.architecture = "gfx9999"
    assert (main(["devices"]), main(["check"])) == (1, 1)
    assert capsys.readouterr().out.count("does not know the architecture gfx9999") == 2


def test_check(machine, capsys, monkeypatch):
    if isinstance(machine, Rocm):  # On the interpreter, all of them take four minutes.
        for name in FAMILIES.keys() - {"offsets and tails", "NumPy arrays", "pointwise losses"}:
            monkeypatch.delitem(FAMILIES, name)
    status, out = main(["check"]), capsys.readouterr().out
    assert (status, out.splitlines()[-1]) == (0, f"{len(FAMILIES) + 1} passed, 0 failed"), out


def test_bench(xpu, capsys):
    small = ["bench", "--shrink", "500", "--rounds", "1", "--json", "--only", "clipping"]
    assert main(small) == 0
    report = json.loads(capsys.readouterr().out)
    (row,) = report["results"]
    assert (row["workload"], "ocloc" in report["compiler"]) == (
        "clopt.torch AdamW with clipping",
        True,
    )
    assert min(row["ms"], row["peers_ms"]["torch fused"], report["copy_gb_per_s"]) > 0
    assert main([*small, "--device", "xpu:7"]) == 1
    assert "torch has no card xpu:7. Its cards: cpu:0" in capsys.readouterr().err


WITHOUT_DRIVERS = """
import pyopencl, pytest, torch, clopt.torch
from machines import Rocm

del pyopencl.get_platforms
with Rocm(pytest.MonkeyPatch()):
    logits = torch.zeros(1, 2, requires_grad=True)
    optimizer = clopt.torch.SGD([logits], 1)
    clopt.torch.cross_entropy(logits, torch.tensor([0])).backward()
    optimizer.step()
    print(logits.tolist())
"""


def test_rocm_needs_no_opencl_driver_and_no_program():
    tests = Path(__file__).parent.parent
    paths = ":".join(map(str, (tests.parent, tests, tests / "adapters", tests / "vendors")))
    done = python("-c", WITHOUT_DRIVERS, PYTHONPATH=paths, PATH="")
    assert (done.stdout.strip(), done.stderr) == ("[[0.5, -0.5]]", "")
