"""Rules that need more than their own tensor's elements, through the adapters."""

import copy

import numpy as np
import pytest
import torch
from streams import stream  # noqa: F401
from support import joined, normal
from tinygrad import Context, Tensor, TinyJit, nn

import clopt
import clopt.tinygrad
import clopt.torch
from clopt._tinygrad import drivers
from clopt.torch._backends import products

# ruff: noqa: F811

SHAPES = [(33, 70), (70, 33), (33, 70), (1, 9), (9,), (3, 9, 5)]
OPTIONS = {
    "Muon": {"lr": 0.05, "adjust_lr_fn": "original", "stacked": True},
    "Prodigy": {"d0": 1e-2},
}
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def gradients(step, shapes=SHAPES):
    return [a + b for a, b in zip(normal(shapes, 1), normal(shapes, 2 + step), strict=True)]


def start(kind, device="cpu", shapes=SHAPES, **options):
    params = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes]
    return params, kind(params, **options)


def go(params, optimizer, steps):
    for step in steps:
        for param, grad in zip(params, gradients(step, [p.shape for p in params]), strict=True):
            param.grad = torch.tensor(grad).to(param)
        optimizer.step()
    return joined(param.detach().cpu().numpy() for param in params)


def by_the_core(name, steps):
    optimizer = getattr(clopt, name)(params := [np.zeros(s, "f") for s in SHAPES], **OPTIONS[name])
    for step in range(steps):
        optimizer.step(gradients(step))
    return joined(params), getattr(optimizer, "d", 0)


def require_near(name, got, wanted):
    """Muon's products may be in bfloat16."""
    assert np.linalg.norm(got - wanted) < {"Muon": 0.03}.get(name, 1e-5) * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", OPTIONS)
def test_on_a_stream_without_waiting_in_a_graph_and_resumed(stream, name):
    kind, options = getattr(clopt.torch, name), OPTIONS[name] | {"capturable": True}
    params, optimizer = start(kind, stream.device, **options)
    require_near(name, go(params, optimizer, range(3)), by_the_core(name, 3)[0])
    copies, resumed = start(kind, stream.device, **options)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with torch.no_grad():
        torch._foreach_copy_(copies, params)
    with stream.busy():
        optimizer.step()
    go(copies, resumed, [2])
    replay = stream.capture(resumed.step)
    for _ in range(2):
        optimizer.step()
        replay()
    torch.testing.assert_close(copies, params, rtol=0, atol=0)
    assert getattr(resumed, "d", 0) == getattr(optimizer, "d", 0)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("offload", [False, True])
def test_torch_follows_the_core(name, offload):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    params, optimizer = start(getattr(clopt.torch, name), device, offload=offload, **OPTIONS[name])
    wanted, d = by_the_core(name, 5)
    with torch.autocast(device):
        require_near(name, go(params, optimizer, range(5)), wanted)
    assert getattr(optimizer, "d", 0) == pytest.approx(d, rel=1e-5)


@needs_torchs
@pytest.mark.parametrize("in_bfloat16", [False, True])
def test_muon_takes_over_from_torchs_and_hands_back(in_bfloat16, monkeypatch):
    monkeypatch.setattr(products, "_has_bfloat16", lambda _: in_bfloat16)
    options = {"shapes": SHAPES[:-2], "lr": 0.05, "momentum": 0.8}
    wanted = go(*start(torch.optim.Muon, **options), range(6))
    params, optimizer = start(torch.optim.Muon, **options)
    for steps, heir in (([0, 1], clopt.torch.Muon), ([2, 3], torch.optim.Muon)):
        go(params, optimizer, steps)
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), heir(params)
        optimizer.load_state_dict(saved)
    require_near("Muon", go(params, optimizer, [4, 5]), wanted)


@pytest.mark.parametrize("name", OPTIONS)
def test_under_tinygrads_jit_and_resumed(name):
    def run(params, optimizer, steps):
        @TinyJit
        def step(*grads):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            optimizer.step()

        for number in steps:
            step(*(Tensor(grad).realize() for grad in gradients(number)))

    drivers.offer(clopt.default_queue())
    with Context(DEV="CL", TRAINING=1):
        params, copies = ([Tensor(np.zeros(s, "f")) for s in SHAPES] for _ in range(2))
        first, second = (
            getattr(clopt.tinygrad, name)(p, **OPTIONS[name]) for p in (params, copies)
        )
        run(params, first, range(4))
        saved = {k: Tensor(v.numpy()) for k, v in nn.state.get_state_dict(first).items()}
        nn.state.load_state_dict(second, saved, verbose=False)
        run(copies, second, range(4, 6))
        wanted, d = by_the_core(name, 6)
        require_near(name, joined(p.numpy() for p in copies), wanted)
        assert getattr(second, "d", 0) == pytest.approx(d, rel=1e-5)


