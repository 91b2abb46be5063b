"""clopt.tinygrad, eagerly and under TinyJit."""

import gc
import weakref

import numpy as np
import pytest
import table
from support import joined, normal
from tinygrad import Context, Tensor, TinyJit, dtypes, nn
from tinygrad.uop.ops import Ops, UOp

import clopt
import clopt.tinygrad
from clopt._tinygrad import drivers, internals
from clopt._tinygrad.rate import RateTensor


@pytest.fixture(autouse=True)
def on_opencl():
    drivers.offer(clopt.default_queue())
    with Context(DEV="CL", TRAINING=1):
        yield


class Model:
    def __init__(self):
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.BatchNorm(6), nn.Linear(6, 2)
        for k, layer in enumerate((self.first, self.last)):
            layer.weight, layer.bias = map(
                Tensor, normal([layer.weight.shape, layer.bias.shape], k)
            )

    def __call__(self, x):
        return (self.last(self.norm(self.first(x).tanh())) - 1).square().mean()

    def values(self):
        return joined(t.numpy() for t in nn.state.get_parameters(self))


def train(make, jit, after=lambda model, optimizer, step: None, together=False):
    model = Model()
    optimizer = make(nn.state.get_parameters(model))

    def iteration(x):
        optimizer.zero_grad()
        loss = model(x).backward()
        if together:
            return loss.realize(*optimizer.schedule_step())
        loss.realize(*(p.grad for p in optimizer.params))
        optimizer.step()
        return loss

    run, losses = TinyJit(iteration) if jit else iteration, []
    for step in range(6):
        losses.append(run(Tensor(normal([(5, 4)], step)[0]).realize()).item())
        after(model, optimizer, step)
    return np.r_[losses, model.values()], optimizer


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_follows_tinygrad_with_batch_norm_and_a_scheduler(jit, together):
    def schedule(model, optimizer, step):
        if step >= 2:
            optimizer.lr.assign(Tensor([0.1 / step])).realize()

    got, optimizer = train(lambda p: clopt.tinygrad.AdamW(p, 0.05), jit, schedule, together)
    wanted, _ = train(lambda p: nn.optim.AdamW(p, 0.05), jit, schedule, True)
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5)
    assert optimizer.steps == 6


@pytest.fixture
def fences(monkeypatch):
    """Makes a few weights count as many."""
    monkeypatch.setattr(internals, "_MOST_RESULTS", 2)
    monkeypatch.setattr(internals, "_FENCED_AT_ONCE", 2)


def test_many_weights_train_as_few_do(request):
    def trained():
        return train(lambda p: clopt.tinygrad.AdamW(p, 0.05), jit=True, together=True)[0]

    wanted = trained()
    request.getfixturevalue("fences")
    np.testing.assert_array_equal(trained(), wanted)


def test_many_weights_are_read_before_and_after_the_step_as_written(fences):
    def zero_after(kernels):
        x = Tensor([-float(kernels)])
        for _ in range(kernels):  # Unless it is made to wait, the step is ready sooner.
            x = (x + 1).contiguous()
        return x

    params = [Tensor([10.0 * k]).realize() for k in range(6)]
    optimizer = clopt.tinygrad.SGD(params, 1)
    for param in params:
        param.grad = Tensor([1.0]).realize()
    before = [param + zero_after(k) for k, param in enumerate(params)]
    optimizer.schedule_step()
    after = [param * 2 for param in params]
    Tensor.realize(*after, *before, *params)
    assert [t.item() for t in before] == [10 * k for k in range(6)]
    assert [t.item() for t in after] == [20 * k - 2 for k in range(6)]


def test_many_weights_that_are_read_one_by_one_take_one_step(fences):
    optimizer = clopt.tinygrad.SGD(params := [Tensor([float(k)]) for k in range(6)], 1)
    for param in params:
        param.grad = Tensor([1.0])
    optimizer.schedule_step()
    assert [param.item() for param in params[::-1]] == [4, 3, 2, 1, 0, -1]
    assert optimizer.steps == 1


def test_the_schedulers_work_is_linear_in_the_weights(fences):
    def work(count):
        """tinygrad goes through a kernel's arguments once for each of its results."""
        params = [Tensor([float(k)]) for k in range(count)]
        optimizer = clopt.tinygrad.SGD(params)
        for param in params:
            param.grad = Tensor([1.0])
        graph = UOp.sink(*(t.uop for t in optimizer.schedule_step())).toposort()
        return sum(len(u.src[1].src) for u in graph if u.op is Ops.AFTER)

    assert 0 < work(40) < 2.2 * work(20)


