"""offload=True on a stream: state in pinned host memory, and the same bits as on the card."""

import copy
import gc
import io

import pytest
import table
import test_gradient_release as release
import torch
from float64_steps import STORED
from streams import OnTheCpu, stream  # noqa: F401
from support import THREE_BYTES, counted

import clopt
import clopt.torch
from clopt._devices.cards import lanes, staging

# ruff: noqa: F811

SHAPES = [(130, 300), (5,), (0,), (33, 7), (), (20_001,)]
SEVEN_BYTES = {"master_bits": 24, "state_dtype": "int8"}


@pytest.fixture(autouse=True)
def small_lanes(monkeypatch):
    """So that the larger tensors here take several launches."""
    monkeypatch.setattr(lanes, "LEAST_BYTES", 2**15)


@pytest.fixture
def driver(monkeypatch):
    return OnTheCpu(monkeypatch, "cpu-shape").driver


def make(device, name="AdamW", dtype="float32", shapes=SHAPES, **options):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(s, generator=generator).to(device, getattr(torch, dtype)) for s in shapes]
    return params, getattr(clopt.torch, name)([p.requires_grad_() for p in params], **options)


def go(params, optimizer, steps=range(3)):
    """The second weight sits out a step, which leaves a gap between its neighbours' state."""
    for step in steps:
        generator = torch.Generator().manual_seed(1 + step)
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        params[1].grad = None if step == 1 else params[1].grad
        optimizer.step()
    return params, optimizer


def assert_same(ours, theirs):
    got, wanted = (
        (params, optimizer.state_dict()["state"], optimizer.steps)
        for params, optimizer in (ours, theirs)
    )
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False)


def pinned_bytes(driver):
    return sum(memory.size for memory in driver.pinned.values()) - staging.RING_BYTES


def go_by_backward(params, optimizer):
    """The largest weights get their gradients first, so that they are updated on lanes."""
    for step in range(3):
        taken = [p for k, p in enumerate(params) if (k, step) != (1, 1)]
        sum(p.float().sin().sum() for p in sorted(taken, key=torch.numel)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return params, optimizer


def check(device, *arguments, **options):
    run = go_by_backward if options.get("gradient_release") else go
    on_host, on_card = (run(*make(device, *arguments, offload=x, **options)) for x in (True, False))
    assert_same(on_host, on_card)
    assert all(value.is_cpu for entry in on_host[1].state.values() for value in entry.values())


@pytest.mark.parametrize("stream", ["cpu-shape", "cuda"], indirect=True)
@pytest.mark.parametrize("name", table.TABLE)
def test_every_optimizer(stream, name):
    check(stream.device, name, **table.options_of(name))
    if name != "Prodigy":  # It needs all gradients at once.
        check(stream.device, name, gradient_release=True, **table.options_of(name))


@pytest.mark.parametrize("format_name", STORED)
@pytest.mark.parametrize("stream", ["nvidia-shape", "cuda"], indirect=True)
def test_every_format_with_clipping_a_schedule_and_an_average(stream, format_name):
    dtype, storage = STORED[format_name]
    options = {"lr": clopt.schedules.cosine(0.1, 5), "max_grad_norm": 1, "ema_decay": 0.5}
    check(stream.device, "AdamW", dtype, **storage, **options)
    released = options | {"max_grad_norm": None, "gradient_release": True}
    check(stream.device, "AdamW", dtype, **storage, **released)


def test_the_average_and_the_modes(stream):
    def weights(offload):
        params, optimizer = go(
            *make(stream.device, "ScheduleFreeAdamW", lr=0.1, ema_decay=0.5, offload=offload)
        )
        with optimizer.averaged():
            averaged = [p.detach().clone() for p in params]
        optimizer.eval()
        return averaged, params, optimizer.ema()

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)


def test_it_resumes_and_copies_and_exchanges_state_with_the_card(stream):
    def start(offload):
        return make(stream.device, "AdamW", "bfloat16", offload=offload, **THREE_BYTES)

    straight = go(*start(False), range(5))
    for saver, loader in (True, True), (True, False), (False, True):
        before = go(*start(saver))
        torch.save(before[1].state_dict(), file := io.BytesIO())
        params, optimizer = start(loader)
        torch._foreach_copy_([p.data for p in params], [p.data for p in before[0]])
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert_same(go(params, optimizer, range(3, 5)), straight)
        assert_same(go(*copy.deepcopy(before), range(3, 5)), straight)


