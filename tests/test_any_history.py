"""Any mixture of steps, edits, saves, loads, copies and failures follows float64 torch."""

import copy
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import can_offload, interrupted, normal

import clopt
import clopt.torch

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

SHAPES, MAX_NORM = [(4, 4), (33,), (2, 3)], 3.0
EDITS = st.one_of(
    st.tuples(st.just("lr"), st.sampled_from([0.0, 0.01, 0.1])),
    st.tuples(st.just("weight_decay"), st.sampled_from([0.0, 0.5])),
    st.tuples(st.just("betas"), st.sampled_from([(0.5, 0.9), (0.9, 0.999)])),
    st.tuples(st.just("maximize"), st.booleans()),
)
INTERFACES = ["core", "torch", "offload"] if can_offload() else ["core", "torch"]
FAILURES = st.one_of(
    st.none(),
    st.tuples(st.just("Ctrl-C"), st.integers(1, 900) | st.integers(1, 6000)),
    st.tuples(st.just("memory"), st.integers(0, 6)),
)


def attempt(call, failure):
    if failure is None:
        call()
    elif failure[0] == "Ctrl-C":
        interrupted(call, failure[1])
    else:
        error = cl.MemoryError(cl._cl._ErrorRecord("clCreateBuffer", -4, ""))
        real, spare = cl.Buffer, iter(range(failure[1]))

        def allocate(*arguments, **options):
            if next(spare, None) is None:
                raise error
            return real(*arguments, **options)

        with mock.patch.object(cl, "Buffer", allocate):
            try:
                call()
            except clopt.DeviceError as raised:
                assert "out of memory" in str(raised)


class History(RuleBasedStateMachine):
    """The weights are NumPy arrays, which the adapter sees as tensors."""

    @initialize(interface=st.sampled_from(INTERFACES))
    def start(self, interface):
        self.weights, self.steps, self.saved, self.draws = normal(SHAPES), 0, None, 0
        self.reference = torch.optim.AdamW(
            self.groups([torch.tensor(w, dtype=torch.float64) for w in self.weights]), 0.05
        )
        self.make(interface)

    def groups(self, tensors):
        return [{"params": tensors[:2]}, {"params": tensors[2:], "lr": 0.02}]

    def make(self, interface):
        self.interface = interface
        if interface == "core":
            self.optimizer = clopt.AdamW(self.groups(self.weights), 0.05, max_grad_norm=MAX_NORM)
        else:
            # The last is frozen until it has a gradient.
            tensors = [
                torch.from_numpy(w).requires_grad_(k < 2) for k, w in enumerate(self.weights)
            ]
            self.optimizer = clopt.torch.AdamW(
                self.groups(tensors), 0.05, max_grad_norm=MAX_NORM, offload=interface == "offload"
            )

    def params(self, optimizer):
        return [param for group in optimizer.param_groups for param in group["params"]]

    @rule(present=st.lists(st.booleans(), min_size=3, max_size=3), bad=st.booleans(), how=FAILURES)
    def step(self, present, bad, how):
        self.draws += 1
        grads = [
            g if on else None for g, on in zip(normal(SHAPES, self.draws), present, strict=True)
        ]
        if bad := bad and present[1]:
            grads[1][0] = np.nan
        if self.interface == "core":
            attempt(lambda: self.optimizer.step(grads), how)
        else:
            for param, grad in zip(self.params(self.optimizer), grads, strict=True):
                param.grad = None if grad is None else torch.tensor(grad)
            attempt(self.optimizer.step, how)
        if not bad and (how is None or self.optimizer.steps > self.steps):
            for param, grad in zip(params := self.params(self.reference), grads, strict=True):
                param.grad = None if grad is None else torch.tensor(grad, dtype=torch.float64)
            torch.nn.utils.clip_grad_norm_(params, MAX_NORM)
            self.reference.step()
            self.steps += 1

    @rule(group=st.integers(0, 1), edit=EDITS)
    def edit(self, group, edit):
        for optimizer in (self.optimizer, self.reference):
            optimizer.param_groups[group].update([edit])

    @rule()
    def transpose_a_weight_in_place(self):
        if self.interface == "core":
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self.weights[0].strides = self.weights[0].strides[::-1]
        else:
            self.params(self.optimizer)[0].data = self.params(self.optimizer)[0].data.t()
            self.weights[0] = self.weights[0].T
        self.params(self.reference)[0].data = self.params(self.reference)[0].data.t()

    @rule(through_a_file=st.booleans())
    def save(self, through_a_file):
        if through_a_file and self.interface == "core":
            with tempfile.TemporaryDirectory() as folder:
                self.optimizer.save(Path(folder, "state"))
                self.optimizer.load(Path(folder, "state"))
        self.saved = copy.deepcopy(
            (self.optimizer.state_dict(), self.reference.state_dict(), self.steps)
        )

    @precondition(lambda self: self.saved and self.saved[2] != self.steps)
    @rule(how=FAILURES)
    def load(self, how):
        ours, theirs, steps = copy.deepcopy(self.saved)
        attempt(lambda: self.optimizer.load_state_dict(ours), how)
        if how is None or self.optimizer.steps == steps:
            self.reference.load_state_dict(theirs)
            self.steps = steps

    @rule(interface=st.sampled_from(INTERFACES))
    def go_on_in_another(self, interface):
        saved = self.optimizer.state_dict()
        self.make(interface)
        self.optimizer.load_state_dict(saved)

    @precondition(lambda self: self.interface != "core")
    @rule()
    def go_on_in_a_copy(self):
        self.optimizer = copy.deepcopy(self.optimizer)
        self.weights = [param.detach().numpy() for param in self.params(self.optimizer)]

    @invariant()
    def all_agree(self):
        for weight, wanted in zip(self.weights, self.params(self.reference), strict=True):
            np.testing.assert_allclose(weight, wanted, atol=1e-5)
        ours, theirs = self.optimizer.state_dict(), self.reference.state_dict()
        assert ours["state"].keys() == theirs["state"].keys()
        for index, entry in theirs["state"].items():
            for key, wanted in entry.items():
                np.testing.assert_allclose(ours["state"][index][key], wanted, atol=1e-6)
        for own, wanted in zip(ours["param_groups"], theirs["param_groups"], strict=True):
            assert all(
                own[key] == wanted[key] for key in ("lr", "betas", "weight_decay", "maximize")
            )
        assert self.optimizer.steps == self.steps


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=100, stateful_step_count=30)
