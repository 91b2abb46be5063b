"""What a stream asks of a vendor's driver, seen by the stand-in for one."""

import copy

import pytest
import torch
from streams import OnTheCpu

import clopt
import clopt.torch
from clopt._devices.cards import staging


@pytest.fixture
def driver(monkeypatch):
    return OnTheCpu(monkeypatch, "cpu-shape").driver


def stepping(count=1, **options):
    weights = [torch.zeros(1, requires_grad=True) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.ones(1)
    return weights, clopt.torch.SGD(weights, lr=1, **options)


def test_a_new_stream_waits_for_the_last_step(driver):
    (weight,), optimizer = stepping()
    optimizer.step()
    driver.log.clear()
    for driver.current in (7, 8, 8, 7):
        optimizer.step()
    assert driver.log == [(8, "follows", 7), (7, "follows", 8)]
    assert weight.item() == -5
    assert driver.users[optimizer.state[weight]["step"].data_ptr()] == {7, 8}


@pytest.mark.parametrize("captured", [False, True])
def test_a_read_waits_for_the_step_or_for_any_replay(monkeypatch, captured):
    stream, scaler = OnTheCpu(monkeypatch, "cpu-shape"), clopt.LossScaler(1)
    _, optimizer = stepping(scaler=scaler, capturable=True)
    optimizer.step()
    if captured:
        stream.capture(optimizer.step)()
    stream.driver.log.clear()
    assert scaler.scale == 1
    assert stream.driver.log == [("the host", "follows", 7)]


def test_a_wait_is_refused_during_a_capture(monkeypatch):
    stream = OnTheCpu(monkeypatch, "cpu-shape")
    _, optimizer = stepping(capturable=True)
    with pytest.raises(clopt.Error, match="only a step or a loss can be captured"):
        stream.capture(lambda: (optimizer.step(), optimizer.steps))


def test_contexts_and_events_do_not_pile_up(driver):
    _, optimizer = stepping()
    for _ in range(50):
        optimizer.step()
    assert driver.contexts == 0
    assert len(driver.events) < 5


def test_a_launch_that_fails_first_changes_nothing(driver):
    (weight,), optimizer = stepping()
    optimizer.step()
    driver.failing.add("launch")
    with pytest.raises(clopt.DeviceError, match=r"not be launched.*ILLEGAL_ADDRESS.*offload=True"):
        optimizer.step()
    assert (weight.item(), optimizer.steps, driver.contexts) == (-1, 1, 0)
    driver.failing.clear()
    optimizer.step()
    assert (weight.item(), optimizer.state[weight]["step"]) == (-2, 2)


def test_a_launch_that_fails_later_is_reported_until_a_load(driver, monkeypatch):
    (weight,), optimizer = stepping()
    optimizer.step()
    saved, launch = copy.deepcopy(optimizer.state_dict()), driver.launch
    monkeypatch.setattr(driver, "launch", lambda *a: (launch(*a), driver.failing.add("launch")))
    with pytest.raises(clopt.DeviceError, match="could not be launched"):
        optimizer.step()
    monkeypatch.setattr(driver, "launch", launch)
    driver.failing.clear()
    with pytest.raises(clopt.Error, match="failed halfway"):
        optimizer.step()
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert (weight.item(), optimizer.steps) == (-2, 2)


def test_a_failed_call_is_named(driver):
    driver.failing.add("fill")
    with pytest.raises(clopt.DeviceError, match="fill failed on a stand-in: ILLEGAL_ADDRESS"):
        stepping()
    assert driver.contexts == 0


def test_a_kernel_that_does_not_load_points_to_offload(driver):
    driver.failing.add("load_module")
    with pytest.raises(ValueError, match=r"params\[0\].*did not load a kernel.*offload=True"):
        stepping()


def test_addresses_that_take_several_uploads(driver, monkeypatch):
    monkeypatch.setattr(staging, "RING_BYTES", 128)
    weights, optimizer = stepping(10)
    optimizer.step()
    old = [weight.grad for weight in weights]
    for k, weight in enumerate(weights):
        weight.grad = old[k] * k
    optimizer.step()
    assert [weight.item() for weight in weights] == [-1 - k for k in range(10)]


def test_a_queue_is_refused(driver):
    with pytest.raises(ValueError, match="leave out queue"):
        clopt.torch.SGD([torch.zeros(1, requires_grad=True)], queue=clopt.default_queue())


def test_a_scaler_follows_the_weights_to_another_device(monkeypatch):
    (a, b), scaler = torch.zeros(2, 1).unbind(), clopt.LossScaler(8, growth_interval=2)
    optimizer, a.grad = clopt.torch.SGD([a, b], lr=1, scaler=scaler), torch.full((1,), 8.0)
    optimizer.step()
    driver = OnTheCpu(monkeypatch, "cpu-shape").driver
    optimizer.param_groups[0]["params"].pop()  # So it chooses its device again, and gets a stream.
    driver.failing.add("load_module")
    array = scaler.array
    with pytest.raises(ValueError, match="did not load"):
        optimizer.step()
    assert scaler.array is array
    driver.failing.clear()
    optimizer.step()
    assert (a.item(), scaler.scale, optimizer.scale_loss(torch.ones(())).item()) == (-2, 16, 16)


def test_a_change_that_failed_halfway_is_not_forgotten_with_a_weight(driver):
    _, optimizer = stepping(2)
    driver.failing.add("record_event")
    with pytest.raises(clopt.DeviceError, match="record_event"):
        optimizer.step()
    driver.failing.clear()
    optimizer.param_groups[0]["params"].pop()
    with pytest.raises(clopt.Error, match="failed halfway"):
        optimizer.step()
