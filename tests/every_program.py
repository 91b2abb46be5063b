"""A program from each template, for the compilers of other vendors."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import table
from support import FORMATS, THREE_BYTES, device, normal

import clopt
from clopt._dtypes import FLOAT32
from clopt._launch import cache, plan
from clopt._launch.kernel import source_of
from clopt._losses import heads
from clopt._losses.chain import chain
from clopt._ops import formats, norm
from clopt._ops.convert import convert
from clopt._optim.builtin.adam import SparseAdam
from clopt._optim.capture import Graphs
from clopt._programs.render import KERNELS
from clopt._tensors.shards import Cut, Shard
from clopt._tensors.view import View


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
    clopt.Muon(wide := [device(np.ones((256, 512)))]).step(clopt.zeros_like(wide))
    clopt.AdamW(params, caution=True).step(clopt.zeros_like(params))
    for dtype, storage in list(FORMATS.values())[2:]:
        params = [device(np.ones((4, 4)), dtype)]
        optimizer = clopt.AdamW(params, scaler=clopt.LossScaler(), ema_decay=0.5, **storage)
        optimizer.step([clopt.zeros_like(params[0]).T], zero_grads=True)
        clopt.AdamW(params, **storage).step(clopt.zeros_like(params))
    optimizer.ema()
    clopt.AdEMAMix(params, **THREE_BYTES).step(clopt.zeros_like(params))
    version_1 = next(each for each in formats.for_saved_state(2) if each.name == "uint4")
    planes = [np.zeros(1, plane.dtype) for plane in version_1.planes]
    convert(optimizer._params.device, 8, planes, version_1, formats.plain(FLOAT32))
    plan.planned(stream := optimizer._params.device, Graphs(stream).add_count)
    plan.planned(stream, lambda new: norm.add_finished_norms(new, [(View(), 0)], FLOAT32, [View()]))
    for storage in ({"max_grad_norm": 1, "ema_decay": 0.5}, THREE_BYTES, FORMATS["bfloat16-24"][1]):
        dtype = "bfloat16" if "state_dtype" in storage else "float32"
        rows = clopt.Rows(device([0, 0], "int64"), device(np.ones((2, 32)), dtype))
        lazy = clopt.AdamW([device(np.ones((2, 32)), dtype)], lazy=True, **storage)
        lazy.step([rows], zero_grads=True)
    rows = clopt.Rows(device([0], "int32"), device([1]))
    SparseAdam([device([1, 2])]).step([rows])
    sharded = clopt.Adafactor(matrix := [device(np.ones((4, 4)))])
    one_rank = Shard((4, 4), (Cut(-2, Mock()),), (), None, ())
    sharded._params.all[0] = replace(sharded._params.all[0], shard=one_rank)
    sharded.step(clopt.zeros_like(matrix))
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
    images = device(np.ones((2, 3, 16))).transpose((0, 2, 1))
    clopt.cross_entropy(images, np.zeros((2, 16), int), grad=images)
    for dtype in ("float32", "bfloat16"):
        x, by_row = device(np.ones((2, 16)), dtype), device([0, 0])
        arrays = {"logits": x, "targets": device([0, 0], "int64"), "grad": x}
        for beta in (0, 0.5, 1):
            heads.distillation_on(
                stream, 9, -1, 1, beta, "mean", **arrays, teacher=x.copy(), loss=device(0)
            )
        arrays |= {
            name: by_row.copy() for name in ("losses", "upstream", "entropy", "entropy_upstream")
        }
        heads.log_probs_on(stream, 9, -1, 1, 1, **arrays, top1=device([0, 0], "uint8"))


@pytest.fixture
def every_program(impose, monkeypatch):
    """For a profile, each program's kernel name, its source and the compiler's flags."""

    def every_program(profile):
        impose(profile := replace(profile, tensor_cores=False))
        found = {}

        def record(self, kernel, *_):
            source = source_of(kernel, profile)
            found[source.text] = kernel.name, source, kernel.flags(profile)

        monkeypatch.setattr(plan.Plan, "_add_launches", record)
        monkeypatch.setattr(cache, "_shared", cache._shared.__wrapped__)
        launch_everything()
        lines = [line for _, source, _ in found.values() for line in source._lines if line.origin]
        unused = set(KERNELS.rglob("*.j2")) - {Path(line.origin[0]) for line in lines}
        # The first two are no pass, and the rest leave no whole line of their own.
        assert {p.name.split(".")[0] for p in unused} <= {
            "probe",
            "opencl_base",
            "adamw",
            "decoupled_decay",
            "entry",
            "base",
            "cross_entropy_gpu" if profile.serial else "cross_entropy_cpu",
            *([] if profile.serial else ["cross_entropy_pixels"]),
            *(["portable", "quads"] if profile.serial else ["vector"]),
            *["tensor_cores", "ptx"],  # They have a test of their own.
        }
        return list(found.values())

    return every_program
