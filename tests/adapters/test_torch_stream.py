"""clopt.torch on a stream: it does not wait, it can be captured, and it shows what is true."""

import copy
import json
from contextlib import nullcontext

import pytest
import torch
from streams import stream  # noqa: F401
from support import FORMATS

import clopt
import clopt.torch

# ruff: noqa: F811

SHAPES = [(5, 37), (0,), (), (2051,)]
CLIPS = {"max_grad_norm": 1.0}


def make(stream, kind=clopt.torch.AdamW, dtype=torch.float32, **options):
    params = [torch.ones(shape, dtype=dtype, device=stream.device) for shape in SHAPES]
    return params, kind([p.requires_grad_() for p in params], **{"lr": 0.1} | options)


def gradients(params, step):
    """The third step's are not finite."""
    generator = torch.Generator().manual_seed(step)
    return [(torch.randn(p.shape, generator=generator) / (step != 2)).to(p) for p in params]


def step_with(params, optimizer, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer.step()


def go(params, optimizer, steps):
    for step in steps:
        step_with(params, optimizer, gradients(params, step))
    return params, optimizer


def assert_same(ours, theirs):
    states = [optimizer.state_dict()["state"] for _, optimizer in (ours, theirs)]
    torch.testing.assert_close(
        (ours[0], states[0]), (theirs[0], states[1]), rtol=0, atol=0, check_device=False
    )
    assert ours[1].steps == theirs[1].steps


def captured(stream, params, optimizer):
    """A function that takes a step by replaying a graph."""
    inputs = gradients(params, 0)
    replay = stream.capture(lambda: step_with(params, optimizer, inputs))

    def step(number):
        torch._foreach_copy_(inputs, gradients(params, number))
        replay()

    return step


def header_of(optimizer):
    return json.loads(optimizer.param_groups[0]["clopt"])


@pytest.mark.parametrize("tensor_rate", [False, True])
def test_a_steady_run_never_waits_and_follows_torch(stream, tensor_rate):
    lr = torch.tensor(0.1, device=stream.device) if tensor_rate else 0.1
    params, optimizer = make(stream, lr=lr, **CLIPS)
    wanted, peer = make(stream, torch.optim.AdamW, torch.float64)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in (optimizer, peer)]
    grads, results = [gradients(params, step) for step in range(12)], []
    step_with(params, optimizer, grads[0])
    schedulers[0].step()
    with stream.busy():
        for its_grads in grads[1:]:
            step_with(params, optimizer, its_grads)
            optimizer.zero_grad()
            params[0].requires_grad_(not params[0].requires_grad)
            results.append(optimizer.last_step)
            schedulers[0].step()
    for step, its_grads in enumerate(grads):
        for param, grad in zip(wanted, its_grads, strict=True):
            param.grad = None if step == 2 else grad.double()
        norm = torch.nn.utils.clip_grad_norm_(wanted, 1.0)
        peer.step()
        schedulers[1].step()
        if step:
            assert results[step - 1].skipped == (step == 2)
            assert step == 2 or results[step - 1].grad_norm == pytest.approx(norm.item())
    torch.testing.assert_close(params, [p.float() for p in wanted])
    assert optimizer.steps == 11


def test_scale_loss_follows_the_scale_without_a_wait(stream):
    scaler = clopt.LossScaler(4, growth_interval=1)
    params, optimizer = make(stream, clopt.torch.SGD, torch.float16, lr=1.0, scaler=scaler)

    def iteration():
        optimizer.zero_grad()
        optimizer.scale_loss(params[2] * 2).backward()
        optimizer.step()

    iteration()
    with stream.busy():
        iteration()
        iteration()
    assert (params[2].item(), params[2].grad.item(), scaler.scale) == (1 - 6, 32, 32)


@pytest.mark.parametrize("norm_type", [1, 2.0, "inf"])
def test_clip_grad_norm(stream, norm_type):
    results = []
    for clip in (clopt.torch.clip_grad_norm_, torch.nn.utils.clip_grad_norm_):
        params = make(stream)[0]
        for step in range(2):
            for param, grad in zip(params[:3], gradients(params, step), strict=False):
                param.grad = grad.t().contiguous().t() if grad.numel() else None
            ahead = step and stream.device == "cuda" and not results
            with stream.busy() if ahead else nullcontext():
                norm = clip(iter(params), 0.5, norm_type)
        results.append((norm, [param.grad for param in params]))
    torch.testing.assert_close(*results)
    params[2].grad = params[0].grad[0, 0]
    with pytest.raises(ValueError, match=r"grads\[0\] and grads\[2\] overlap"):
        clopt.torch.clip_grad_norm_(params, 1)
    assert clopt.torch.clip_grad_norm_(params[3], 1) == 0


