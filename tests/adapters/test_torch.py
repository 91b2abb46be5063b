"""clopt.torch on CPU tensors, in place and through the staging that offloading uses."""

import copy
import io
import multiprocessing
import operator
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import table
import torch
from support import FORMATS, joined, python
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import clopt
import clopt.torch
from clopt._devices.choice import host_queue

SEVEN_BYTES = FORMATS["bfloat16-24"][1]


def make_model(dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(36, 5)
    return nn.Sequential(*layers).to(dtype, memory_format=torch.channels_last)


def loss_of(model, step):
    x = torch.randn(6, 3, 5, 5, generator=torch.Generator().manual_seed(step))
    return (model(x.to(model[0].weight.dtype)) - 1).square().mean()


def train(model, optimizer, steps=range(6), scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return flat(model)


def flat(model):
    return torch.cat([p.detach().flatten().float() for p in model.parameters()])


def pair(name="AdamW", offload=False, **options):
    """A model with clopt's optimizer, and its twin with torch's."""
    ours, theirs = make_model(), make_model()
    options = {"lr": 0.01} | options
    return (
        (ours, getattr(clopt.torch, name)(ours.parameters(), offload=offload, **options)),
        (theirs, getattr(torch.optim, name)(theirs.parameters(), **options)),
    )


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def test_importing_clopt_imports_no_framework():
    python(
        "-c", "import clopt, sys; assert not {'torch', 'tinygrad', 'mpi4py'} & sys.modules.keys()"
    )


@pytest.mark.parametrize("name", table.TABLE)
def test_every_optimizer_is_its_core(name):
    tensors, arrays = [torch.tensor(w) for w in table.weights()], table.weights()
    optimizer = getattr(clopt.torch, name)(tensors, **table.options_of(name))
    core = getattr(clopt, name)(arrays, **table.options_of(name), queue=host_queue())
    for step in range(4):
        core.step(grads := table.gradients(step))
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = None if grad is None else torch.tensor(grad)
        optimizer.step()
    assert isinstance(optimizer, torch.optim.Optimizer)
    margin = 0.01 * (name == "Muon")  # Its products are torch's, perhaps in bfloat16.
    got = joined(t.numpy() for t in tensors)
    np.testing.assert_allclose(got, joined(arrays), rtol=0, atol=margin)
    for tensor, entry in zip(tensors, core.state_dict()["state"].values(), strict=True):
        np.testing.assert_equal({k: v.numpy() for k, v in optimizer.state[tensor].items()}, entry)


@pytest.mark.parametrize("offload", [False, True])
def test_follows_torch_under_a_scheduler(offload):
    results = [
        train(model, optimizer, scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10))
        for model, optimizer in pair(offload=offload, foreach=False)
    ]
    torch.testing.assert_close(*results)


def test_on_a_device_with_memory_of_its_own(impose):
    _, (theirs, peer) = pair()
    model = make_model()
    optimizer = clopt.torch.AdamW(model.parameters(), 0.01, queue=impose(uses_host_memory=False))
    torch.testing.assert_close(train(model, optimizer), train(theirs, peer))
    torch.testing.assert_close(optimizer.state_dict()["state"], peer.state_dict()["state"])


class LateLink:
    """Offload's copies, each made only once something has waited for it."""

    def __init__(self, device):
        self.down, self.up = [], []

    def fetch(self, pairs):
        self.down.append(list(pairs))
        return SimpleNamespace(synchronize=partial(self.arrive, len(self.down)))

    def arrive(self, count):
        for pairs in self.down[:count]:
            while pairs:
                torch.Tensor.copy_(*pairs.pop())

    def send(self, pairs):
        self.up += pairs

    def join(self):
        while self.up:
            mirror, tensor = self.up.pop()
            tensor.copy_(mirror)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
def test_offloading_in_buckets_changes_nothing(monkeypatch, options):
    monkeypatch.setattr("clopt.torch._backends.copied._Link", LateLink)
    monkeypatch.setattr("clopt.torch._backends.copied._LEAST_BUCKET", 1)

    def run(offload):
        model = make_model(torch.bfloat16)
        schedule = clopt.schedules.linear(0.1, 10)
        optimizer = clopt.torch.AdamW(
            model.parameters(), schedule, offload=offload, **SEVEN_BYTES, **options
        )
        train(model, optimizer, range(3))
        model[0].bias.data.fill_(0.5)
        model[3].bias.requires_grad_(False)
        return train(model, optimizer, range(3, 6)).tolist(), optimizer.steps

    assert run(True) == run(False)


@pytest.mark.parametrize("offload", [False, True])
def test_a_skipped_step(offload):
    model = make_model()
    optimizer = clopt.torch.AdamW(model.parameters(), max_grad_norm=1, offload=offload)
    (loss_of(model, 0) * float("inf")).backward()
    optimizer.step()
    assert (optimizer.last_step.skipped, optimizer.steps, optimizer.state) == (True, 0, {})
    assert flat(model).equal(flat(make_model()))
    train(model, optimizer, [0])
    assert len(optimizer.state) == 4


@pytest.mark.parametrize("scaler", [None, 8])
def test_scale_loss(scaler):
    p = torch.zeros((), requires_grad=True)
    optimizer = clopt.torch.SGD([p], 1.0, scaler=scaler and clopt.LossScaler(scaler))
    optimizer.scale_loss(3 * p).backward()
    optimizer.step()
    assert (p.item(), p.grad.item()) == (-3, 3 * (scaler or 1))


def test_grad_scaler_and_closures():
    results = []
    for model, optimizer in pair("SGD", momentum=0.9):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (float("inf") if step in (0, 3) else 1)).backward()
            if step == 4:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := loss_of(model, 9)).backward()
            return loss

        results.append((optimizer.step(closure), flat(model), scaler.get_scale()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["float32", "bfloat16-24", "bfloat16-16"])
@pytest.mark.parametrize("way", ["torch.save", "deepcopy", "pickle", "entries"])
def test_resumes_to_the_bit(name, way):
    dtype, storage = FORMATS[name]

    def fresh(model):
        scaler = clopt.LossScaler(1, growth_interval=2)
        schedule = clopt.schedules.cosine(0.1, 10)
        return clopt.torch.AdamW(
            model.parameters(), schedule, scaler=scaler, ema_decay=0.9, **storage
        )

    model = make_model(getattr(torch, dtype))
    train(model, optimizer := fresh(model), range(3))
    if way == "deepcopy":
        twin, resumed = copy.deepcopy((model, optimizer))
    elif way == "pickle":
        twin, resumed = pickle.loads(pickle.dumps((model, optimizer)))
    elif way == "torch.save":
        resumed = fresh(twin := copy.deepcopy(model))
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    else:
        resumed = fresh(twin := copy.deepcopy(model))
        resumed.param_groups[0].update(
            {**optimizer.param_groups[0], "params": list(twin.parameters())}
        )
        for old, new in zip(model.parameters(), twin.parameters(), strict=True):
            resumed.state[new] = {key: value.clone() for key, value in optimizer.state[old].items()}
    assert train(twin, resumed, range(3, 6)).equal(train(model, optimizer, range(3, 6)))
    torch.testing.assert_close(resumed.ema(), optimizer.ema(), rtol=0, atol=0)
    assert resumed.steps == 6


@pytest.mark.parametrize("giver", [0, 1])
def test_state_goes_to_and_from_torch(giver):
    runs = pair()
    (model, optimizer), (twin, taker) = runs[giver], runs[1 - giver]
    train(model, optimizer)
    twin.load_state_dict(model.state_dict())
    taker.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(train(twin, taker), train(model, optimizer))


def test_narrow_state_goes_to_torch_decoded():
    model, (twin, peer) = make_model(), pair()[1]
    train(model, optimizer := clopt.torch.AdamW(model.parameters(), 0.01, state_dtype="int8"))
    twin.load_state_dict(model.state_dict())
    peer.load_state_dict(optimizer.state_dict(portable=True))
    torch.testing.assert_close(train(twin, peer, [7]), train(model, optimizer, [7]))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    (model, optimizer), (twin, peer) = pair()
    train(model, optimizer)
    train(twin, peer)
    wrong = copy.deepcopy(peer.state_dict())
    wrong["param_groups"][0]["lr"] = 5
    wrong["state"][0]["exp_avg"] += 1
    wrong["state"][3]["exp_avg"] = torch.zeros(2)
    for saved in (wrong, torch.optim.SGD(twin.parameters()).state_dict(), {}):
        with pytest.raises(clopt.CheckpointError):
            optimizer.load_state_dict(saved)
    torch.testing.assert_close(train(model, optimizer), train(twin, peer))


def test_follows_what_is_done_to_it():
    results = []
    for model, optimizer in pair("RMSprop"):
        model[3].bias.requires_grad_(False)
        train(model, optimizer)
        model.share_memory()
        optimizer.state[model[0].bias]["square_avg"].mul_(3)
        optimizer.state[model[3].weight]["square_avg"] = torch.ones(5, 36)
        del optimizer.state[model[0].weight]
        train(model, optimizer)
        model[3].bias.requires_grad_(True)
        optimizer.add_param_group({"params": [extra := torch.ones(2)], "lr": torch.tensor(0.1)})
        extra.grad = torch.ones(2)
        optimizer.step()
        results.append((train(model, optimizer), extra))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_frozen_weights_get_no_state_until_they_thaw():
    results = []
    for kind in (clopt.torch.Adam, torch.optim.Adam):
        model = make_model()
        model[3].requires_grad_(False)
        train(model, optimizer := kind(model.named_parameters()))
        assert getattr(optimizer, "state_nbytes", 896) == 8 * (108 + 4)
        model[3].requires_grad_(True)
        results.append(train(model, optimizer))
    torch.testing.assert_close(*results)


def test_autograd_notices_the_step():
    (model, optimizer), _ = pair()
    (loss := loss_of(model, 0)).backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("offload", [False, True])
def test_schedule_free_modes(offload):
    model = make_model()
    optimizer = clopt.torch.ScheduleFreeAdamW(model.parameters(), 0.1, offload=offload)
    training = train(model, optimizer)
    optimizer.eval()
    assert not torch.allclose(flat(model), training)
    with pytest.raises(clopt.Error, match="train"):
        optimizer.step()
    optimizer.train()
    torch.testing.assert_close(flat(model), training)


def test_threads_take_turns():
    optimizer = clopt.torch.SGD([p := torch.zeros(50000)], 1.0, ema_decay=0.5)
    p.grad = torch.ones_like(p)
    calls = [optimizer.step, optimizer.state_dict, optimizer.step, optimizer.ema] * 100
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(operator.call, calls))
    assert (optimizer.steps, p.unique().item()) == (200, -200)


