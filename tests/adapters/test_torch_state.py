"""What a torch optimizer's checkpoint says is what is live, whatever was done to it."""

import copy

import numpy as np
import pyopencl as cl
import pytest
import torch
from support import THREE_BYTES
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import clopt
import clopt.torch


def make(kind=clopt.torch.AdamW, count=2, **options):
    params = [torch.ones(2, 2, requires_grad=True) for _ in range(count)]
    return params, kind(params, **{"lr": 0.1} | options)


def go(optimizer, steps=1):
    for _ in range(steps):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.arange(4.0).view(2, 2) + 1 if param.requires_grad else None
        optimizer.step()
    return optimizer


def test_steps_taken_by_torch_in_between_count():
    (_, ours), (_, theirs) = make(), make(torch.optim.AdamW)
    theirs.load_state_dict(copy.deepcopy(go(ours, 3).state_dict()))
    ours.load_state_dict(go(theirs, 5).state_dict())
    assert ours.steps == 8


def test_the_header_in_the_groups_is_not_inherited_and_cannot_rewind():
    _, old = make(clopt.torch.ScheduleFreeAdamW, seed=3)
    early = dict(go(old, 1).param_groups[0])
    go(old, 2).eval()
    new = clopt.torch.ScheduleFreeAdamW([dict(group) for group in old.param_groups])
    assert go(new).steps == 1
    assert '"seed": 0' in new.state_dict()["param_groups"][0]["clopt"]
    old.param_groups[0].update(early)
    assert '"steps": 3' in old.state_dict()["param_groups"][0]["clopt"]
    old.param_groups[0].update(early)
    assert (copy.deepcopy(old).steps, old.steps) == (3, 3)


def test_the_core_loads_an_adapters_dict_whole():
    params, adapted = make(clopt.torch.ScheduleFreeAdamW, seed=3, scaler=clopt.LossScaler(8))
    go(adapted, 2).eval()
    core = clopt.ScheduleFreeAdamW([p.detach().numpy() for p in params], scaler=clopt.LossScaler())
    core.load_state_dict(adapted.state_dict())
    about = core.state_dict()["clopt"]
    assert (about["training"], about["seed"], about["steps"]) == (False, 3, 2)
    assert about["scaler"] == {"scale": 8, "good_steps": 2}


def test_keys_that_became_strings_load_and_others_are_refused():
    saved, (_, optimizer) = go(make()[1], 2).state_dict(), make()
    wanted = saved["state"]
    optimizer.load_state_dict(saved | {"state": {str(k): v for k, v in wanted.items()} | {"n": 5}})
    assert optimizer.state.pop("n") == 5
    torch.testing.assert_close(optimizer.state_dict()["state"], wanted, rtol=0, atol=0)
    with pytest.raises(clopt.CheckpointError, match="tensor weight, which no group has"):
        optimizer.load_state_dict(saved | {"state": {"weight": wanted[0]}})


@pytest.mark.parametrize("spoil", [lambda t: t.to("meta"), torch.Tensor.to_sparse, lambda t: "x"])
def test_state_that_cannot_be_read_is_refused(spoil):
    saved, (_, optimizer) = go(make(lr=0.7)[1]).state_dict(), make()
    saved["state"][1]["exp_avg"] = spoil(saved["state"][1]["exp_avg"])
    with pytest.raises(clopt.CheckpointError, match=r"exp_avg of params\[1\]"):
        optimizer.load_state_dict(saved)
    assert (optimizer.param_groups[0]["lr"], optimizer.state, optimizer.steps) == (0.1, {}, 0)


def test_a_hook_may_edit_the_dict_in_place():
    saved, (_, optimizer) = go(make()[1]).state_dict(), make()
    optimizer.register_load_state_dict_pre_hook(lambda _, given: given.update(state={}))
    optimizer.load_state_dict(saved)
    assert (len(optimizer.state), len(saved["state"])) == (0, 2)


def test_a_state_dict_that_is_kept_stays_live_as_torchs_does():
    kept = []
    for kind in (clopt.torch.AdamW, torch.optim.AdamW):
        kept.append((optimizer := go(make(kind)[1])).state_dict())
        go(optimizer, 9)
    torch.testing.assert_close(kept[0]["state"], kept[1]["state"])
    (resumed := make()[1]).load_state_dict(kept[0])
    assert resumed.steps == 10


def test_an_edited_format_is_saved_before_the_next_step():
    optimizer = go(make()[1])
    optimizer.param_groups[0]["state_dtype"] = "bfloat16"
    saved = optimizer.state_dict()["state"][0]["exp_avg"]
    torch.testing.assert_close(saved, (0.1 * torch.arange(1.0, 5).view(2, 2)).bfloat16())


