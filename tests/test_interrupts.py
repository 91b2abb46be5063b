"""Wherever Ctrl-C or an error falls, a change is whole or not made, through every interface."""

import copy

import numpy as np
import pytest
import torch
from support import bits, frozen, interrupted, normal
from tinygrad import Context, Tensor

import clopt
import clopt.tinygrad
import clopt.torch
from clopt._tinygrad import drivers

# Python drops an exception that falls in a destructor, and says so.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

SHAPES = [(3, 5), (40,), (7,)]


def options():
    scaler = clopt.LossScaler(1, growth_interval=2)
    return {"lr": clopt.schedules.linear(0.1, 9), "scaler": scaler}


class Core:
    def __init__(self, place=list, **more):
        self.place, self.weights = place, place(normal(SHAPES))
        self.optimizer = clopt.ScheduleFreeAdamW(self.weights, **options() | more)

    def step(self):
        self.optimizer.step(self.place(normal(SHAPES, 1)))

    def everything(self):
        return list(map(bits, self.weights)), frozen(self.optimizer.state_dict())


class Torch:
    def __init__(self, **more):
        self.weights = [torch.tensor(w, requires_grad=True) for w in normal(SHAPES)]
        self.optimizer = clopt.torch.ScheduleFreeAdamW(self.weights, **options() | more)

    def step(self):
        for weight, grad in zip(self.weights, normal(SHAPES, 1), strict=True):
            weight.grad = torch.tensor(grad)
        self.optimizer.step()

    def everything(self):
        saved = self.optimizer.state_dict()
        state = {k: {n: t.tolist() for n, t in e.items()} for k, e in saved["state"].items()}
        return [w.tolist() for w in self.weights], state, saved["param_groups"]


class Tinygrad:
    def __init__(self):
        drivers.offer(clopt.default_queue())
        self.weights = [Tensor(w, device="CL") for w in normal(SHAPES)]
        self.optimizer = clopt.tinygrad.ScheduleFreeAdamW(self.weights, **options())

    def step(self):
        for weight, grad in zip(self.weights, normal(SHAPES, 1), strict=True):
            weight.grad = Tensor(grad, device="CL").realize()
        with Context(TRAINING=1):
            self.optimizer.step()

    def everything(self):
        return [w.tolist() for w in self.weights], frozen(self.optimizer.state_dict())


INTERFACES = {
    "numpy": lambda _: Core(),
    "device": lambda _: Core(clopt.to_device),
    "staged": lambda impose: Core(queue=impose(uses_host_memory=False)),
    "torch": lambda _: Torch(),
    "torch-staged": lambda impose: Torch(queue=impose(uses_host_memory=False)),
    "offload": lambda _: Torch(offload=True),
    "tinygrad": lambda _: Tinygrad(),
}


def first_step(run):
    return run.step


def later_step(run):
    run.step()
    return run.step


def to_eval(run):
    run.step()
    return run.optimizer.eval


def load(run):
    run.step()
    saved = copy.deepcopy(run.optimizer.state_dict())
    saved["param_groups"][0]["eps"] = 0.5
    run.step()
    run.step()
    return lambda: run.optimizer.load_state_dict(saved)


@pytest.mark.parametrize("prepare", [first_step, later_step, to_eval, load])
@pytest.mark.parametrize("interface", INTERFACES)
def test_a_change_is_whole_or_not_made(impose, monkeypatch, interface, prepare):
    monkeypatch.setattr("clopt.torch._backends.copied._LEAST_BUCKET", 1)

    def outcome(line, error=KeyboardInterrupt):
        """How things stand after the change, and one step later."""
        change = prepare(run := INTERFACES[interface](impose))
        ran = interrupted(change, line, error) if line else 0
        now = run.everything()
        run.optimizer.train()
        run.step()
        return ran, (now, run.everything())

    outcome(-1)  # This one compiles.
    (lines, whole), (_, not_made) = outcome(-1), outcome(0)
    assert whole != not_made
    # Most of a call only prepares. It is the end that changes things.
    places = {*np.linspace(1, lines, 8, dtype=int), *range(lines, max(lines - 400, 0), -13)}
    errors = [KeyboardInterrupt, TimeoutError]
    found = {line: outcome(line, errors[k % 2])[1] for k, line in enumerate(sorted(places))}
    assert [line for line, each in found.items() if each not in (whole, not_made)] == []
    assert whole in found.values()
    assert not_made in found.values()


@pytest.mark.parametrize("interface", ["numpy", "torch"])
def test_the_weights_come_back_from_their_average(interface):
    (run := {"numpy": Core, "torch": Torch}[interface](ema_decay=0.5)).step()
    before = run.everything()

    def visit():
        with run.optimizer.averaged():
            pass

    visit()
    lines = interrupted(visit, -1)
    for line in {*range(1, lines, 29), *range(lines - 5, lines + 1)}:
        interrupted(visit, line)
        assert run.everything() == before, line
    run.step()


def test_a_group_is_added_whole_or_not_at_all():
    def outcome(line):
        optimizer = clopt.SGD([np.zeros(1, np.float32)], 1.0, momentum=0.5)
        added, ones = np.zeros(1, np.float32), np.ones(1, np.float32)
        ran = interrupted(lambda: optimizer.add_param_group({"params": [added]}), line)
        optimizer.step([ones] * (groups := len(optimizer.param_groups)))
        return ran, (groups, added[0])

    lines, _ = outcome(-1)
    assert {outcome(line)[1] for line in range(lines, 0, -5)} == {(1, 0), (2, -1)}


def test_an_edited_rate_holds_wherever_its_first_step_is_interrupted():
    optimizer, grads = clopt.SGD([p := np.zeros(1, np.float32)], 10), [np.ones(1, np.float32)]
    for line in range(1, 400):
        optimizer.lr = 10
        optimizer.step(grads)
        optimizer.lr = 31
        interrupted(lambda: optimizer.step(grads), line)
        p[:] = 0
        optimizer.step(grads)
        assert (optimizer.lr, p[0]) == (31, -31), line


def test_a_step_that_cannot_be_finished_stops_the_optimizer_until_a_load(monkeypatch):
    import pyopencl as cl

    real, working = cl.enqueue_nd_range_kernel, [True]

    def enqueue(queue, kernel, *sizes):
        if kernel.function_name == "update" and not working:
            raise cl.RuntimeError(cl._cl._ErrorRecord("clEnqueueNDRangeKernel", -5, ""))
        return real(queue, kernel, *sizes)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", enqueue)
    (run := Core()).step()
    saved = run.optimizer.state_dict()
    working.clear()
    with pytest.raises(clopt.DeviceError):
        run.step()
    working.append(True)
    for call in (run.step, run.optimizer.state_dict):
        with pytest.raises(clopt.Error, match=r"halfway.*checkpoint"):
            call()
    run.optimizer.load_state_dict(saved)
    run.step()
    assert run.optimizer.steps == 2