def test_the_average_is_copied_between_steps():
    params = [torch.zeros(2000) for _ in range(50)]
    optimizer = clopt.torch.SGD(params, 1.0, ema_decay=0.5)
    for param in params:
        param.grad = torch.ones_like(param)
    with ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(operator.call, [optimizer.step, optimizer.ema] * 200))[1::2]
    assert {len(torch.cat(copy).unique()) for copy in copies} == {1}


def test_a_warning_names_the_users_line():
    optimizer = clopt.torch.SGD([p := torch.zeros(1)], max_grad_norm=1)
    p.grad = torch.tensor([torch.nan])
    with pytest.warns(RuntimeWarning, match="in a row") as caught:
        for _ in range(51):
            optimizer.step()
    assert [each.filename for each in caught] == [__file__]


def test_what_is_refused():
    with pytest.raises(TypeError, match=r"params\[0\] is sparse"):
        clopt.torch.SGD([torch.eye(2).to_sparse()])
    with pytest.raises(TypeError, match="resolve_conj"):
        clopt.torch.SGD([torch.zeros(2, dtype=torch.complex64).conj()])
    (meta := torch.zeros(2, device="meta")).grad = torch.zeros(2, device="meta")
    with pytest.raises(ValueError, match=r"params\[0\] is lazy or on meta"):
        clopt.torch.SGD([meta]).step()
    with pytest.raises(ValueError, match="overlap"):
        clopt.torch.SGD([x := torch.zeros(4), x[2:]], offload=True)
    with pytest.raises(ValueError, match="differentiable"):
        clopt.torch.SGD([x], differentiable=True)
    with pytest.raises(TypeError, match="betas"):
        clopt.torch.SGD([x], betas=(0.9, 0.9))


