"""Programs that work with torch's own optimizers, with the one line changed."""

import collections
import copy
import io
import warnings

import numpy as np
import pytest
import torch
from support import ROOT, python
from torch import nn

import clopt
import clopt.torch


def both(program):
    """Run it with each module of optimizers, and require the same of both."""
    results = []
    for module in (clopt.torch, torch.optim):
        torch.manual_seed(0)
        results.append(program(module))
    torch.testing.assert_close(*results)
    return results[0]


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SGD", (0.1, 0.9, 0, 0.1, True)),
        ("Adam", (0.1, (0.5, 0.9), 0.1, 0.2, True)),
        ("AdamW", (0.1, (0.5, 0.9), 0.1, 0.2)),
        ("RMSprop", (0.1, 0.5, 0.1, 0.2, 0.3, True, False, False, True)),
        ("Adagrad", (0.1, 0.5, 0.1, 0.2, 0.3)),
        ("Adadelta", (0.1, 0.5, 0.1, 0.2)),
        ("Adamax", (0.1, (0.5, 0.9), 0.1, 0.2)),
        ("NAdam", (0.1, (0.5, 0.9), 0.1, 0.2, 0.3, True)),
        ("RAdam", (0.1, (0.5, 0.9), 0.1, 0.2, True)),
        ("Rprop", (0.1, (0.3, 1.5), (0.05, 0.12))),
        ("ASGD", (0.1, 0.5, 0.6, 1, 0.2)),
        ("Adafactor", (0.1, -0.5, (0.01, 0.1), 2.0, 0.2)),
    ],
)
def test_positional_arguments(name, arguments):
    both(
        lambda m: train(model := nn.Linear(4, 3), getattr(m, name)(model.parameters(), *arguments))
    )


def test_torchs_own_matrix_of_options_and_errors():
    pytest.importorskip("expecttest")
    *others, sparse = map(
        int, python(ROOT / "tests" / "adapters" / "torch_matrix.py").stdout.split()
    )
    assert min(others) > 80 and sparse >= 20


def test_positional_arguments_that_do_not_fit():
    with pytest.raises(TypeError, match="two values for 'momentum'"):
        clopt.torch.SGD([torch.ones(1)], 0.1, 0.9, momentum=0.9)
    with pytest.raises(TypeError, match="only params, lr by position"):
        clopt.torch.Lion([torch.ones(1)], 0.1, (0.9, 0.99))


@pytest.mark.parametrize("whole", [True, False])
def test_torch_compile(whole):
    def program(module):
        torch.compiler.reset()
        model = nn.Linear(4, 3)
        optimizer = module.AdamW(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def iteration(x, step=optimizer.step):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            getattr(module, "clip_grad_norm_", nn.utils.clip_grad_norm_)(model.parameters(), 0.1)
            step()

        if whole:
            run = torch.compile(iteration, backend="eager")
        else:
            compiled = torch.compile(lambda: optimizer.step(), backend="eager")
            run = lambda x: iteration(x, compiled)  # noqa: E731
        for _ in range(4):
            run(torch.randn(5, 4))
            scheduler.step()
        return list(model.parameters()), [entry["exp_avg"] for entry in optimizer.state.values()]

    both(program)


def test_lazy_and_meta_weights_that_are_filled_in():
    def program(module):
        with torch.device("meta"):
            last = nn.Linear(3, 2, bias=False)
        model = nn.Sequential(nn.LazyLinear(3), last)
        optimizer = module.AdamW(model.parameters(), 0.1)
        optimizer.max_grad_norm = 1e9
        assert (optimizer.state_dict()["state"], optimizer.max_grad_norm) == ({}, 1e9)
        torch.utils.swap_tensors(last.weight, nn.Parameter(torch.randn(2, 3)))
        return train(model, optimizer)

    both(program)
    with pytest.raises(ValueError, match="betas"):
        clopt.torch.AdamW(nn.LazyLinear(3).parameters(), betas=(2, 0.9))


def test_options_of_a_users_own_types():
    options = {"betas": collections.UserList([np.float32(0.5), 0.9]), "eps": np.float64(0.1)}
    model = nn.Linear(4, 3)
    groups = [{"params": model.weight, "weight_decay": np.int64(0)}, {"params": model.bias}]
    optimizer = clopt.torch.AdamW(groups, **options, state_dtype=np.int8, fused=True)
    optimizer.param_groups[1]["lr"] = np.cos(0.5)
    train(model, optimizer)
    assert optimizer.param_groups[0].items() >= {"betas": (0.5, 0.9), "fused": True}.items()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    with pytest.raises(ValueError, match="groups"):
        clopt.torch.AdamW(model.parameters()).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="lr must have one element"):
        clopt.torch.AdamW(model.parameters(), torch.ones(2))


