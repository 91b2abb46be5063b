"""The step inside the backward pass: the same bits as an ordinary one, or an error."""

import copy
import gc
import io
import itertools

import pytest
import torch
from streams import stream  # noqa: F401
from support import THREE_BYTES, counted, interrupted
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


def has_memory(param):
    return type(param.grad) is torch.Tensor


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
        alive.append(sum(p.numel() for p in model.parameters() if has_memory(p)))
        param.grad.mul_(1)

    for param in (p for p in model.parameters() if p.requires_grad):
        param.register_post_accumulate_grad_hook(count)
    model(1).backward()
    assert max(alive) < 0.25 * weights(model).numel() and optimizer.steps == 0
    optimizer.step()
    assert not any(map(has_memory, model.parameters())) and optimizer.steps == 1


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
        assert not has_memory(model.blocks[-1][0].weight)
        optimizer.step()
    assert_same(first, second)
    assert_same(first, third)


@pytest.mark.parametrize("release", [True, False])
def test_an_optimizer_that_was_replaced_stops_stepping(release):
    model, old = make(clopt.torch.SGD, lr=100)
    assert_same(train(*make(model=model, release=release)), train(*make(release=False)))
    with pytest.raises(clopt.Error, match=r"later optimizer.*assign to its gradient_release"):
        old.step()
    old.gradient_release, old.lr = True, 0.01
    train(model, old, [0])
    model(0).backward()
    assert not has_memory(model.blocks[-1][0].weight)


def test_a_dead_optimizer_steps_nothing():
    model = make()[0]
    gc.collect()
    model(0).backward()
    assert weights(model).equal(weights(Model()))


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_torchs_optimizer_cannot_step_what_was_released(options):
    model, _old = make()
    theirs = torch.optim.AdamW(model.parameters(), **options)
    model(0).backward()
    with pytest.raises(clopt.Error, match="gradient_release = False"):
        theirs.step()


def test_it_can_be_switched_between_steps():
    model, optimizer = make(release=False)
    for step in range(4):
        optimizer.gradient_release = on = step % 2 == 0
        model(step).backward()
        assert has_memory(model.blocks[-1][0].weight) != (on and optimizer.gradient_release)
        if on:
            with pytest.raises(clopt.Error, match="middle of a step"):
                optimizer.gradient_release = False
        optimizer.step()
        optimizer.zero_grad()
    plain = make(release=False)
    assert_same((model, optimizer), loop(*plain, range(4)))
    optimizer.max_grad_norm = 1
    with pytest.raises(ValueError, match="max_grad_norm needs all"):
        optimizer.gradient_release = True
    assert not optimizer.gradient_release


def loop(model, optimizer, steps, between=lambda model: None, zero_grad=None):
    for step in steps:
        model(step).backward()
        between(model)
        optimizer.step()
        (zero_grad or nn.Module.zero_grad)(model)
    return model, optimizer


def recover(optimizer):
    optimizer.zero_grad()
    with pytest.warns(UserWarning, match="keep that update"):
        optimizer.step()


@pytest.mark.parametrize("before", ["nothing", "accumulating", "zero_grad", "step"])
def test_a_second_backward_pass(before):
    model, optimizer = make()
    model(0).backward()
    getattr(optimizer, before, bool)()
    moved = weights(model)
    with (
        optimizer.accumulating() if before == "accumulating" else torch.enable_grad(),
        pytest.raises(RuntimeError, match=r"s\['blocks.11.*zero_grad.*optimizer.accumulating\(\)"),
    ):
        model(0).backward()
    assert weights(model).equal(moved)
    optimizer.zero_grad()
    if before != "step":
        recover(optimizer)
    assert train(model, optimizer)[1].steps == 5


def test_a_gradient_is_not_used_by_two_steps():
    model, optimizer = make()
    model(0).backward()
    optimizer.step()
    with pytest.raises(clopt.Error, match=r"grads\['tokens.weight'\].*zero_grad\(\) after each"):
        optimizer.step()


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