def test_state_that_is_given_other_memory_or_other_keys():
    results = []
    for model, optimizer in pair():
        train(model, optimizer)
        first, second, *_ = optimizer.state.values()
        first["exp_avg"].share_memory_()
        second["exp_avg"].data = torch.zeros(4)
        second["note"] = "mine"
        results.append((train(model, optimizer), optimizer.state[model[0].weight]["exp_avg"]))
        assert optimizer.state[model[0].bias]["note"] == "mine"
    torch.testing.assert_close(*results)


def test_a_load_spares_an_earlier_state_dict():
    (model, optimizer), _ = pair()
    train(model, optimizer)
    early = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer)
    wanted = copy.deepcopy((late := optimizer.state_dict())["state"])
    optimizer.load_state_dict(early)
    optimizer.load_state_dict(late)
    torch.testing.assert_close(optimizer.state_dict()["state"], wanted, rtol=0, atol=0)


def test_a_wrapper_that_derives_from_it_and_passes_all_on():
    """As Lightning's does."""
    (model, optimizer), _ = pair()
    members = {"__init__": lambda _: None, "__getattr__": lambda _, name: getattr(optimizer, name)}
    wrapper = type("Wrapper", (type(optimizer),), members)()
    train(model, wrapper)
    wrapper.load_state_dict(wrapper.state_dict())
    assert (wrapper.state is optimizer.state, wrapper.steps, optimizer.steps) == (True, 6, 6)