def test_in_a_group_under_the_jit():
    def group(module):
        return lambda p: nn.optim.OptimizerGroup(module.SGD(p[:2], 0.05), nn.optim.Adam(p[2:]))

    got, wanted = (train(group(module), jit=True)[0] for module in (clopt.tinygrad, nn.optim))
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5)


def test_weights_that_were_loaded_are_followed():
    def reload(model, optimizer, step):
        if step == 2:
            nn.state.load_state_dict(model, nn.state.get_state_dict(Model()), verbose=False)

    got, wanted = (train(module.Adam, False, reload)[0] for module in (clopt.tinygrad, nn.optim))
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", table.TABLE)
def test_every_optimizer_is_its_core(name):
    tensors, arrays = list(map(Tensor, table.weights())), table.weights()
    # Here tinygrad's defaults are not the core's.
    own = {"LARS": {"weight_decay": 0}, "Muon": {"adjust_lr_fn": None}}.get(name, {})
    options = own | table.options_of(name)
    optimizer = getattr(clopt.tinygrad, name)(tensors, **options)
    core = getattr(clopt, name)(arrays, **options)
    for step in range(3):
        core.step(grads := table.gradients(step))
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = None if grad is None else Tensor(grad)
        optimizer.step()
    np.testing.assert_allclose(joined(t.numpy() for t in tensors), joined(arrays), atol=1e-6)


@pytest.mark.parametrize("jit", [False, True])
def test_shared_buffers_and_gradients_and_a_schedule(jit):
    a, b, eye, idle = Tensor.ones(2, 2), Tensor.ones(2, 2), Tensor.eye(2), Tensor.ones(1)
    optimizer = clopt.tinygrad.SGD([a, b, eye, idle, a], clopt.schedules.step_decay(1, 1, 0.5))

    def iteration():
        optimizer.zero_grad()
        (a + b + 2 * eye).sum().backward()
        optimizer.step()

    run = TinyJit(iteration) if jit else iteration
    for _ in range(4):
        run()
    assert (a.tolist(), b.tolist(), idle.item()) == ([[-0.875] * 2] * 2, [[-0.875] * 2] * 2, 1)
    np.testing.assert_array_equal(eye.numpy(), np.eye(2) - 3.75)
    assert optimizer.lr.item() == 0.0625


@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
def test_narrow_weights_by_name_and_a_resume(tmp_path, state_dtype):
    def make(values):
        p = Tensor(values).cast(dtypes.bfloat16)
        return p, clopt.tinygrad.AdamW(
            {"w": p}, 0.1, master_bits=24, state_dtype=state_dtype, ema_decay=0.5
        )

    def step(p, optimizer):
        p.grad = Tensor(normal([64], optimizer.steps)[0])
        optimizer.step()
        return p.float().numpy()

    weights = step(*(first := make(normal([64])[0])))
    first[1].save(tmp_path / "state")
    (second := make(weights))[1].load(tmp_path / "state")
    np.testing.assert_array_equal(step(*second), step(*first))
    np.testing.assert_array_equal(second[1].ema()["w"].numpy(), first[1].ema()["w"].numpy())


def test_another_device_is_refused():
    with pytest.raises(ValueError, match="DEV=CL"):
        clopt.tinygrad.SGD([Tensor([1.0], device="PYTHON")])


def test_tinygrads_own_checkpoint_holds_the_state():
    def make():
        return clopt.tinygrad.Adam([Tensor([1.0, 2.0])], clopt.schedules.linear(0.5, 9))

    def go(optimizer, grads):
        for grad in grads:
            optimizer.params[0].grad = Tensor([grad, 1.0])
            optimizer.step()
        return optimizer.params[0].tolist(), optimizer.steps

    go(first := make(), [3.0, 5.0])
    saved = {name: Tensor(t.numpy()) for name, t in nn.state.get_state_dict(first).items()}
    nn.state.load_state_dict(second := make(), saved, verbose=False)
    assert go(second, [-1.0, -2.0]) == go(first, [-1.0, -2.0])


def test_views_of_weights_and_weights_that_become_views():
    w = Tensor([[1.0, 2.0], [3.0, 4.0]]).realize()
    tied, optimizer = w.T, clopt.tinygrad.SGD([w], 1.0)
    tied.sum().backward()
    optimizer.step()
    assert tied.tolist() == [[0, 2], [1, 3]]
    w.replace(Tensor([[1.0, 2.0], [3.0, 4.0]]).realize().T)
    w.grad = Tensor.ones(2, 2)
    Tensor.realize(*optimizer.schedule_step())
    assert w.tolist() == [[0, 2], [1, 3]]
    w.replace(w.cast(dtypes.bfloat16))
    with pytest.raises(TypeError, match="before creating"):
        optimizer.step()