def test_the_header_is_exact_once_the_state_is_read(stream):
    params, optimizer = go(*make(stream, scaler=clopt.LossScaler(8), seed=3), range(5))
    early_groups = [dict(group) for group in optimizer.param_groups]
    state = copy.deepcopy(list(optimizer.state.values()))
    assert header_of(optimizer).items() >= {"steps": 4, "seed": 3}.items()
    assert header_of(optimizer)["scaler"] == {"scale": 4, "good_steps": 2}

    twins, resumed = make(stream, scaler=clopt.LossScaler())
    resumed.param_groups[0].update(early_groups[0], params=twins)
    resumed.state.update(zip(twins, state, strict=True))
    with pytest.raises(clopt.CheckpointError, match="lack its loss scale"):
        resumed.step()
    resumed.param_groups[0]["clopt"] = optimizer.param_groups[0]["clopt"]
    assert (resumed.steps, header_of(resumed)["seed"]) == (4, 3)

    held = optimizer.state
    go(params, optimizer, [5, 2])
    for entry in held.values():
        entry.update({key: value.clone() for key, value in entry.items()})
    assert (optimizer.steps, header_of(optimizer)["scaler"]["scale"]) == (5, 2)


@pytest.mark.parametrize("name", ["float32", "bfloat16-24"])
def test_resumes_to_the_bit(stream, name):
    dtype, storage = FORMATS[name]

    def fresh():
        return make(stream, dtype=getattr(torch, dtype), scaler=clopt.LossScaler(4), **storage)

    first, (params, resumed) = go(*fresh(), range(4)), fresh()
    twin = copy.deepcopy(first)
    with torch.no_grad():
        torch._foreach_copy_(params, first[0])
    resumed.load_state_dict(first[1].state_dict())
    for run in (first, twin, (params, resumed)):
        go(*run, range(4, 7))
    assert_same(first, twin)
    assert_same(first, (params, resumed))


@pytest.mark.parametrize("warm_up", [0, 2])
def test_a_graph_is_the_same_steps(stream, warm_up):
    rate = torch.tensor(0.5, dtype=torch.float64, device=stream.device)
    ours = go(*make(stream, lr=rate, capturable=True, **CLIPS), range(warm_up))
    theirs = go(*make(stream, lr=0.5, **CLIPS), range(warm_up))
    replay = captured(stream, *ours)
    result = ours[1].last_step
    assert ours[1].steps == warm_up
    for step in range(warm_up, 8):
        rate.fill_(1 / (step + 3))
        theirs[1].param_groups[0]["lr"] = 1 / (step + 3)
        go(*theirs, [step])
        if step == 5:  # At other addresses, which must not become the graph's.
            go(*ours, [step])
        else:
            replay(step)
        assert result.skipped == (step == 2)
        assert step == 2 or result.grad_norm == theirs[1].last_step.grad_norm
    assert_same(ours, theirs)
    assert ours[1].steps == header_of(ours[1])["steps"] == 7


def test_a_graph_keeps_its_numbers_and_goes_on_after_a_load(stream):
    ours, theirs = go(*make(stream, capturable=True), [0]), go(*make(stream), [0])
    saved, replay = copy.deepcopy(ours[1].state_dict()), captured(stream, *ours)
    for run in (ours, theirs):
        run[1].param_groups[0]["lr"] = 0.7
        go(*run, [1])[1].load_state_dict(saved)
    replay(3)
    assert_same(ours, go(*theirs, [3]))
    assert ours[1].steps == 2


def test_a_graph_follows_its_rate_and_its_checkpoints_stay_whole(stream):
    rate = torch.tensor(1.0, device=stream.device)
    ours = params, optimizer = go(*make(stream, lr=rate, capturable=True), [0])
    early, replay = copy.deepcopy(optimizer.state_dict()), captured(stream, *ours)
    replay(1)
    wanted = copy.deepcopy(kept := optimizer.state_dict())
    replay(3)
    rate.fill_(5)
    optimizer.load_state_dict(early)
    torch.testing.assert_close(kept["state"], wanted["state"], rtol=0, atol=0)
    assert (optimizer.param_groups[0]["lr"] is rate, rate.item()) == (True, 1)
    before = params[3].clone()
    rate.zero_()
    replay(4)
    assert (params[3].equal(before), optimizer.steps) == (True, 2)