def grads(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


NORMS = [
    lambda m: nn.utils.get_total_norm(grads(m)),
    lambda m: nn.utils.get_total_norm(grads(m), foreach=True),
    lambda m: nn.utils.clip_grad_norm_(m.parameters(), torch.inf, foreach=True),
    lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1e9),
    lambda m: clopt.torch.clip_grad_norm_(m.parameters(), 1e9),
    lambda m: m.blocks[-1][0].weight.grad.data.norm(2),
    lambda m: m.blocks[-1][0].bias.grad.detach().double().norm(),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_are_the_true_ones(stream, dtype):
    def run(release):
        def read(model):
            norms.extend(norm(model).float() for norm in NORMS)

        norms, ours = [], make(model=Model().to(stream.device, dtype), release=release)
        loop(*ours, range(2), read, lambda model: (read(model), model.zero_grad()))
        return ours, norms

    (ours, got), (theirs, wanted) = run(True), run(False)
    torch.testing.assert_close(got, wanted, rtol=1e-5 if dtype == torch.float32 else 1e-2, atol=0)
    assert_same(ours, theirs)


def test_a_norm_is_read_without_waiting_and_not_after_the_next_step(stream):
    model, optimizer = loop(*make(model=Model().to(stream.device)), [0, 0])
    with stream.busy():
        model(0).backward()
        kept = model.blocks[-1][0].weight.grad
        norm = kept.norm()
    optimizer.step()
    optimizer.zero_grad()
    before = norm.item()
    loop(model, optimizer, [2])
    assert norm.item() == before > 0
    with pytest.raises(clopt.Error, match="until the next step"):
        kept.norm()


@pytest.mark.parametrize(
    "use",
    [
        lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1e-5),
        lambda m: nn.utils.clip_grad_norm_(m.blocks[8:].parameters(), 1e-5, foreach=True),
        lambda m: clopt.torch.clip_grad_norm_(m.blocks[8:].parameters(), 1e-5),
        lambda m: nn.utils.clip_grad_value_(m.parameters(), 1),
        lambda m: [g.div_(nn.utils.get_total_norm(grads(m))) for g in grads(m)],
        lambda m: [g.data.clamp_(-1, 1) for g in grads(m)],
        lambda m: all(g.isfinite().all() for g in grads(m)),
        lambda m: nn.utils.get_total_norm(grads(m), 1),
        lambda m: grads(m)[-1].norm(dim=0, keepdim=True),
        lambda m: torch.cat([g.flatten() for g in grads(m)]),
        lambda m: torch.zeros(24).copy_(grads(m)[-1]),
        lambda m: grads(m)[-1][0],
        lambda m: grads(m)[-1].cpu().numpy(),
        lambda m: grads(m)[-1].tolist(),
        lambda m: grads(m)[-1].data_ptr(),
        lambda m: torch.save(grads(m), io.BytesIO()),
    ],
)
def test_a_use_that_needs_the_values_is_refused(use):
    model, _optimizer = make()
    model(0).backward()
    with pytest.raises(clopt.Error, match=r"grads\['blocks.*gradient_release = False"):
        use(model)


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda m, o: setattr(m.blocks[9][0].bias, "grad", torch.ones(24)), "9.0.bias.*replaced"),
        (lambda m, o: m.blocks[9].zero_grad(), "blocks.9.*dropped"),
        (lambda m, o: m.blocks[9].zero_grad(set_to_none=False), "blocks.9.*dropped"),
        (lambda m, o: m.blocks.zero_grad(), "blocks.*dropped"),
        (lambda m, o: m.blocks[9][0].bias.detach().mul_(0.9), "blocks.9.*edited"),
        (lambda m, o: m.blocks[9][0].bias.data.mul_(0.9), "blocks.9.*edited"),
        (lambda m, o: setattr(m.blocks[9][0].bias, "data", torch.ones(24)), "blocks.9.*edited"),
        (lambda m, o: setattr(m.blocks[9][0].bias.grad, "data", torch.ones(24)), "blocks.9.*freed"),
        (lambda m, o: o.state.clear(), "state was edited"),
        (lambda m, o: o.state[m.blocks[9][0].bias]["exp_avg"].zero_(), "blocks.9.*state was"),
        (lambda m, o: o.param_groups[0].update(lr=0.5), "lr of group 0 changed"),
        (lambda m, o: o.param_groups[0].update(betas=(0.5, 0.5)), "betas of group 0"),
    ],
)
def test_what_comes_too_late(late, message):
    model, optimizer = make()
    model(0).backward()
    with pytest.raises(clopt.Error, match=message):
        late(model, optimizer)
        optimizer.step()
    assert optimizer.steps == 0
    recover(optimizer)
    assert train(model, optimizer)[1].steps == 5
    assert {type(param) for param in model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize("by", ["optimizer", "model"])
@pytest.mark.parametrize("reason", ["a NaN loss", "a large norm"])
def test_a_step_cannot_be_skipped(reason, by):
    model, optimizer = make()
    (model(0) * (torch.nan if reason == "a NaN loss" else 1)).backward()
    assert reason == "a NaN loss" or nn.utils.get_total_norm(grads(model)) > 1e-5
    with pytest.raises(clopt.Error, match=r"cannot be skipped.*before backward\(\)"):
        {"optimizer": optimizer, "model": model}[by].zero_grad()
        optimizer.step()


@pytest.mark.parametrize("save", [lambda optimizer: optimizer.state_dict(), copy.deepcopy])
def test_a_checkpoint_between_the_pass_and_the_step_is_refused(save):
    model, optimizer = make()
    model(0).backward()
    with pytest.raises(clopt.Error, match=r"middle of a step.*call step\(\) first"):
        save(optimizer)


def test_a_model_can_be_moved_copied_and_compiled_while_it_has_stand_ins(stream):
    model, optimizer = make(model=Model().to(stream.device))
    torch.compiler.reset()
    model(0).backward()
    optimizer.step()
    wanted = model(0)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(0), wanted)
    norm = model.tokens.weight.grad.norm().item()
    assert "freed by gradient_release" in repr(model.tokens.weight.grad)
    assert copy.deepcopy(model.tokens.weight.grad).norm() == norm
    model.to("cpu", torch.float64)
    assert model.tokens.weight.grad.norm().item() == pytest.approx(norm)