def test_a_forked_child_can_read_the_state():
    (model, optimizer), _ = pair()
    train(model, optimizer)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(len(optimizer.state))
    )
    child.start()
    child.join()
    assert child.exitcode == 4


def test_the_rate_and_the_limit_take_hold():
    def step(kind, **settings):
        a, b = params = [torch.zeros(1), torch.zeros(1)]
        optimizer = kind([{"params": [a]}, {"params": [b], "lr": torch.tensor(2.0)}], 1.0)
        for name, value in settings.items():
            setattr(optimizer, name, value)
        a.grad, b.grad = torch.tensor([3.0]), torch.tensor([4.0])
        optimizer.step()
        return [-p.item() for p in params], optimizer

    moved, optimizer = step(clopt.torch.SGD, lr=10, max_grad_norm=1)
    assert (moved, optimizer.lr) == (pytest.approx([6, 8], rel=1e-5), 10)
    assert copy.deepcopy(optimizer).max_grad_norm == 1


def test_hooks_and_the_profiler_see_a_step():
    (_, optimizer), _ = pair()
    calls = []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda *_, register=register: calls.append(register)):
            optimizer.step()
        assert calls.count(register) == 1
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.function_events]


def test_a_weight_transposed_in_place_and_an_edit_that_cannot_hold():
    optimizer = clopt.torch.SGD([p := torch.zeros(2, 2)], 1.0)
    p.data, p.grad = p.data.t(), torch.tensor([[0.0, 1], [0, 0]])
    optimizer.step()
    assert p.equal(-p.grad)
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match="whole optimizer"):
        optimizer.step()


def test_an_unaligned_weight_is_not_copied_at_every_step():
    p = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
    optimizer = clopt.torch.SGD([p], 1.0)
    p.grad = torch.ones(4)
    optimizer.step()
    assert (p.data_ptr() % 4, p.tolist()) == (0, [-1] * 4)