@pytest.mark.parametrize("name", ["CosineAnnealingLR", "ExponentialLR", "LinearLR"])
def test_a_clopt_schedule_under_a_torch_scheduler(name):
    model = nn.Linear(4, 3)
    optimizer = clopt.torch.SGD(model.parameters(), clopt.schedules.cosine(0.1, 9))
    with pytest.raises(TypeError, match="use one or the other"):
        scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, 1)
        train(model, optimizer)
        scheduler.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_grad_scaler(dtype):
    optimizer = clopt.torch.SGD([p := torch.zeros(1, dtype=dtype, requires_grad=True)], 1.0)
    scaler, skipped = torch.amp.GradScaler("cpu", 8), []
    for slope in (1, torch.inf, 2):
        optimizer.zero_grad()
        scaler.scale(p.float().sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
        skipped.append(optimizer.last_step.skipped)
    assert (skipped, p.item()) == ([False, True, False], -3)
    assert p.grad == (2 if dtype == torch.float32 else 8)


def test_a_frozen_float16_weight_leaves_unscaling_to_grad_scaler():
    p = torch.zeros(1, requires_grad=True)
    optimizer, scaler = clopt.torch.SGD([p, torch.zeros(1).half()]), torch.amp.GradScaler("cpu")
    scaler.scale(p.sum()).backward()
    scaler.step(optimizer)
    assert p.grad == 1


def test_options_that_are_edited_in_place():
    lr, etas = np.array(1.0), [0.5, 1.2]
    optimizer = clopt.torch.Rprop([p := torch.zeros(1)], lr, etas)
    lr[...], etas[1], p.grad = 2, 3, torch.ones(1)
    optimizer.step()
    optimizer.step()
    assert p == -(2 + 6)


def accelerated(optimizer, **options):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    Accelerator(cpu=True)
    return AcceleratedOptimizer(optimizer, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_accelerate_sees_a_skipped_step(dtype):
    scaler, p = torch.amp.GradScaler("cpu", 8), torch.zeros(1, dtype=dtype, requires_grad=True)
    optimizer, skipped = accelerated(clopt.torch.SGD([p], 1.0), scaler=scaler), []
    for slope in (torch.inf, 1, torch.nan, 2):
        optimizer.zero_grad()
        scaler.scale(p.float().sum() * slope).backward()
        optimizer.step()
        skipped.append(optimizer.step_was_skipped)
    assert (skipped, p.item()) == ([True, False, True, False], -3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_steps_that_grad_scaler_skips_count_towards_a_stall(dtype):
    optimizer = clopt.torch.SGD([p := torch.zeros(1, dtype=dtype, requires_grad=True)])
    scaler = torch.amp.GradScaler("cpu", 8, backoff_factor=0.99)

    def run(slopes):
        for slope in slopes:
            optimizer.zero_grad()
            scaler.scale(p.float().sum() * slope).backward()
            scaler.step(optimizer)
            scaler.update()

    with warnings.catch_warnings(action="error"):
        run([*[torch.nan] * 49, 1, *[torch.nan] * 49])
    with pytest.warns(RuntimeWarning, match="50 steps in a row") as caught:
        run([torch.nan] * 20)
    assert len(caught) == 1


def test_clipping_to_zero():
    def program(module):
        (p := torch.zeros(2)).grad = torch.tensor([3.0, 4.0])
        return getattr(module, "clip_grad_norm_", nn.utils.clip_grad_norm_)(p, 0), p.grad

    assert both(program)[0] == 5


def test_a_lazy_module_that_runs_late_or_never():
    def program(module):
        model, late, unused = nn.Linear(4, 3), nn.LazyLinear(2), nn.LazyLinear(2)
        optimizer = module.AdamW([*model.parameters(), *unused.parameters()], 0.1)
        train(model, optimizer)
        optimizer.add_param_group({"params": late.parameters()})
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer)
        return train(nn.Sequential(model, late), optimizer)

    both(program)
    train(model := nn.Linear(4, 3), optimizer := clopt.torch.AdamW(model.parameters()))
    with pytest.raises(ValueError, match=r"params\[0\] is lazy"):
        clopt.torch.AdamW(nn.LazyLinear(3).parameters()).load_state_dict(optimizer.state_dict())


SCHEDULERS = {
    "OneCycleLR": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, 9),
    "CyclicLR": lambda optimizer: torch.optim.lr_scheduler.CyclicLR(optimizer, 0.5, 1.0),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_may_not_overwrite_a_schedule(name):
    optimizer = clopt.torch.SGD([p := torch.zeros(1)], lambda step: 1e-4)
    with pytest.raises(TypeError, match="use one or the other"):
        SCHEDULERS[name](optimizer)
    assert optimizer.lr == 1e-4
    optimizer.lr = 0.1
    scheduler, p.grad = SCHEDULERS[name](optimizer), torch.ones(1)
    optimizer.step()
    assert -p.item() == pytest.approx(scheduler.get_last_lr()[0])
    optimizer.lr, before = lambda step: 1e-4, p.item()
    scheduler.step()
    with pytest.raises(TypeError, match="use one or the other"):
        optimizer.step()
    assert p.item() == before


def test_a_scheduler_on_a_wrapper_may_not_either():
    optimizer = accelerated(clopt.torch.SGD([p := torch.zeros(1)], lambda step: 1e-4))
    SCHEDULERS["OneCycleLR"](optimizer)
    p.grad = torch.ones(1)
    with pytest.raises(TypeError, match="use one or the other"):
        optimizer.step()


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("way", [copy.copy, copy.deepcopy, through_a_file])
@pytest.mark.parametrize("state_dtype", ["int8", "int4", "float16"])
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("RMSprop", {})]
)
def test_torch_fails_on_codes_and_clopt_loads_them(name, options, state_dtype, way):
    def make(module, **more):
        return getattr(module, name)(model.parameters(), **options, **more)

    model = nn.Linear(4, 4)
    train(model, optimizer := make(clopt.torch, state_dtype=state_dtype))
    saved = way(optimizer.state_dict())
    (ours := make(clopt.torch, state_dtype=state_dtype)).load_state_dict(saved)
    torch.testing.assert_close(dict(ours.state), dict(optimizer.state), rtol=0, atol=0)
    (theirs := make(torch.optim)).load_state_dict(saved)
    with pytest.raises(RuntimeError, match=r"shape|size"):
        theirs.step()