def test_a_frozen_matrix_takes_no_workspace_until_it_thaws():
    params, optimizer = start(clopt.torch.Muon, shapes=[(4, 4)])
    optimizer.add_param_group({"params": [large := torch.zeros(64, 64)]})
    go(params, optimizer, [0])
    assert len(optimizer._parts.stepper._updates.workspace.weights) == 1
    go([large.requires_grad_()], optimizer, [1])
    assert large.any()


def test_tinygrads_own_load_does_not_drop_state_that_was_added_later():
    drivers.offer(clopt.default_queue())
    with Context(DEV="CL", TRAINING=1):
        first, second = (clopt.tinygrad.SGD([Tensor([1.0, 2.0])]) for _ in range(2))
        first.param_groups[0]["momentum"] = 0.9
        first.params[0].grad = Tensor([1.0, 1.0])
        first.step()
        nn.state.load_state_dict(second, nn.state.get_state_dict(first), verbose=False)
        second.params[0].grad = Tensor([1.0, 1.0])
        with pytest.raises(clopt.CheckpointError, match=r"optimizer\.load\(\)"):
            second.step()
        assert second.steps == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_prodigy_refuses_weights_that_would_round_its_first_steps_away(dtype):
    def moved(**options):
        p = torch.ones(256, dtype=dtype, requires_grad=True)
        optimizer = clopt.torch.Prodigy([p], **options)
        for _ in range(40):
            p.grad = p.detach().clone()
            optimizer.step()
        return 1 - p.float().mean()

    with pytest.raises(ValueError, match=r"params\[0\].*stochastic_rounding=True"):
        moved(master_bits=16)
    assert min(moved(master_bits=24), moved(master_bits=16, stochastic_rounding=True)) > 0.01
    optimizer = clopt.torch.Prodigy([torch.ones(4, dtype=dtype, requires_grad=True)])
    optimizer.param_groups[0]["master_bits"] = 16
    with pytest.raises(ValueError, match="stochastic_rounding=True"):
        optimizer.step()


def test_trainers_find_prodigys_estimate_in_every_group(stream):
    params, optimizer = start(clopt.torch.Prodigy, stream.device, d0=1e-2, capturable=True)
    optimizer.add_param_group({"params": [torch.zeros(1, device=stream.device)]})
    logged = [optimizer.param_groups[1]["d"]]
    for step in range(5):
        go(params, optimizer, [step])
        logged.append(optimizer.param_groups[step % 2]["d"])
    assert logged == pytest.approx([by_the_core("Prodigy", k)[1] for k in range(6)], rel=1e-5)
    with stream.busy():
        optimizer.step()
        latest = optimizer.param_groups[0]["d"]
    assert latest * 1 == optimizer.d > logged[0]
    replay = stream.capture(optimizer.step)
    replay()
    assert optimizer.param_groups[0]["d"] == optimizer.d > latest


def test_an_edit_of_prodigys_estimate_takes_hold():
    params, optimizer = start(clopt.torch.Prodigy)
    go(params, optimizer, range(2))
    optimizer.param_groups[0]["d"] = 0.5
    (resumed := start(clopt.torch.Prodigy)[1]).load_state_dict(optimizer.state_dict())
    assert optimizer.d == resumed.d == resumed.param_groups[0]["d"] == 0.5


def test_a_gram_matrix_in_blocks_is_the_same(stream, monkeypatch):
    shapes = [(100, 41), (41, 100), (512, 256), (24, 70)]
    wanted = go(*start(clopt.torch.Muon, stream.device, shapes), [0])
    monkeypatch.setattr(products, "_LEAST_BLOCK", 8)
    got = go(*start(clopt.torch.Muon, stream.device, shapes), [0])
    assert np.linalg.norm(got - wanted) < np.linalg.norm(wanted) * (
        0.02 if stream.device == "cuda" else 1e-5
    )


def test_products_are_summed_in_float32_whatever_torch_allows(stream, monkeypatch, request):
    matmul, bmm, allowed = torch.backends.cuda.matmul, torch.bmm, []

    def noting(*arguments, **options):
        allowed.append(matmul.allow_fp16_accumulation)
        return bmm(*arguments, **options)

    request.addfinalizer(lambda: setattr(matmul, "allow_fp16_accumulation", False))
    matmul.allow_fp16_accumulation = True
    monkeypatch.setattr(torch, "bmm", noting)
    go(*start(clopt.torch.Muon, stream.device, [(8, 8)]), [0])
    assert set(allowed) == {False} and matmul.allow_fp16_accumulation
