"""The step inside the backward pass: the same bits as an ordinary one, or an error."""

import copy
import gc
import itertools

import pytest
import torch
from streams import stream  # noqa: F401
from support import THREE_BYTES, counted, interrupted, own_rule
from torch import nn
from torch.utils.checkpoint import checkpoint

import clopt
import clopt.torch
from clopt._launch import cache

# ruff: noqa: F811


class Model(nn.Module):
    """Its output layer is tied, one layer is frozen, and one is used only at odd steps."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.reentrant = nn.Embedding(11, 24), reentrant
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(24, 24), nn.Tanh()) for _ in range(12))
        self.blocks[3].requires_grad_(False)
        self.sometimes, self.never = nn.Linear(24, 24), nn.Linear(2, 2)

    def forward(self, seed):
        weight = self.tokens.weight
        x = weight[seed % 5 : seed % 5 + 6]
        for block in self.blocks:
            plain = self.reentrant is None
            x = x + (block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant))
        x = self.sometimes(x) if seed % 2 else x
        return (x @ weight.T).float().log_softmax(1).diagonal().mean().neg()


def make(kind=clopt.torch.AdamW, model=None, release=True, **options):
    model = model or Model()
    return model, kind(model.named_parameters(), **{"lr": 0.01} | options, gradient_release=release)


def train(model, optimizer, steps=range(4), passes=1):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for step in steps:
        with optimizer.accumulating():
            for k in range(1, passes):
                model(step + k).backward()
        model(step).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model, optimizer


def assert_same(ours, theirs):
    got, wanted = ((m.state_dict(), o.state_dict()["state"], o.steps) for m, o in (ours, theirs))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"ema_decay": 0.5}),
        ("SGD", {"momentum": 0.9}),
        ("LAMB", {}),
        ("Muon", {}),
        ("ScheduleFreeAdamW", {}),
    ],
)
def test_the_same_bits_as_an_ordinary_step(name, options):
    kind = getattr(clopt.torch, name)
    ours, theirs = (train(*make(kind, release=on, **options)) for on in (True, False))
    assert_same(ours, theirs)
    assert not weights(ours[0]).equal(weights(Model()))


@pytest.mark.parametrize(("reentrant", "passes"), [(None, 3), (False, 1), (True, 2)])
def test_in_three_bytes_on_a_stream(stream, reentrant, passes):
    def run(release):
        model = Model(reentrant).to(stream.device, torch.bfloat16)
        return train(*make(model=model, release=release, **THREE_BYTES), passes=passes)

    assert_same(run(True), run(False))


def test_it_does_not_wait_and_reads_a_rate_on_the_device(stream):
    def run(release):
        rate = torch.tensor(0.01, device=stream.device)
        model, optimizer = make(model=Model().to(stream.device), release=release, lr=rate)
        for step in range(3):
            optimizer.param_groups[0]["lr"].mul_(0.5)
            with stream.busy() if step == 2 else torch.enable_grad():
                model(0).backward()
                optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    assert_same(run(True), run(False))


def test_a_schedule_and_a_device_with_its_own_memory(host_memory):
    def run(release):
        schedule = clopt.schedules.linear(0.1, 3)
        model, optimizer = make(release=release, lr=schedule, queue=host_memory)
        for step in range(2):
            optimizer.step(lambda: model(step).backward())  # noqa: B023
            optimizer.zero_grad()
        return model, optimizer

    assert_same(run(True), run(False))


def test_few_gradients_are_alive_at_once_and_later_hooks_see_theirs():
    (model, optimizer), alive = make(), []

    def count(param):
        alive.append(sum(p.grad.numel() for p in model.parameters() if p.grad is not None))
        param.grad.mul_(1)

    for param in (p for p in model.parameters() if p.requires_grad):
        param.register_post_accumulate_grad_hook(count)
    model(1).backward()
    assert max(alive) < 0.25 * weights(model).numel() and optimizer.steps == 0
    optimizer.step()
    assert all(p.grad is None for p in model.parameters()) and optimizer.steps == 1


def test_weights_that_thaw_join_or_leave():
    def run(release):
        model = Model()
        optimizer = clopt.torch.Adam(model.blocks.parameters(), 0.01, gradient_release=release)
        train(model, optimizer, [0])
        model.zero_grad()
        model.blocks[3].requires_grad_()
        optimizer.add_param_group({"params": [model.tokens.weight], "lr": 0.1})
        train(model, optimizer, [1])
        left = optimizer.param_groups[0]["params"].pop()
        del optimizer.state[left]
        train(model, optimizer, [2, 4])
        assert left.grad is not None
        return model, optimizer

    assert_same(run(True), run(False))


def test_a_copy_and_a_checkpoint_go_on():
    first = train(*make(), range(2))
    second, third = copy.deepcopy(first), make()
    third[0](0).backward()  # The load takes the place of this unfinished step.
    third[0].zero_grad()
    for theirs, ours in zip(first, third, strict=True):
        ours.load_state_dict(theirs.state_dict())
    for model, optimizer in (first, second, third):
        model(2).backward()
        assert model.blocks[-1][0].weight.grad is None
        optimizer.step()
    assert_same(first, second)
    assert_same(first, third)


def test_the_latest_optimizer_has_the_weights_and_a_dead_one_has_none():
    model, old = make(clopt.torch.SGD, lr=100)
    assert_same(train(*(ours := make(model=model))), train(*make(release=False)))
    with pytest.raises(clopt.Error, match="later optimizer"):
        old.step()
    del old, ours
    gc.collect()
    model(0).backward()
    assert model.blocks[-1][0].weight.grad is not None


@pytest.mark.parametrize("inside", [False, True])
def test_a_second_backward_pass(inside):
    model, optimizer = make()
    model(0).backward()
    before = weights(model)
    with (
        optimizer.accumulating() if inside else torch.enable_grad(),
        pytest.raises(RuntimeError, match=r"params\['blocks.11.*optimizer.accumulating\(\)"),
    ):
        model(0).backward()
    with pytest.raises(clopt.Error, match=r"blocks.11.*zero_grad"):
        optimizer.step()
    assert weights(model).equal(before)
    optimizer.zero_grad()
    optimizer.step()
    assert train(model, optimizer)[1].steps == 5


def test_a_weight_in_two_reentrant_checkpoints():
    def run(reentrant, release):
        model = Model(reentrant)
        model.blocks[1] = model.blocks[9]
        return train(*make(model=model, release=release))

    assert_same(run(False, True), run(False, False))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        run(True, True)


def test_a_weight_that_is_needed_after_its_gradient():
    model, optimizer = make()
    x = model.tokens.weight @ model.blocks[0][0].weight.detach()
    for block in [*model.blocks[4:], model.blocks[0]]:
        x = block(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        x.sum().backward()
    assert optimizer.steps == 0


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda m, o: nn.utils.clip_grad_norm_(m.parameters(), 1e9), "clipped"),
        (lambda m, o: nn.utils.clip_grad_value_(m.parameters(), 1), "clipped"),
        (lambda m, o: clopt.torch.clip_grad_norm_(m.parameters(), 1), "clipped"),
        (lambda m, o: setattr(m.tokens.weight, "grad", m.tokens.weight.grad / 2), "replaced"),
        (lambda m, o: o.zero_grad(), "dropped"),
        (lambda m, o: [p.detach().mul_(0.9) for p in m.parameters()], "weights were edited"),
        (lambda m, o: o.param_groups[0].update(lr=0.5), "lr of group 0 changed"),
        (lambda m, o: o.param_groups[0].update(betas=(0.5, 0.5)), "betas of group 0"),
    ],
)
def test_what_comes_too_late(late, message):
    model, optimizer = make()
    model(0).backward()
    late(model, optimizer)
    with pytest.raises(clopt.Error, match=message):
        optimizer.step()
    assert optimizer.steps == 0


def test_clipping_between_passes_over_other_weights():
    model, _optimizer = make()
    model.never(torch.ones(2)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(RuntimeError, match="clipped"):
        model(0).backward()


def test_a_checkpoint_between_the_pass_and_the_step_warns():
    model, optimizer = make()
    model(0).backward()
    with pytest.warns(RuntimeWarning, match="middle of a step"):
        optimizer.state_dict()


def test_zeros_that_are_kept_move_a_weight_that_was_not_reached():
    def run(release, set_to_none):
        model, optimizer = make(release=release)
        for step in (1, 2, 4, 3):
            model(step).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return model, optimizer

    assert_same(kept := run(True, False), run(False, False))
    assert not weights(kept[0]).equal(weights(run(True, True)[0]))


@pytest.mark.parametrize("case", ["frozen", "dropped"])
def test_zeros_are_kept_just_where_an_ordinary_step_keeps_them(case):
    def run(release):
        model, optimizer = train(*make(release=release), [1])
        for step in (3, 2):
            model(step).backward()
            optimizer.step()
            if case == "dropped":
                optimizer.zero_grad()
            optimizer.zero_grad(set_to_none=False)
            model.blocks[-1].requires_grad_(case != "frozen")
        return model, optimizer

    assert_same(run(True), run(False))


def test_a_large_model_has_few_buckets_and_plans_them_once(monkeypatch):
    monkeypatch.setattr("clopt.torch._release._USUAL_BYTES", 1)
    monkeypatch.setattr(cache, "_MOST_TENSORS", 1)
    monkeypatch.setattr(cache, "_MOST_BYTES", 1)
    plans = counted(monkeypatch, cache, "planned")
    params = [torch.zeros(4, requires_grad=True) for _ in range(256)]
    optimizer = clopt.torch.SGD(params, 1.0, gradient_release=True)
    for _ in range(3):
        sum(p.sum() for p in params).backward()
        assert sum(p.grad is not None for p in params) == 4
        optimizer.step()
    assert (len(plans), torch.cat(params).unique().tolist()) == (64, [-3])


def test_a_whole_iteration_under_torch_compile():
    def run(release):
        model, optimizer = make(release=release)

        @torch.compile(backend="eager")
        def iteration():
            model(0).backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(2):
            iteration()
        return model, optimizer

    assert_same(run(True), run(False))


def test_compiled_blocks_release_as_they_go():
    def run(release):
        model, optimizer = make(release=release)
        last, there = model.blocks[-1][0].weight, []

        def look(grad):
            there.append(last.grad is not None)

        model.blocks[1][0].weight.register_hook(look)
        for k, block in enumerate(model.blocks):
            model.blocks[k] = torch.compile(block, backend="aot_eager")
        trained = train(model, optimizer, range(2))
        assert there == [not release] * 2
        return trained

    torch.compiler.reset()
    assert_same(run(True), run(False))


def test_what_needs_all_gradients(tmp_path):
    class Stepping(clopt.SGD):
        def step(self, grads, **options):
            return super().step(grads, **options)

    for option in (
        {"max_grad_norm": 1},
        {"skip_nonfinite": True},
        {"scaler": clopt.LossScaler()},
        {"missing_grad": "error"},
        {"offload": True},
        {"capturable": True},
    ):
        with pytest.raises(ValueError, match=f"{next(iter(option))}.*gradient_release"):
            make(**option)
    for kind in (clopt.torch.Prodigy, clopt.torch.adapt(Stepping)):
        with pytest.raises(ValueError, match=f"{kind.__name__}.*all gradients"):
            make(kind)
    model, optimizer = make()
    with pytest.raises(ValueError, match="max_grad_norm needs all"):
        optimizer.max_grad_norm = 1
    (scaler := torch.amp.GradScaler("cpu")).scale(model(0)).backward()
    with pytest.raises(ValueError, match="GradScaler needs all"):
        scaler.step(optimizer)


def test_a_rule_may_have_had_the_name(tmp_path):
    own = {"gradient_release": clopt.Hyper(1.0)}
    kind = clopt.torch.adapt(own_rule(tmp_path, "p -= gradient_release * g;", own))
    optimizer = kind([p := torch.zeros(1, requires_grad=True)], gradient_release=3.0)
    p.sum().backward()
    optimizer.step()
    assert (p.item(), p.grad.item()) == (-3, 1)


def test_a_pass_that_fails_leaves_each_weight_before_or_after_its_step():
    def fail(_):
        raise torch.OutOfMemoryError

    (model, optimizer), (stepped, _) = make(), train(*make(release=False), [0])
    hook = model.blocks[5][0].bias.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        model(0).backward()
    hook.remove()
    optimizer.zero_grad()
    optimizer.step()
    each = zip(model.parameters(), Model().parameters(), stepped.parameters(), strict=True)
    moved = [
        p.equal(new if optimizer.state.get(p) else old) and not p.equal(old) for p, old, new in each
    ]
    assert 0 < sum(moved) == len(optimizer.state_dict()["state"]) < 14
    assert train(model, optimizer)[1].steps == 5


def test_ctrl_c_never_steps_a_weight_twice():
    params = [torch.zeros(4, requires_grad=True) for _ in range(3)]
    optimizer = clopt.torch.SGD(params, 1.0, gradient_release=True)

    def iteration():
        sum(p.sum() for p in params).backward()
        optimizer.step()

    iteration()
    for line in itertools.count(1, 3):
        before = torch.cat(params).detach()
        ran = interrupted(iteration, line)
        optimizer.step()
        assert set((before - torch.cat(params)).tolist()) <= {0, 1}
        assert all(p.grad is None for p in params)
        if ran < line:
            break
    assert line > 300
