"""The self-check passes a sound card, remembers that, and refuses one with a planted fault."""

from functools import cache

import pytest
import torch
from rdna3 import machine as interpreter
from rdna3 import vector
from streams import forget_cards

import clopt
import clopt.torch
from clopt._devices.cards import driver_card, hip, lanes, staging, sycl
from clopt._devices.cards.stream import Stream
from clopt.torch._backends import self_check


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """The passes that are on disk. There are none at first, though binaries may be."""
    disk = type("Disk", (dict,), {"read": dict.get, "write": dict.__setitem__})()
    disk.key_of = self_check.disk.key_of
    monkeypatch.setattr(self_check, "disk", disk)
    return disk


def step():
    (weight := torch.ones(3, requires_grad=True)).grad = torch.ones(3)
    clopt.torch.SGD([weight], 0.5).step()
    return weight.tolist()


def test_a_pass_is_remembered_until_something_changes(machine, passes, monkeypatch):
    runs, real = [], self_check.first_fault
    monkeypatch.setattr(self_check, "first_fault", lambda *where: runs.append(1) or real(*where))
    random = torch.get_rng_state()
    for version, count in (("1", 1), ("1", 1), ("2", 2)):
        monkeypatch.setattr(torch, "__version__", version)
        forget_cards(monkeypatch)
        assert (step(), len(runs), len(passes)) == ([0.5] * 3, count, count)
    assert random.equal(torch.get_rng_state())


def test_it_runs_under_autocast_and_in_inference_mode(machine):
    with torch.autocast("cpu"), torch.inference_mode():
        loss = clopt.torch.cross_entropy(torch.zeros(1, 2), torch.tensor([0]))
    assert loss.exp().item() == pytest.approx(2)


def test_it_is_not_captured(rocm):
    logits, target = torch.zeros(1, 2), torch.tensor([0])
    with pytest.raises(ValueError, match="run the same call once before the capture"):
        rocm.capture(lambda: clopt.torch.cross_entropy(logits, target))


def wrong_argument_offset(monkeypatch):
    real = driver_card._Arguments.set
    monkeypatch.setattr(driver_card._Arguments, "set", lambda own, k, x: real(own, k ^ (k < 2), x))


def wrong_table_entry(monkeypatch):
    monkeypatch.setitem(hip.SYMBOLS, "wait_for_event", "hipEventQuery")


def swapped_copies(monkeypatch):
    monkeypatch.setitem(hip.SYMBOLS, "download", "hipMemcpyHtoDAsync")


def dropped_wait_for_an_event(monkeypatch):
    monkeypatch.setattr(driver_card.DriverCard, "wait_for_event", lambda *_: None)


def dropped_wait_for_a_stream(monkeypatch):
    monkeypatch.setattr(driver_card.DriverCard, "wait_for_stream", lambda *_: None)


def dropped_wait_between_streams(monkeypatch):
    monkeypatch.setattr(driver_card.DriverCard, "follow", lambda *_: None)


def lost_uploads(monkeypatch):
    monkeypatch.setattr(staging.Staging, "upload", lambda *_: None)


def launches_on_the_default_stream(monkeypatch):
    monkeypatch.setattr(Stream, "_switch_to_current", lambda _: 0)


def barriers_that_do_not_wait(monkeypatch):
    real = interpreter.Kernel._run_to_a_stop

    def run_through(kernel, wave):
        while real(kernel, wave) == "s_barrier":
            pass

    monkeypatch.setattr(interpreter.Kernel, "_run_to_a_stop", run_through)


def inexact_exponentials(monkeypatch):
    real = vector.OPERATIONS["exp"]
    monkeypatch.setitem(vector.OPERATIONS, "exp", lambda x: real(x * 1.001))
    monkeypatch.setattr(interpreter, "_compiled", cache(interpreter._compiled.__wrapped__))


def assert_refused(passes, device):
    (weight := torch.ones(3, requires_grad=True)).grad = torch.ones(3)
    with pytest.raises(ValueError, match=r"params\[0\].*failed clopt's self-check") as refusal:
        clopt.torch.SGD([weight], 0.5).step()
    for part in ("offload=True", device, "fault: ", "driver: ", "compiler: ", torch.__version__):
        assert part in str(refusal.value)
    with pytest.raises(ValueError, match=r"(?s)self-check.*torch.nn.functional.cross_entropy"):
        clopt.torch.cross_entropy(torch.zeros(1, 2), torch.tensor([0]))
    assert (weight.tolist(), passes) == ([1] * 3, {})


@pytest.mark.parametrize(
    "plant",
    [
        wrong_argument_offset,
        wrong_table_entry,
        swapped_copies,
        dropped_wait_for_an_event,
        dropped_wait_for_a_stream,
        dropped_wait_between_streams,
        lost_uploads,
        launches_on_the_default_stream,
        barriers_that_do_not_wait,
        inexact_exponentials,
    ],
)
def test_a_sabotaged_amd_card_is_refused(rocm, passes, monkeypatch, plant):
    plant(monkeypatch)
    assert_refused(passes, "an interpreted Radeon")
    rocm.hip.faults.clear()


@pytest.mark.parametrize("dropped", ["fork", "join"])
def test_a_card_whose_lanes_do_not_wait_is_offloaded_through_copies(
    rocm, passes, monkeypatch, dropped
):
    monkeypatch.setattr(lanes.Lanes, dropped, lambda *_: None)
    rocm.eager_lanes = dropped == "fork"
    (weight := torch.ones(3, requires_grad=True)).grad = torch.ones(3)
    (optimizer := clopt.torch.SGD([weight], 0.5, offload=True)).step()
    assert (weight.tolist(), optimizer._parts.backend.in_place) == ([0.5] * 3, False)
    assert len(passes) == 1  # Stepping in place is still allowed.


def test_a_sabotaged_intel_card_is_refused(xpu, passes, monkeypatch):
    real = sycl._Arguments.set

    def off_by_one(own, index, value):
        real(own, index, value if value is None or hasattr(value, "address") else value + 1)

    monkeypatch.setattr(sycl._Arguments, "set", off_by_one)
    assert_refused(passes, "ocloc")
