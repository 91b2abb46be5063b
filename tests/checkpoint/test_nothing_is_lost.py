"""A load keeps all that was saved and goes on as the saver would have, or it fails."""

import copy

import numpy as np
import pytest
import torch
from support import bits, frozen, normal
from table import REFUSE_INT4
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import clopt
import clopt.torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHAPES = [(6, 8), (8,)]
WITH_MOMENTS = {"AdamW": {}, "SGD": {"momentum": 0.9}, "RMSprop": {}, "Muon": {}}


def gradients(step):
    return [a + b for a, b in zip(normal(SHAPES, 1), normal(SHAPES, 2 + step), strict=True)]


def core(name="AdamW", steps=3, **options):
    optimizer = getattr(clopt, name)(params := normal(SHAPES), **options)
    for step in range(steps):
        optimizer.step(gradients(step))
    return params, optimizer


def model_for(kind, steps=0, dtype=torch.float32, **options):
    shapes = SHAPES[:1] if kind.__name__ == "Muon" else SHAPES
    model = torch.nn.ParameterList(map(torch.tensor, normal(shapes))).to(dtype)
    return train(model, kind(model.parameters(), **options), range(steps))


def train(model, optimizer, steps):
    for step in steps:
        for param, grad in zip(model, gradients(step), strict=False):
            param.grad = torch.tensor(grad).to(param.dtype)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def through_files(saver, loader, folder, flat=False, partial=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    checkpoint.save(get_optimizer_state_dict(*saver, options=options), checkpoint_id=folder)
    target = get_optimizer_state_dict(*loader, options=options)
    planner = checkpoint.DefaultLoadPlanner(allow_partial_load=partial)
    checkpoint.load(target, checkpoint_id=folder, planner=planner)
    set_optimizer_state_dict(*loader, target, options=options)
    loader[0].load_state_dict(saver[0].state_dict())
    return loader


@pytest.mark.parametrize("portable", [False, True])
def test_an_average_goes_on_without_being_asked_for_again(portable):
    params, first = core(ema_decay=0.5)
    second = clopt.AdamW([param.copy() for param in params])
    second.load_state_dict(first.state_dict(portable))
    for optimizer in (first, second):
        optimizer.step(gradients(3))
    assert frozen(second.state_dict()["state"]) == frozen(first.state_dict()["state"])
    (other := core(ema_decay=0.9)[1]).load_state_dict(first.state_dict(portable))
    assert other.param_groups[0]["ema_decay"] == 0.9


def test_an_average_goes_on_in_torch_too():
    first, second = model_for(clopt.torch.AdamW, 3, ema_decay=0.5), model_for(clopt.torch.AdamW)
    for ours, theirs in zip(second, first, strict=True):
        ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(*(train(*each, [3])[1].ema() for each in (first, second)))


def test_an_average_that_cannot_go_on_is_refused(tmp_path):
    saved = core(ema_decay=0.5)[1].state_dict()
    del saved["param_groups"][0]["ema_decay"]
    with pytest.raises(clopt.CheckpointError, match="pass ema_decay"):
        core()[1].load_state_dict(saved)
    saver = model_for(clopt.torch.AdamW, 3, ema_decay=0.5)
    with pytest.raises(clopt.CheckpointError, match="pass ema_decay"):
        through_files(saver, model_for(clopt.torch.AdamW), tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "index", "state", "old_header"),
    [
        ("Muon", {}, 0, "momentum_buffer", False),
        ("Muon", {}, 0, "momentum_buffer", True),
        ("Muon", {}, 1, "exp_avg_sq", True),
        ("SGD", {"momentum": 0.9}, 0, "momentum_buffer", False),
        ("AdamW", {"amsgrad": True}, 0, "max_exp_avg_sq", False),
        ("RMSprop", {"centered": True}, 1, "grad_avg", False),
    ],
)
def test_an_entry_that_lacks_a_state_is_refused(name, options, index, state, old_header):
    saved, (_, optimizer) = core(name, **options)[1].state_dict(), core(name, 1, **options)
    del saved["state"][index][state]
    if old_header:
        saved["clopt"].pop("state_sets", None)
    with pytest.raises(clopt.CheckpointError, match=rf"params\[{index}\] lacks '{state}'"):
        optimizer.load_state_dict(saved)
    assert optimizer.steps == 1


@pytest.mark.parametrize("old_header", [False, True])
def test_a_state_that_has_not_begun_yet_is_not_missed(old_header):
    params, first = core("SGD")
    first.param_groups[0]["momentum"] = 0.9
    if (saved := first.state_dict()) and old_header:
        del saved["clopt"]["state_sets"]
    (second := clopt.SGD(copies := [param.copy() for param in params])).load_state_dict(saved)
    for optimizer in (first, second):
        optimizer.step(gradients(3))
    assert bits(copies[0]) == bits(params[0])