def test_an_equal_expression_is_not_trained_along():
    base = Tensor([1.0, 2.0]).realize()
    w, other = base * 2, base * 2
    optimizer = clopt.tinygrad.SGD([w], 1.0)
    w.grad = Tensor.ones(2)
    optimizer.step()
    assert (w.tolist(), other.tolist()) == ([1, 3], [2, 4])


def test_an_assigned_rate_keeps_the_groups_in_proportion():
    a, b = Tensor([0.0]), Tensor([0.0])
    optimizer = clopt.tinygrad.SGD([{"params": [a]}, {"params": [b], "lr": 0.25}], 1.0)
    optimizer.lr *= 0.5
    a.grad = b.grad = Tensor([1.0])
    optimizer.step()
    assert (a.item(), b.item()) == (-0.5, -0.125)


@pytest.mark.parametrize(
    ("name", "values", "keywords"),
    [
        ("Adam", (0.05, 0.5), {"b2": 0.7, "fused": False, "device": "CL"}),
        ("AdamW", (0.05, 0.5, 0.7, 0.1, 0.3), {}),
        ("SGD", (0.05, 0.5, 0.1, True, True), {}),
        ("LAMB", (0.05,), {"b2": 0.7, "adam": True}),
        ("LARS", (0.05, 0.5, 0.1), {"tcoef": 0.5, "classic": True}),
        ("LARS", (0.05, 0.5, 0.1), {"tcoef": 0}),
    ],
)
def test_tinygrads_own_spellings(name, values, keywords):
    results = []
    for module in (clopt.tinygrad, nn.optim):
        optimizer = getattr(module, name)([p := Tensor([1.0, -2.0])], *values, **keywords)
        for grad in (3.0, -1.0, 2.0):
            p.grad = Tensor([grad, 1.0]).realize()
            optimizer.step()
            optimizer.lr.assign(optimizer.lr * 0.5).realize()
        results.append(p.numpy())
    np.testing.assert_allclose(*results, rtol=1e-5)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "LAMB", "LARS", "Muon"])
def test_tinygrads_own_defaults(name):
    shapes, moves = [(64, 4), (4,)], []
    for module in (clopt.tinygrad, nn.optim):
        params = list(map(Tensor, start := normal(shapes, scale=0.01)))
        optimizer = getattr(module, name)(params)
        for step in (1, 2):
            for param, grad in zip(params, normal(shapes, step, scale=1e-3), strict=True):
                param.grad = Tensor(grad).realize()
            optimizer.step()
        moves.append([param.numpy() - w for param, w in zip(params, start, strict=True)])
    for got, wanted in zip(*moves, strict=True):
        # On a GPU, Muon's products are in bfloat16. LARS moves a weight by a few last bits.
        assert np.linalg.norm(got - wanted) < 0.04 * np.linalg.norm(wanted)
    if name == "LARS":
        group = clopt.tinygrad.LARS(params).param_groups[0]
        assert (group["lr"], group["weight_decay"]) == pytest.approx(
            (optimizer.lr.item(), optimizer.wd)
        )


def test_a_scheduler_may_not_overwrite_a_schedule():
    optimizer = clopt.tinygrad.SGD([Tensor([0.0])], lambda step: 0.25)
    optimizer.lr.assign(Tensor([2.0])).realize()
    with pytest.raises(TypeError, match="use one or the other"):
        moves(optimizer)
    optimizer.lr = Tensor([2.0])
    assert moves(optimizer) == [2]


def test_tinyjit_cannot_freeze_the_loss_scale():
    p, scaler = Tensor([0.0], dtype=dtypes.float16), clopt.LossScaler(8)
    optimizer = clopt.tinygrad.SGD([p], 1.0, scaler=scaler)

    @TinyJit
    def iteration():
        optimizer.zero_grad()
        return (p.float().sum() * scaler.scale).backward().realize(*optimizer.schedule_step())

    iteration()
    with pytest.raises(clopt.Error, match="scale_loss"):
        iteration()