def test_a_steady_step_does_not_wait(stream):
    _, optimizer = go(*make(stream.device, offload=True, max_grad_norm=1))
    with stream.busy():
        optimizer.step()


def test_state_that_someone_holds_is_current_after_each_step(stream):
    params, optimizer = go(*make(stream.device, "SGD", lr=1, momentum=1, offload=True))
    held = optimizer.state[params[0]]["momentum_buffer"].zero_()
    params[0].grad.fill_(1)
    if stream.device == "cuda":
        torch.cuda._sleep(2**28)
    else:
        stream.driver.log.clear()
    optimizer.step()
    assert held.eq(1).all()
    assert stream.device == "cuda" or stream.driver.log[-1] == ("the host", "follows", 7)


def test_a_change_of_mode_waits_before_the_state_is_saved(driver):
    _, optimizer = go(*make("cpu", "ScheduleFreeAdamW", lr=0.1, offload=True))
    driver.log.clear()
    optimizer.eval()
    optimizer.state_dict()
    assert ("the host", "follows", 7) in driver.log


def test_a_graph(stream):
    def replayed(offload):
        params, optimizer = go(*make(stream.device, offload=offload, capturable=True))
        replay = stream.capture(optimizer.step)
        for _ in range(3):
            replay()
        return params, optimizer

    assert_same(ours := replayed(True), replayed(False))
    assert ours[1].steps == 6


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_gradient_release(stream, name):
    def trained(**options):
        model = release.Model().to(stream.device)
        return release.train(*release.make(getattr(clopt.torch, name), model, **options), passes=2)

    got, wanted = (
        (m.state_dict(), o.state_dict()["state"])
        for m, o in (trained(offload=True), trained(offload=False))
    )
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False)


def test_a_window_holds_no_state_of_a_weight_that_is_left_out(driver, monkeypatch):
    """Another lane might be updating that, and the copy back would undo it."""
    launches = counted(monkeypatch, lanes.Lanes, "launch")
    shapes = [(9,), (3,), (9,), (5,), (900,)]
    params, _alive = make("cpu", shapes=shapes, offload=True, gradient_release=True)
    sum(params[k].sum() for k in (1, 4, 3, 2, 0)).backward()
    assert [windows[0].nbytes for *_, windows, _ in launches] == [4 * 9, 4 * (16 + 16 + 900)]


def test_gradient_release_through_copies():
    ours = release.train(*release.make(offload=True))
    release.assert_same(ours, release.train(*release.make(release=False)))


def test_updates_run_beside_the_backward_pass_and_few_gradients_wait(driver):
    model, _alive = release.train(*release.make(offload=True), range(2))
    gradients, alive = [], []

    def note(grad):
        alive.append(sum(not each.expired() for each in gradients))

    def watch(param):
        storage = param.grad.untyped_storage()
        gradients.append(torch.multiprocessing.reductions.StorageWeakRef(storage))

    for block in model.blocks:
        if block[0].weight.requires_grad:
            block[0].weight.register_hook(note)
            block[0].weight.register_post_accumulate_grad_hook(watch)
    driver.log.clear()
    model(0).backward()
    waits = [entry[0] == 7 for entry in driver.log]
    assert waits.index(True) >= 2 * lanes.COUNT  # Two buckets start before the first is awaited.
    assert waits[-lanes.COUNT :] == [True] * lanes.COUNT  # The pass ends by waiting for all.
    assert len(alive) == 11 and 3 <= max(alive) <= 6  # Three buckets hold one or two each.
    assert sum(not each.expired() for each in gradients) <= 2