@pytest.mark.parametrize("passes", [1, 2])
def test_the_models_own_zeros_are_followed_and_take_no_memory(stream, passes):
    def run(release):
        def zero_grad(model):
            model.zero_grad(set_to_none=False)
            assert any(map(has_memory, model.parameters())) != release
            with optimizer.accumulating():
                for _ in range(passes - 1):
                    model(0).backward()

        model, optimizer = make(model=Model().to(stream.device), release=release)
        return loop(model, optimizer, (1, 2, 4, 3), zero_grad=zero_grad)

    assert_same(run(True), run(False))


def test_zeroed_gradients_are_ordinary_ones_to_any_other_optimizer():
    def run(release):
        model, optimizer = make(release=release)
        loop(model, optimizer, [1], zero_grad=lambda model: model.zero_grad(set_to_none=False))
        optimizer.gradient_release = False
        loop(model, torch.optim.Adam(model.parameters(), foreach=True), [2])
        return weights(model)

    assert run(True).equal(run(False))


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
    monkeypatch.setattr("clopt.torch._release.hooks._USUAL_BYTES", 1)
    monkeypatch.setattr(cache, "_MOST_TENSORS", 1)
    monkeypatch.setattr(cache, "_MOST_BYTES", 1)
    plans = counted(monkeypatch, cache, "planned")
    params = [torch.zeros(4, requires_grad=True) for _ in range(256)]
    optimizer = clopt.torch.SGD(params, 1.0, gradient_release=True)
    for _ in range(3):
        sum(p.sum() for p in params).backward()
        assert sum(map(has_memory, params)) == 4
        optimizer.step()
        optimizer.zero_grad()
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
            there.append(has_memory(last))

        model.blocks[1][0].weight.register_hook(look)
        for k, block in enumerate(model.blocks):
            model.blocks[k] = torch.compile(block, backend="aot_eager")
        trained = train(model, optimizer, range(2))
        assert there == [not release] * 2
        return trained

    torch.compiler.reset()
    assert_same(run(True), run(False))