def test_options_that_would_not_load_are_not_saved():
    core = clopt.AdamW([np.ones(4, np.float32)])
    for optimizer in (go(make()[1]), core):
        optimizer.param_groups[0].update(lr=-1e-9, betas=(2, 0.9))
        with pytest.raises(ValueError, match="betas"):
            optimizer.state_dict()


def test_thawing_or_adding_a_weight_leaves_the_other_state_where_it_is():
    params = [torch.ones(2, 2, requires_grad=k != 1) for k in range(3)]
    optimizer = go(clopt.torch.AdamW(params))
    before = [dict(optimizer.state[params[k]]) for k in (0, 2)]
    params[1].requires_grad_()
    optimizer.add_param_group({"params": [torch.ones(2, 2, requires_grad=True)]})
    go(optimizer)
    for k, entry in zip((0, 2), before, strict=True):
        assert all(optimizer.state[params[k]][key] is tensor for key, tensor in entry.items())
    assert [int(entry["step"]) for entry in optimizer.state.values()] == [2, 2, 1, 1]


def test_a_group_that_is_refused_leaves_no_trace():
    params, optimizer = make()
    with pytest.raises(ValueError, match="overlap"):
        optimizer.add_param_group({"params": [params[0].detach()[0].requires_grad_()]})
    optimizer.add_param_group({"params": [torch.ones(2, 2, requires_grad=True)]})
    assert len(go(optimizer).state) == 3


def test_a_run_whose_rate_ended_below_zero_saves_and_loads():
    _, optimizer = make()
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, anneal_strategy="linear")
    for _ in range(10):
        go(optimizer)
        scheduler.step()
    assert (rate := optimizer.param_groups[0]["lr"]) < 0
    for portable in (False, True):
        (resumed := make()[1]).load_state_dict(copy.deepcopy(optimizer).state_dict(portable))
        assert (resumed.steps, resumed.param_groups[0]["lr"]) == (10, rate)
    with pytest.raises(ValueError, match="lr must be"):
        go(resumed)
    with pytest.raises(ValueError, match="lr must be"):
        make(lr=-1.0)


def test_tensors_that_change_at_the_same_address_are_followed():
    results = []
    for kind in (clopt.torch.AdamW, torch.optim.AdamW):
        (first, second), optimizer = make(kind)
        go(optimizer, 2)
        first.data = first.data.t()
        optimizer.state[second]["exp_avg"].data = optimizer.state[second]["exp_avg"].t()
        results.append((first, second, go(optimizer).state_dict()["state"]))
    torch.testing.assert_close(*results)

    optimizer = clopt.torch.SGD([p := torch.ones(2, dtype=torch.float16)], 1.0, master_bits=16)
    for dtype, value in ((torch.float16, 0.5), (torch.bfloat16, 2**-15 - 0.5)):
        p.grad = None
        p.data = p.data.view(dtype)
        p.grad = torch.full_like(p, 0.5)
        optimizer.step()
        assert p.tolist() == [pytest.approx(value, rel=0.01)] * 2


def test_a_shape_that_the_state_cannot_follow_is_refused_until_the_state_is_fitted():
    (p, _), optimizer = make()
    go(optimizer).zero_grad()
    p.data, before = p.data.view(4), p.flatten().tolist()
    p.grad = torch.ones(4)
    with pytest.raises(ValueError, match=r"params\[0\] has changed its shape"):
        optimizer.step()
    assert p.tolist() == before
    del optimizer.state[p]
    optimizer.step()
    assert (optimizer.state[p]["exp_avg"].shape, optimizer.steps) == ((4,), 2)
    optimizer.state[p]["exp_avg"].data = optimizer.state[p]["exp_avg"].view(torch.int32)
    with pytest.raises(clopt.CheckpointError, match="int32"):
        optimizer.step()