def test_a_backward_pass_that_fails_waits_for_its_updates(driver):
    model, _alive = release.train(*release.make(offload=True), range(2))
    model.blocks[0][0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(0).backward()
    assert set(driver.log[-lanes.COUNT :]) == {(7, "follows", lane) for lane in driver.lanes}


def test_the_memory_of_a_plan_is_kept_for_the_lanes(driver):
    """The cache may drop a plan while they still run it."""
    release.train(*release.make(offload=True), range(1))
    assert {frozenset(users) for users in driver.users.values()} == {frozenset({7, *driver.lanes})}


@pytest.mark.parametrize("edit", ["delete", "replace"])
def test_an_edit_of_the_state_pins_no_more(driver, edit):
    def edited(offload):
        params, optimizer = go(*make("cpu", offload=offload))
        addresses = set(driver.pinned)
        if edit == "delete":
            del optimizer.state[params[0]]
        else:
            optimizer.state[params[0]]["exp_avg"] = torch.ones(SHAPES[0])
        go(params, optimizer)
        assert set(driver.pinned) == addresses
        return params, optimizer

    assert_same(edited(True), edited(False))


def test_it_pins_what_is_needed_and_frees_it(driver):
    gc.disable()
    try:
        params, optimizer = go(*make("cpu", "AdamW", "bfloat16", offload=True, **SEVEN_BYTES))
        assert 0 < pinned_bytes(driver) - optimizer.state_nbytes < 100 * len(params)
        del optimizer
        assert pinned_bytes(driver) == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("what", ["a copy", "its own", "a copy, while the state is held"])
def test_a_load_pins_no_more_unless_the_old_state_is_held(driver, what):
    params, optimizer = go(*make("cpu", offload=True))
    saved, addresses = copy.deepcopy(optimizer.state_dict()), set(driver.pinned)
    go(params, optimizer)
    held = optimizer.state[params[0]]["exp_avg"][1:] if "held" in what else torch.zeros(0)
    before = held.clone()
    optimizer.load_state_dict(optimizer.state_dict() if what == "its own" else saved)
    assert (set(driver.pinned) == addresses) == ("held" not in what)
    assert optimizer.steps == (6 if what == "its own" else 3)
    assert held.equal(before)


def test_a_host_that_cannot_pin_so_much(driver, monkeypatch):
    params, optimizer = go(*make("cpu", offload=True))
    before, allocate, allowed = pinned_bytes(driver), driver.allocate_pinned, iter([1, 1, 0] * 2)

    def scarce(*arguments):
        allocate(*arguments)
        driver.failing = set() if next(allowed) else {"allocate_pinned"}

    monkeypatch.setattr(driver, "allocate_pinned", scarce)
    large = [torch.zeros(2**20, requires_grad=True)]
    for attempt in (
        lambda: clopt.torch.Adam(large, amsgrad=True, offload=True),
        lambda: optimizer.add_param_group({"params": large, "amsgrad": True}),
    ):
        driver.failing = set()
        with pytest.raises(torch.OutOfMemoryError, match=r"not pin 12\.0 MiB.*state_dtype") as kept:
            attempt()
        assert (pinned_bytes(driver), kept.type.__mro__[1]) == (before, clopt.DeviceError)
    assert_same(go(params, optimizer, range(3, 5)), go(*make("cpu"), range(5)))


def test_a_card_that_cannot_run_the_kernels_is_stepped_through_copies(driver):
    driver.failing.add("load_module")
    params, optimizer = make("cpu", "SGD", lr=1, offload=True)
    wanted = [p.detach() - 1 for p in params]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    torch.testing.assert_close(params, wanted)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_busy_lanes_and_an_allocator_that_reuses_memory_at_once(on_a_side_stream):
    """The lanes lag far behind, while each freed gradient's memory is filled with NaN."""

    def trained(offload):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(24))).cuda()
        optimizer = clopt.torch.AdamW(model.parameters(), gradient_release=True, offload=offload)

        def press(grad):
            [torch.full_like(grad, torch.nan) for _ in range(8)]

        for layer in model:
            layer.weight.register_hook(press)
        for x in torch.randn(6, 64, 512, device="cuda"):
            loss = model(x).square().mean()
            for handle in optimizer._parts.backend._lanes.streams if offload else ():
                with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
                    torch.cuda._sleep(2**26)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), optimizer.state_dict()["state"]

    with torch.cuda.stream(torch.cuda.Stream() if on_a_side_stream else None):
        got, wanted = trained(True), trained(False)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False)
