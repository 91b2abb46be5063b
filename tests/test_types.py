"""Type checkers see every optimizer with its keywords, and what the functions return."""

import ast
import json
import re
import sys
from importlib.util import find_spec

import pytest
import stubs
from support import ROOT, python

SCRIPT = """
from typing import assert_type
import numpy as np, pyopencl.array, torch
from tinygrad.tensor import Tensor
import clopt, clopt.tinygrad, clopt.torch

params = clopt.to_device({"w": np.zeros((2, 3), np.float32)})
assert_type(params, dict[str, pyopencl.array.Array])
assert_type(clopt.zeros_like([params["w"]]), list[pyopencl.array.Array])
assert_type(clopt.to_device(np.ones(3)), pyopencl.array.Array)
assert_type(clopt.cross_entropy(params["w"], [0, 1]).item(), float)
clopt.l1_loss(params["w"], params["w"], reduction="none").shape
clopt.l1_loss(params["w"], params["w"]).shape  # wrong

core = clopt.ScheduleFreeAdamW(params, clopt.schedules.cosine(0.1, 9), betas=(0.9, 0.99))
assert_type(core.step(params).skipped, bool)
assert_type(core.max_grad_norm, float | None)
core.eval()
clopt.AdamW(params, weight_decy=0.1)  # wrong
clopt.AdamW(params, amsgrad="yes")  # wrong
clopt.LARS(params)  # wrong
clopt.AdamW(params, state_dtype="int5")  # wrong
clopt.AdamW(params, state_dtype=np.float16)

model = torch.nn.Linear(2, 2)
optimizer = clopt.torch.SGD(model.parameters(), 0.1, 0.9, fused=True, max_grad_norm=1)
torch.optim.lr_scheduler.StepLR(optimizer, 3)
assert_type(optimizer.steps, int)
assert_type(clopt.torch.clip_grad_norm_(model.parameters(), 1), torch.Tensor)
clopt.torch.ScheduleFreeAdamW(model.parameters(), torch.tensor(0.1)).eval()
clopt.torch.AdamW(model.parameters(), weight_decy=0.1)  # wrong
clopt.torch.AdamW(model.parameters(), state_dtype=torch.bfloat16)
clopt.torch.AdamW(model.parameters(), state_dtype="int5")  # wrong
clopt.torch.AdamW(model.parameters()).eval()  # wrong

assert_type(clopt.tinygrad.AdamW([Tensor([1.0])], b1=0.5).lr, Tensor)
clopt.tinygrad.AdamW([Tensor([1.0])], b3=0.5)  # wrong
"""
WRONG = {k for k, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")}


def test_the_stubs_are_what_the_declarations_say():
    """If not, run `make stubs`."""
    for path, text in stubs.stubs().items():
        assert ast.dump(ast.parse(path.read_text())) == ast.dump(ast.parse(text)), path


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mypy"), reason="needs mypy")
def test_mypy(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    options = ["--strict", "--follow-imports=silent"]
    done = python(
        "-m",
        "mypy",
        *options,
        "script.py",
        cwd=tmp_path,
        check=False,
        MYPYPATH=ROOT,
        PYTHONPATH=None,
    )
    assert set(map(int, re.findall(r"script.py:(\d+): error", done.stdout))) == WRONG, done.stdout


@pytest.mark.skipif(not find_spec("pyright"), reason="needs pyright")
def test_pyright(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    options = ["--outputjson", "--pythonpath", sys.executable]
    done = python("-m", "pyright", *options, "script.py", cwd=tmp_path, check=False)
    errors = [d for d in json.loads(done.stdout)["generalDiagnostics"] if d["severity"] == "error"]
    assert {error["range"]["start"]["line"] + 1 for error in errors} == WRONG, errors