def test_offload_plans_every_bucket_before_a_weight_moves(monkeypatch):
    def no_memory(*_, **__):
        raise cl.MemoryError(cl._cl._ErrorRecord("clCreateBuffer", -4, ""))

    monkeypatch.setattr("clopt.torch._backends.copied._LEAST_BUCKET", 1)
    real, failures = cl.Buffer, 0
    while True:  # Fail the first allocation of a step, then the second, and so on.
        monkeypatch.setattr(cl, "Buffer", real)
        params, optimizer = make(count=4, offload=True)
        calls = iter([real] * failures)
        monkeypatch.setattr(cl, "Buffer", lambda *a, c=calls, **k: next(c, no_memory)(*a, **k))
        try:
            go(optimizer)
            break
        except clopt.DeviceError:
            assert all((p == 1).all() for p in params)
            failures += 1
    assert failures > 12


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["dict", "distributed"])
def test_four_bits_resume_to_the_bit_and_follow_another_memory_order(tmp_path, way):
    def make(seed, layout=torch.channels_last):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(5, 7, 3).to(torch.bfloat16, memory_format=layout)
        return model, clopt.torch.AdamW(model.parameters(), 0.1, **THREE_BYTES, seed=seed)

    def train(model, optimizer):
        for _ in range(3):
            model(torch.arange(45.0).view(1, 5, 3, 3).sin().bfloat16()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(model.parameters())

    train(*(first := make(1)))
    second, third = make(2), make(2, torch.contiguous_format)
    checkpoint.save(get_optimizer_state_dict(*first), checkpoint_id=tmp_path)
    for model, optimizer in (second, third):
        if way == "dict":
            optimizer.load_state_dict(first[1].state_dict())
        else:
            checkpoint.load(
                saved := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path
            )
            set_optimizer_state_dict(model, optimizer, saved)
        model.load_state_dict(first[0].state_dict())
    wanted, got = (pair[1].state_dict(True)["state"][0]["exp_avg"] for pair in (first, third))
    assert 0 < (got - wanted).norm() < 0.25 * wanted.norm()
    torch.testing.assert_close(train(*second), train(*first), rtol=0, atol=0)


def test_a_state_dict_from_inference_mode_does_not_stop_the_steps():
    params, optimizer = make()
    go(optimizer)
    with torch.inference_mode():
        optimizer.load_state_dict(optimizer.state_dict())
        saved = optimizer.state_dict()
    go(optimizer)
    assert saved["state"][0]["step"] == optimizer.state[params[0]]["step"].add_(0) == 2


def test_a_refused_load_leaves_a_frozen_weight_frozen():
    go(saver := make(clopt.torch.Adam)[1])
    (saved := saver.state_dict())["state"][0]["exp_avg"] = torch.zeros(1)
    trained, frozen = (torch.zeros(2, 2, requires_grad=k == 0) for k in range(2))
    optimizer = clopt.torch.Adam([trained, frozen], missing_grad="error")
    before, trained.grad = optimizer.state_nbytes, torch.ones(2, 2)
    with pytest.raises(clopt.CheckpointError, match="shape"):
        optimizer.load_state_dict(saved)
    optimizer.step()
    assert (optimizer.state_nbytes, len(optimizer.state)) == (before, 1)


@pytest.mark.parametrize("portable", [False, True])
def test_a_users_own_dicts_and_keys_in_the_state_are_kept(portable):
    params, optimizer = make()
    go(optimizer)
    optimizer.state["notes"], optimizer.state[params[0]]["age"] = {"epoch": 3}, 5
    optimizer.load_state_dict(optimizer.state_dict(portable))
    assert (optimizer.state["notes"], optimizer.state[params[0]]["age"]) == ({"epoch": 3}, 5)


def test_state_beyond_the_largest_buffer_is_refused_at_once(impose):
    weight = torch.zeros(2**10 + 1, requires_grad=True)
    with pytest.raises(ValueError, match=r"params\[0\].*4096 bytes; split"):
        clopt.torch.Adam([weight], queue=impose(max_buffer=2**12))


@pytest.mark.parametrize("what", ["the state", "an entry"])
def test_a_dict_that_was_replaced_in_a_steady_run(what):
    (weight,), optimizer = make(clopt.torch.SGD, 1, lr=1, momentum=0.5)
    before = go(optimizer, 3) and weight.detach().clone()
    entry = {"momentum_buffer": -2 * weight.grad}  # It cancels the next gradient.
    if what == "the state":
        optimizer.state = {weight: entry}
    else:
        optimizer.state[weight] = entry
    go(optimizer)
    assert weight.equal(before)


def test_state_that_is_given_to_a_frozen_weight_is_taken_in():
    frozen = torch.ones(2, 2)
    optimizer = clopt.torch.SGD([torch.ones(2, 2, requires_grad=True), frozen], momentum=0.5)
    go(optimizer, 3).state[frozen] = {"momentum_buffer": torch.ones(2, 2)}
    assert go(optimizer).state_nbytes == 2 * frozen.nbytes


def test_offload_changes_the_weights_as_they_are_now():
    def run(offload):
        params, optimizer = make(clopt.torch.ScheduleFreeAdamW, offload=offload, ema_decay=0.5)
        go(optimizer, 3)
        params[0].detach().fill_(3)
        with optimizer.averaged():
            pass
        params[1].detach().fill_(5)
        optimizer.eval()
        return params

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
