"""An optimizer is an ordinary Python object: in subclasses, under inspection, and in memory."""

import inspect
import weakref

import numpy as np
import pytest
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.cli import LightningCLI
from tinygrad import Tensor

import clopt
import clopt.tinygrad
import clopt.torch
from clopt._adapters import built_in


def one_step(module, kind):
    """Where a weight of 0 ends after one step with a gradient of 4, and the optimizer."""
    if module is clopt:
        (optimizer := kind([weight := np.zeros(1, "f")])).step([np.full(1, 4, "f")])
    elif module is clopt.torch:
        optimizer = kind([weight := torch.zeros(1, requires_grad=True)])
        weight.grad = torch.full((1,), 4.0)
        optimizer.step()
    else:
        optimizer = kind([weight := Tensor([0.0], device="CL")])
        weight.grad = Tensor([4.0], device="CL")
        optimizer.step()
    return weight.item()


MODULES = pytest.mark.parametrize("module", [clopt, clopt.torch, clopt.tinygrad], ids=str)


@MODULES
def test_a_subclasss_constructor_sets_the_rate_and_the_limit(module):
    class Own(module.SGD):
        def __init__(self, params):
            super().__init__(params, lr=1.0)
            self.lr, self.max_grad_norm = 0.5, 1

    assert one_step(module, Own) == pytest.approx(-0.5)


@MODULES
@pytest.mark.parametrize("name", ["lr", "max_grad_norm"])
def test_a_setting_cannot_come_before_the_constructor(module, name):
    class Own(module.SGD):
        def __init__(self, params):
            setattr(self, name, 1)
            super().__init__(params)

    with pytest.raises(TypeError, match=rf"{name} is .* after super\(\)"):
        one_step(module, Own)


@pytest.mark.parametrize("module", [clopt.torch, clopt.tinygrad], ids=str)
def test_step_is_overridden_on_the_adapters_class(module):
    class _Twice(clopt.SGD):
        def step(self, grads):
            super().step(grads)
            return super().step(grads)

    with pytest.raises(TypeError, match=r"_Twice defines step.*subclass of clopt\.\w+\.adapt"):
        module.adapt(_Twice)

    class Twice(module.SGD):
        def step(self):
            super().step()
            super().step()

    assert one_step(module, Twice) == pytest.approx(-8e-3)


@pytest.mark.parametrize("way", ["vars", "weak reference", "weak reference and .data"])
def test_state_is_followed_however_it_was_reached(way):
    weight = torch.zeros(3, requires_grad=True)
    optimizer, weight.grad = clopt.torch.SGD([weight], lr=1, momentum=0.5), torch.zeros(3)
    optimizer.step()
    buffer, state = weakref.ref(optimizer.state[weight]["momentum_buffer"]), weakref.ref(optimizer)
    for _ in range(3):
        optimizer.step()
    if way == "vars":
        vars(state())["state"][weight]["momentum_buffer"] = torch.full((3,), 2.0)
    elif way == "weak reference":
        buffer().set_(torch.full((3,), 2.0))
    else:
        buffer().data = torch.full((3,), 2.0)
    optimizer.step()
    assert weight.tolist() == [-1] * 3


def _by_a_hook(optimizer):
    seen = []
    with optimizer.register_state_dict_post_hook(lambda _, saved: seen.append(saved["state"][0])):
        optimizer.state_dict()
    return seen[0]


def _by_assigning(optimizer):
    vars(optimizer)["state"] = {optimizer.param_groups[0]["params"][0]: (entry := {"step": 1})}
    entry["momentum_buffer"] = torch.zeros(3)
    optimizer.step()
    return next(iter(vars(optimizer)["state"].values()))


def _by_a_twin(optimizer):
    vars(twin := object.__new__(type(optimizer))).update(vars(optimizer))
    return next(iter(twin.state.values()))


FIRST_READS = {
    "the attribute": lambda optimizer: next(iter(optimizer.state.values())),
    "vars": lambda optimizer: next(iter(vars(optimizer)["state"].values())),
    "a copy of vars": lambda optimizer: dict(vars(optimizer)["state"]).popitem()[1],
    "its own copy": lambda optimizer: vars(optimizer)["state"].copy().popitem()[1],
    "__getstate__": lambda optimizer: next(iter(optimizer.__getstate__()["state"].values())),
    "a hook": _by_a_hook,
    "a twin": _by_a_twin,
    "assigning": _by_assigning,
}


@pytest.mark.parametrize("way", FIRST_READS)
def test_state_is_followed_from_the_first_read_on(way):
    weight = torch.zeros(3, requires_grad=True)
    optimizer, weight.grad = clopt.torch.SGD([weight], lr=1, momentum=0.5), torch.zeros(3)
    optimizer.step()
    entry = FIRST_READS[way](optimizer)
    optimizer.step()
    entry["momentum_buffer"] = torch.full((3,), 2.0)
    optimizer.step()
    assert weight.tolist() == [-1] * 3


def test_a_class_of_the_users_may_have_zeros_name():
    class ZeroRedundancyOptimizer:
        def __init__(self, params):
            self.step = clopt.torch.SGD(params, lr=1, max_grad_norm=2).step

    assert one_step(clopt.torch, ZeroRedundancyOptimizer) == pytest.approx(-2)


def test_a_callers_variables_are_not_kept_alive():
    class Trainer:
        def resume(self):
            alive = weakref.ref(checkpoint := torch.ones(1))
            self.optimizer = clopt.torch.SGD([torch.ones(1, requires_grad=True)])
            self.optimizer.lr = 0.1
            del checkpoint
            return alive()

    assert Trainer().resume() is None


@MODULES
@pytest.mark.parametrize("name", built_in())
def test_a_signature_shows_every_keyword(module, name):
    shown = inspect.signature(getattr(module, name)).parameters
    assert {*getattr(clopt, name).hyperparameters, "state_dtype", "max_grad_norm"} <= shown.keys()
    assert not [each for each in shown.values() if each.kind == each.VAR_KEYWORD]


def test_lightnings_command_line_builds_an_optimizer(monkeypatch):
    pytest.importorskip("jsonargparse")

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

    monkeypatch.setattr("sys.argv", ["train"])
    options = ["betas=[0.8, 0.9]", "weight_decay=0.5", "state_dtype=int8"]
    arguments = ["--optimizer=clopt.torch.AdamW", *(f"--optimizer.{each}" for each in options)]
    cli = LightningCLI(Model, args=arguments, run=False, seed_everything_default=False)
    (group,) = cli.model.configure_optimizers().param_groups
    assert (*group["betas"], group["weight_decay"], group["state_dtype"]) == (0.8, 0.9, 0.5, "int8")


def test_the_core_sends_a_frameworks_tensors_to_its_adapter():
    with pytest.raises(TypeError, match=r"params\[0\] is a Parameter.*clopt\.torch\.AdamW"):
        clopt.AdamW(torch.nn.Linear(2, 2).parameters())
    with pytest.raises(TypeError, match=r"params\[0\] is a Tensor.*clopt\.tinygrad\.AdamW"):
        clopt.AdamW([Tensor([1.0])])