def test_spellings_that_are_refused():
    params = [Tensor([1.0])]
    with pytest.raises(TypeError, match="two values for 'betas'"):
        clopt.tinygrad.Adam(params, b1=0.5, betas=(0.5, 0.5))
    with pytest.raises(ValueError, match="nesterov"):
        clopt.tinygrad.LARS(params, 0.1, nesterov=True)
    with pytest.raises(ValueError, match="leave out device"):
        clopt.tinygrad.SGD(params, device="CPU")


def test_float16_under_the_jit_follows_the_live_scale():
    p, scaler = Tensor([0.0], dtype=dtypes.float16), clopt.LossScaler(2**20, growth_interval=99)
    optimizer = clopt.tinygrad.SGD([p], 1.0, scaler=scaler)

    @TinyJit
    def iteration():
        optimizer.zero_grad()
        loss = p.float().sum()
        optimizer.scale_loss(loss).backward()
        return loss.realize(*optimizer.schedule_step())

    for _ in range(12):
        iteration()
    assert (optimizer.steps, p.numpy()[0], scaler.scale) == (7, -7, 2**15)


def two_groups():
    return clopt.tinygrad.SGD(
        [{"params": [Tensor([0.0])]}, {"params": [Tensor([0.0])], "lr": 0.25}], 1.0
    )


def moves(optimizer):
    before = [param.item() for param in optimizer.params]
    for param in optimizer.params:
        param.grad = Tensor([1.0])
    optimizer.step()
    return [old - param.item() for old, param in zip(before, optimizer.params, strict=True)]


def test_proportions_outlast_a_rate_of_0_and_follow_an_edit():
    (first := two_groups()).lr.assign(Tensor([0.0])).realize()
    (resumed := two_groups()).load_state_dict(first.state_dict())
    resumed.lr.assign(Tensor([2.0])).realize()
    assert moves(resumed) == [2, 0.5]
    resumed.param_groups[1]["lr"] = 4
    resumed.lr.assign(Tensor([1.0])).realize()
    assert moves(resumed) == [1, 2]
    resumed.param_groups[0]["lr"] = 8
    resumed.lr *= 0.5
    assert moves(resumed) == [4, 1]


def test_tinygrads_checkpoint_has_the_rate_until_another_is_set():
    (first := two_groups()).lr *= 0.5
    saved = {name: Tensor(t.numpy()) for name, t in nn.state.get_state_dict(first).items()}
    nn.state.load_state_dict(second := two_groups(), saved, verbose=False)
    second.lr *= 0.5
    assert moves(second) == [0.25, 0.0625]
    nn.state.load_state_dict(second, saved, verbose=False)
    second.lr = 2.0
    assert moves(second) == [2, 2]


def test_tinygrads_checkpoint_costs_later_steps_no_wait(monkeypatch):
    reads, read = [], RateTensor._read
    monkeypatch.setattr(RateTensor, "_read", lambda *given: reads.append(0) or read(*given))
    saved = nn.state.get_state_dict(optimizer := two_groups())
    assert (moves(optimizer), reads) == ([1, 0.25], [])
    saved = {name: Tensor(t.numpy()) for name, t in saved.items()} | {"lr": Tensor([2.0])}
    nn.state.load_state_dict(optimizer, saved, verbose=False)
    assert (moves(optimizer), moves(optimizer), reads) == ([2, 0.5], [2, 0.5], [0])
    nn.state.get_state_dict(optimizer)["lr"].assign(Tensor([4.0])).realize()
    assert moves(optimizer) == [4, 1]


@pytest.mark.parametrize("jit", [False, True])
def test_clipping_with_a_limit_that_changes(jit):
    p = Tensor([0.0, 0.0]).realize()
    optimizer = clopt.tinygrad.SGD([p], 1.0, max_grad_norm=1)

    def iteration():
        optimizer.zero_grad()
        (p * Tensor([3.0, 4.0])).sum().backward()
        optimizer.step()

    run = TinyJit(iteration) if jit else iteration
    for limit in (1, 1, 1, 2, 2):
        optimizer.max_grad_norm = limit
        run()
    assert p.tolist() == pytest.approx([-7 * 0.6, -7 * 0.8], 1e-5)
    assert optimizer.last_step.grad_norm == pytest.approx(5)


def test_state_is_freed_without_a_collection():
    optimizer = clopt.tinygrad.AdamW([p := Tensor([1.0, 2.0])])
    p.grad = Tensor([1.0, 1.0])
    Tensor.realize(*optimizer.schedule_step())
    core = weakref.ref(optimizer._core)
    gc.disable()
    try:
        del optimizer
        assert core() is None
    finally:
        gc.enable()