def test_clipping_can_refuse_a_norm_that_is_not_finite():
    (p := torch.zeros(2)).grad = torch.tensor([1, torch.inf])
    with pytest.raises(RuntimeError, match="non-finite"):
        clopt.torch.clip_grad_norm_(p, 1, error_if_nonfinite=True, foreach=True)


def test_a_name_that_may_mean_two_optimizers_is_refused():
    program = """
import clopt.torch
class Lion(clopt.Adam): pass
assert clopt.torch.adapt(Lion) is not clopt.torch.adapt(clopt.Lion)
clopt.torch.Lion
"""
    assert "clopt.torch.Lion may mean" in python("-c", program, check=False).stderr


def test_caution_can_be_given_edited_and_loaded():
    def weight_after(prepare, **options):
        p = torch.zeros(2)
        prepare(optimizer := clopt.torch.Lion([p], 1.0, **options))
        for grad in ([100.0, 100.0], [-0.01, 1.0]):
            p.grad = torch.tensor(grad)
            optimizer.step()
        return p.tolist()

    saved = clopt.torch.Lion([torch.zeros(2)], 1.0, caution=True).state_dict()
    assert weight_after(lambda _: None) == [-2, -2]
    assert weight_after(lambda _: None, caution=True) == [-1, -3]
    assert weight_after(lambda each: each.param_groups[0].update(caution=True)) == [-1, -3]
    assert weight_after(lambda each: each.load_state_dict(saved)) == [-1, -3]