def test_what_needs_all_gradients():
    for option in (
        {"max_grad_norm": 1},
        {"skip_nonfinite": True},
        {"scaler": clopt.LossScaler()},
        {"missing_grad": "error"},
        {"capturable": True},
    ):
        with pytest.raises(ValueError, match=f"{next(iter(option))}.*gradient_release"):
            make(**option)
    with pytest.raises(ValueError, match=r"Prodigy.*all gradients"):
        make(clopt.torch.Prodigy)
    model, optimizer = make()
    with pytest.raises(ValueError, match="max_grad_norm needs all"):
        optimizer.max_grad_norm = 1
    (scaler := torch.amp.GradScaler("cpu")).scale(model(0)).backward()
    with pytest.raises(ValueError, match="GradScaler needs all"):
        scaler.step(optimizer)


def test_a_pass_that_fails_leaves_each_weight_before_or_after_its_step():
    def fail(_):
        raise torch.OutOfMemoryError

    (model, optimizer), (stepped, _) = make(), train(*make(release=False), [0])
    hook = model.blocks[5][0].bias.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        model(0).backward()
    hook.remove()
    recover(optimizer)
    each = zip(model.parameters(), Model().parameters(), stepped.parameters(), strict=True)
    moved = [
        p.equal(new if optimizer.state.get(p) else old) and not p.equal(old) for p, old, new in each
    ]
    assert 0 < sum(moved) == len(optimizer.state_dict()["state"]) < 14
    assert train(model, optimizer)[1].steps == 5


def test_ctrl_c_at_the_very_end_of_the_backward_pass():
    def interrupt():
        raise KeyboardInterrupt

    model, optimizer = make()
    engine = torch.autograd.Variable._execution_engine
    hook = model.tokens.weight.register_post_accumulate_grad_hook(
        lambda _: engine.queue_callback(interrupt)
    )
    with pytest.raises(KeyboardInterrupt):
        model(0).backward()
    hook.remove()
    recover(optimizer)
    assert train(model, optimizer)[1].steps == 5


@pytest.mark.filterwarnings("ignore:the gradients were dropped")
def test_ctrl_c_never_steps_a_weight_twice():
    params = [torch.zeros(4, requires_grad=True) for _ in range(3)]
    optimizer = clopt.torch.SGD(params, 1.0, gradient_release=True)

    def iteration():
        optimizer.zero_grad()
        sum(p.sum() for p in params).backward()
        optimizer.step()

    iteration()
    for line in itertools.count(1, 3):
        before = torch.cat(params).detach()
        ran = interrupted(iteration, line)
        optimizer.zero_grad()
        optimizer.step()
        assert set((before - torch.cat(params)).tolist()) <= {0, 1}
        if ran < line:
            break
    assert line > 300


def test_state_that_is_replaced_during_the_pass_but_before_its_update():
    def run(release):
        model, optimizer = train(*make(release=release))
        weight = model.blocks[4][0].weight
        weight.register_hook(lambda _: optimizer.state[weight].update(exp_avg=torch.ones(24, 24)))
        return train(model, optimizer, [4])

    assert_same(run(True), run(False))


def test_a_steady_step_does_not_look_at_all_weights_for_each_bucket(monkeypatch):
    weights = [torch.nn.Parameter(torch.ones(8)) for _ in range(40)]
    optimizer = clopt.torch.SGD(weights, 1.0, gradient_release=True)
    for step in range(4):
        if step == 2:
            searches = counted(monkeypatch, type(optimizer._parts.weights), "changed")
        optimizer.zero_grad()
        loss = sum(weight.sum() for weight in weights)
        if step == 3:
            assert not searches
            weights[-1].register_hook(lambda _: setattr(weights[9], "data", torch.zeros(8)))
        loss.backward()
        optimizer.step()
    assert [weight[0].item() for weight in weights] == [-3] * 9 + [-1] + [-3] * 30