@pytest.mark.parametrize("change", ["seed", "format", "address", "group"])
def test_a_change_that_a_graph_cannot_follow_warns(stream, change):
    ours = params, optimizer = go(*make(stream, capturable=True), [0])
    replay = captured(stream, *ours)
    with pytest.warns(RuntimeWarning, match="capture it again"):
        if change == "seed":
            optimizer.load_state_dict(go(*make(stream, seed=1), [0])[1].state_dict())
        elif change == "format":
            optimizer.param_groups[0]["state_dtype"] = "bfloat16"
        elif change == "address":
            params[0].data = params[0].data.clone()
        else:
            optimizer.state.pop(optimizer.param_groups[0]["params"].pop(0))
        optimizer.step()
    before = params[3].clone()
    replay(1)  # All that it uses is still there.
    assert (params[3] != before).all()
    assert params[3].isfinite().all()
    with pytest.raises(clopt.Error, match="was replayed after"):
        optimizer.state_dict()


def test_groups_that_were_copied_before_the_step_had_run_do_not_load(stream):
    params = [torch.ones(4, device=stream.device, requires_grad=True)]
    optimizer = clopt.torch.Prodigy(params)
    for _ in range(3):
        params[0].grad = params[0].detach().clone()
        optimizer.step()
    groups = [group | {"params": [0]} for group in optimizer.param_groups]
    saved = {"param_groups": groups, "state": {0: optimizer.state[params[0]]}}
    with pytest.raises(clopt.CheckpointError, match=r"state per optimizer.*state_dict"):
        clopt.torch.Prodigy(params).load_state_dict(saved)


def test_a_graph_cannot_freeze_the_loss_scale(stream):
    make(stream, scaler=(scaler := clopt.LossScaler()), capturable=True)
    with pytest.raises(clopt.Error, match="scale_loss"):
        stream.capture(lambda: scaler.scale)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_cannot_be_captured(stream, tmp_path):
    (tmp_path / "halved.cl.j2").write_text("p = p - half_rate * g;")

    class Halved(clopt.Optimizer):
        template = tmp_path / "halved.cl.j2"
        hyperparameters = {"lr": clopt.Hyper(1)}

        @staticmethod
        def constants(options):
            return {"half_rate": options["lr"] / 2}

    with pytest.raises(RuntimeError, match="capturable=True"):
        captured(stream, *make(stream))
    with pytest.raises(ValueError, match="schedule"):
        captured(stream, *make(stream, lr=clopt.schedules.cosine(1, 9), capturable=True))
    with pytest.raises(clopt.Error, match="only a step"):
        stream.capture(go(*make(stream, clopt.torch.ScheduleFreeAdamW), [0])[1].eval)
    rate = torch.tensor(1.0, device=stream.device)
    params, optimizer = make(stream, clopt.torch.adapt(Halved), lr=rate, capturable=True)
    with pytest.raises(ValueError, match="derives numbers from lr"):
        captured(stream, params, optimizer)
    rate.fill_(4)
    step_with(params, optimizer, [torch.ones_like(p) for p in params])
    assert (params[2].item(), optimizer.steps) == (-1, 1)


def test_a_rate_goes_from_a_tensor_to_a_number_and_back(stream):
    params, optimizer = make(stream, clopt.torch.SGD, lr=1.0)
    on_device = torch.tensor([8.0], device=stream.device)
    for lr in (1.0, on_device, 1.0, on_device * 2, torch.tensor(32.0)):
        optimizer.param_groups[0]["lr"] = lr
        step_with(params, optimizer, [torch.ones_like(p) for p in params])
    assert params[2].item() == 1 - 58


def test_views_of_a_flat_buffer_are_stepped_where_they_are(stream):
    flat, grads = torch.zeros(40, device=stream.device), torch.arange(40.0, device=stream.device)
    params = [flat[1:8], flat[8:38].view(5, 6)]
    optimizer = clopt.torch.SGD(params, 1.0)
    step_with(params, optimizer, [grads[1:8], grads[8:38].view(5, 6)])
    assert flat.tolist() == [0, *range(-1, -38, -1), 0, 0]
    params[0].data = (other := torch.zeros(9, device=stream.device))[2:]
    optimizer.step()
    assert other.tolist() == [0, 0, *range(-1, -8, -1)]


def test_a_weight_that_thaws_and_a_group_that_is_added(stream):
    results = []
    for kind in (clopt.torch.AdamW, torch.optim.AdamW):
        params = [
            torch.ones(s, device=stream.device, requires_grad=k == 0) for k, s in enumerate(SHAPES)
        ]
        optimizer = go(params[:1], kind(params[:3], 0.1), [0])[1]
        optimizer.add_param_group({"params": params[3:], "lr": 0.5})
        results.append(go(params, optimizer, [1, 3])[0])
    torch.testing.assert_close(*results)