@pytest.mark.parametrize("state_dtype", ["float16", "int8", "int4"])
@pytest.mark.parametrize("name", WITH_MOMENTS)
def test_torch_fails_on_the_cores_codes(name, state_dtype):
    if state_dtype == "int4" and name in REFUSE_INT4:
        pytest.skip("it refuses int4")
    options = WITH_MOMENTS[name]
    count = 1 if name == "Muon" else 2
    optimizer = getattr(clopt, name)(normal(SHAPES[:count]), **options, state_dtype=state_dtype)
    optimizer.step(gradients(0)[:count])
    saved = optimizer.state_dict()
    for entry in saved["state"].values():
        entry.update({key: torch.from_numpy(a.astype(np.float32)) for key, a in entry.items()})
    model, peer = model_for(getattr(torch.optim, name), **options)
    peer.load_state_dict(saved)
    with pytest.raises(RuntimeError, match=r"shape|size"):
        train(model, peer, [1])


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("state_dtype", ["float16", "int8"])
@pytest.mark.parametrize("name", WITH_MOMENTS)
def test_torch_fails_on_a_distributed_checkpoints_codes(tmp_path, name, state_dtype, flat):
    options = WITH_MOMENTS[name]
    saver = model_for(getattr(clopt.torch, name), 3, **options, state_dtype=state_dtype)
    peer = model_for(getattr(torch.optim, name), **options)
    through_files(saver, peer, tmp_path, flat, partial=True)
    with pytest.raises(TypeError):
        train(*peer, [3])
    ours = model_for(getattr(clopt.torch, name), **options, state_dtype=state_dtype)
    through_files(saver, ours, tmp_path, flat)
    assert train(*ours, [3])[0][0].equal(train(*saver, [3])[0][0])


@pytest.mark.parametrize("name", [*WITH_MOMENTS, "Adam", "Adagrad", "Adafactor", "NAdam"])
def test_a_distributed_checkpoint_with_float32_state_loads_in_torch(tmp_path, name):
    options = {"lr": 0.01, **WITH_MOMENTS.get(name, {})}
    saver = model_for(getattr(clopt.torch, name), 3, **options)
    peer = through_files(saver, model_for(getattr(torch.optim, name), **options), tmp_path)
    got, wanted = (list(train(*each, [3, 4])[0]) for each in (peer, saver))
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3 if name == "Muon" else 1e-6)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_plain_state_dict_in_a_distributed_checkpoint(tmp_path, state_dtype):
    saver = model_for(clopt.torch.AdamW, 3, state_dtype=state_dtype)
    checkpoint.save(copy.deepcopy(saver[1].state_dict()), checkpoint_id=tmp_path)
    model, peer = model_for(torch.optim.AdamW, 1)
    checkpoint.load(target := peer.state_dict(), checkpoint_id=tmp_path)
    peer.load_state_dict(target)
    model.load_state_dict(saver[0].state_dict())
    if state_dtype:
        with pytest.raises(TypeError):
            train(model, peer, [3])
    else:
        torch.testing.assert_close(*(list(train(*each, [3])[0]) for each in (saver, (model, peer))))


@pytest.mark.parametrize(
    ("saved", "made", "message"),
    [
        ({"state_dtype": "int8"}, {}, "state_dtype='int8'"),
        ({"state_dtype": "float16"}, {"state_dtype": "int8"}, "state_dtype='float16'"),
        ({}, {"state_dtype": "int8"}, "state_dtype=None"),
        ({}, {"master_bits": 24}, "master_bits=32"),
        ({"amsgrad": True}, {}, "lacks 'max_exp_avg_sq'"),
    ],
)
def test_a_distributed_checkpoint_of_other_options_is_refused(tmp_path, saved, made, message):
    saver = model_for(clopt.torch.AdamW, 3, torch.bfloat16, **saved)
    loader = model_for(clopt.torch.AdamW, 0, torch.bfloat16, **made)
    with pytest.raises(clopt.CheckpointError, match=rf"{message}.*with which it was saved"):
        through_files(saver, loader, tmp_path, partial=True)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("name", "option"), [("AdamW", "caution"), ("Muon", "stacked")])
def test_a_distributed_checkpoint_brings_options_that_the_loader_lacks(
    tmp_path, name, option, flat
):
    kind = getattr(clopt.torch, name)
    loader = through_files(model_for(kind, 3, **{option: True}), model_for(kind), tmp_path, flat)
    assert loader[1].param_groups[0][option] is True


def goes_on_alike(saver, loader):
    for ours, theirs in zip(loader, saver, strict=True):
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for each in (saver, loader):
        getattr(each[1], "train", bool)()
        train(*each, range(4, 8))
    torch.testing.assert_close(list(loader[0]), list(saver[0]))
    assert loader[1].steps == 8


def test_prodigyopts_checkpoint():
    peer = pytest.importorskip("prodigyopt").Prodigy
    model, optimizer = saver = model_for(peer, d0=0.01, use_bias_correction=True)
    model[1].data.zero_()  # It then keeps a single 0 for p0.
    goes_on_alike(train(*saver, range(4)), loader := model_for(clopt.torch.Prodigy))
    assert loader[1].param_groups[0]["d"] == pytest.approx(optimizer.param_groups[0]["d"], 1e-5)
    assert loader[1].d > 0.02
    with pytest.raises(clopt.CheckpointError, match="slice_p"):
        loader[1].load_state_dict(model_for(peer, 1, slice_p=2)[1].state_dict())


@pytest.mark.parametrize("evaluating", [False, True])
def test_schedulefrees_checkpoint(evaluating):
    package = pytest.importorskip("schedulefree")
    saver = model_for(package.AdamWScheduleFree, lr=0.05, warmup_steps=6, weight_decay=0.1)
    saver[1].train()
    train(*saver, range(4))
    if evaluating:
        saver[1].eval()
    goes_on_alike(saver, loader := model_for(clopt.torch.ScheduleFreeAdamW))
    with pytest.raises(clopt.CheckpointError, match="r=1"):
        loader[1].load_state_dict(model_for(package.AdamWScheduleFree, r=1)[1].state_dict())
    with pytest.raises(clopt.CheckpointError, match="only AdamWScheduleFree"):
        loader[1].load_state_dict(model_for(package.RAdamScheduleFree)[1].state_dict())
