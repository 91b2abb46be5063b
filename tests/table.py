"""Every optimizer with every option. With a reference, a row buys every test of the contract.

The reference is torch's optimizer of that name, or else a function in papers.py.
"""

from collections import defaultdict

import numpy as np
import papers
import torch
from support import normal

import clopt

BETAS, EPS, DECAY = {"betas": (0.6, 0.8)}, {"eps": 0.1}, {"weight_decay": 0.3}
DECOUPLED, MOMENTUM = {"decoupled_weight_decay": True}, {"momentum": 0.8}
CAUTION, FAR = {"caution": True}, {"d0": 0.01}
ADAM = [[BETAS], [EPS], [DECAY], [{"betas": (0.0, 0.0)}, EPS]]

# For each optimizer, a rate and some chains of options. The last option of a chain is the one
# on trial, and the others are what it needs to have an effect.
TABLE = {
    "SGD": (
        0.05,
        [
            [DECAY],
            [MOMENTUM],
            [MOMENTUM, {"dampening": 0.5}],
            [MOMENTUM, {"nesterov": True}],
            [MOMENTUM, DECAY, DECOUPLED],
            [MOMENTUM, {"nesterov": True}, {"lr_in_momentum": True}],
        ],
    ),
    "RMSprop": (
        0.01,
        [
            [{"alpha": 0.5}],
            [EPS],
            [DECAY],
            [MOMENTUM],
            [MOMENTUM, {"centered": True}],
            [DECAY, DECOUPLED],
            [EPS, {"eps_in_sqrt": True}],
            [{"initial_square_avg": 1.0}],
        ],
    ),
    "Adam": (0.05, [*ADAM, [BETAS, {"amsgrad": True}], [DECAY, DECOUPLED], [DECAY, CAUTION]]),
    "AdamW": (0.05, [*ADAM, [BETAS, {"amsgrad": True}], [CAUTION]]),
    "ADOPT": (
        0.05,
        [
            [BETAS],
            [{"eps": 1.0}],
            [DECAY],
            [DECAY, DECOUPLED],
            [{"clip_exp": 0}],
            [EPS, {"clip_exp": None}],
            [CAUTION],
        ],
    ),
    "Adagrad": (0.1, [[{"lr_decay": 0.1}], [DECAY], [{"initial_accumulator_value": 2.0}], [EPS]]),
    "Adadelta": (5.0, [[{"rho": 0.5}], [{"eps": 1e-3}], [DECAY]]),
    "Adamax": (0.05, ADAM),
    "NAdam": (0.05, [*ADAM, [{"momentum_decay": 0.5}], [DECAY, DECOUPLED]]),
    "RAdam": (
        0.05,
        [*ADAM[:3], [{"betas": (0.9, 0.9999)}], [{"betas": (0.5, 0.0)}], [DECAY, DECOUPLED]],
    ),
    "Rprop": (0.05, [[{"etas": (0.3, 1.5)}], [{"step_sizes": (0.03, 0.06)}]]),
    "ASGD": (0.05, [[{"lambd": 0.5}], [{"lambd": 0.5}, {"alpha": 0.1}], [DECAY]]),
    "Adafactor": (
        0.05,
        [
            [{"beta2_decay": -0.2}],
            [{"eps": (2.0, 1e-3)}],
            [{"eps": (None, 3.0)}],
            [{"d": 2.0}],
            [DECAY],
        ],
    ),
    "Lion": (0.02, [[BETAS], [DECAY], [CAUTION]]),
    "LAMB": (0.05, [*ADAM, [{"trust_ratio": False}]]),
    "LARS": (
        5.0,
        [[{"momentum": 0}], [{"trust_coefficient": 0.01}], [DECAY], [{"trust_ratio": False}]],
    ),
    "AdEMAMix": (
        0.05,
        [
            [EPS],
            [DECAY],
            [{"betas": (0.6, 0.8, 0.95)}],
            [{"betas": (0.6, 0.8, 0.95)}, {"alpha": 2}],
            [{"betas": (0.6, 0.8, 0.95)}, {"t_alpha": 8}],
            [{"t_beta3": 8}],
        ],
    ),
    "Muon": (
        0.05,
        [
            [DECAY],
            [{"momentum": 0.5}],
            [{"nesterov": False}],
            [{"ns_coefficients": (2, -1.5, 0.5)}],
            [{"eps": 100.0}],
            [{"ns_steps": 2}],
            [{"adjust_lr_fn": "match_rms_adamw"}],
            [{"use_muon": False}],
            [{"adamw_betas": (0.6, 0.8)}],
            [{"adamw_eps": 0.1}],
            [{"stacked": True}],
            [{"adjust_lr_fn": "tinygrad"}],
        ],
    ),
    "Prodigy": (
        1.0,
        [
            [FAR, BETAS],
            [FAR, {"betas": (0.0, 0.9)}],
            [FAR, {"beta3": 0.5}],
            [FAR, EPS],
            [FAR, DECAY],
            [FAR, DECAY, {"decouple": False}],
            [FAR, {"use_bias_correction": True}],
            [FAR, {"safeguard_warmup": True}],
            [FAR],
            [FAR, {"d_coef": 0.5}],
            [FAR, {"growth_rate": 1.1}],
        ],
    ),
    "ScheduleFreeAdamW": (0.05, [*ADAM[:3], [{"warmup_steps": 5}], [{"weight_lr_power": 0}]]),
}
IN_TORCH = [name for name in TABLE if hasattr(torch.optim, name) and name != "Muon"]  # It rounds.

# Whole chunks and ragged ends in both launch shapes; matrices with and without whole vectors.
SHAPES = [(3, 5), (20001,), (), (130, 160), (2, 3, 7), (1,)]
NEEDED = {"Muon": {"stacked": False}}  # for the shape of three axes
STEPS = 12
_BEYOND_TORCH = {"lr_in_momentum", "eps_in_sqrt", "initial_square_avg", "decoupled_weight_decay"}


def merged(chain):
    return {name: value for options in chain for name, value in options.items()}


REFUSE_INT4 = {"Adadelta", "Adafactor", "Adamax", "Lion", "Muon", "Prodigy"}


def options_of(name):
    """Options under which an optimizer keeps state."""
    own = {"SGD": MOMENTUM, "RMSprop": MOMENTUM, "Prodigy": FAR} | NEEDED
    return {"lr": TABLE[name][0]} | own.get(name, {})


def weights(shapes=SHAPES, dtype="float32"):
    return normal(shapes, 0, dtype)


def gradients(step, shapes=SHAPES, dtype="float32"):
    """They drift one way, and the first tensor has none at steps 0, 1 and 6."""
    grads = [(g + 0.3).astype(dtype) for g in normal(shapes, 100 + step, "float64")]
    return [None if k == 0 and step in (0, 1, 6) else np.asarray(g) for k, g in enumerate(grads)]


def rate(lr, step):
    return lr * (1 + 0.5 * np.sin(step + 4))


def train(name, params, options, steps=range(STEPS), optimizer=None, dtype=None):
    options = NEEDED.get(name, {}) | options
    lr = options.pop("lr")
    optimizer = optimizer or getattr(clopt, name)(params, lambda k: rate(lr, k), **options)
    shapes, on_host = [p.shape for p in params], isinstance(params[0], np.ndarray)
    for step in steps:
        grads = gradients(step, shapes, dtype or params[0].dtype)
        optimizer.step(grads if on_host else clopt.to_device(grads))
    return optimizer


def reference(name, options, shapes=SHAPES, dtype="float32", max_norm=None, start=None):
    """The weights after `train`, by unfused float64 torch or by the paper."""
    options = dict(options)
    lr = options.pop("lr")
    params = [np.array(p, np.float64) for p in start or weights(shapes, dtype)]
    beyond = name in ("SGD", "RMSprop") and options.keys() & _BEYOND_TORCH
    beyond = beyond or "caution" in options
    step_all = (_by_torch if name in IN_TORCH and not beyond else _by_paper)(
        name, params, options, dtype
    )
    for step in range(STEPS):
        grads = [g if g is None else g.astype(np.float64) for g in gradients(step, shapes, dtype)]
        if max_norm:
            total = np.sqrt(sum((g**2).sum() for g in grads if g is not None))
            grads = [g if g is None else g * min(1, max_norm / (total + 1e-6)) for g in grads]
        step_all(grads, rate(lr, step))
    return params


def _by_torch(name, params, options, dtype):
    if name == "Adafactor" and dtype != "float64":
        eps1, eps2 = options.get("eps", (None, 1e-3))
        options["eps"] = (eps1 or np.finfo(np.float32).eps.item(), eps2)
    tensors = [torch.from_numpy(p) for p in params]
    optimizer = getattr(torch.optim, name)(tensors, foreach=False, **options)

    def step_all(grads, lr):
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = None if grad is None else torch.as_tensor(grad)
        optimizer.param_groups[0]["lr"] = float(lr)
        # This is the type in which torch keeps the numbers that it has one of for each tensor.
        torch.set_default_dtype(torch.float64)
        try:
            optimizer.step()
        finally:
            torch.set_default_dtype(torch.float32)

    return step_all


def _by_paper(name, params, options, dtype):
    states = [defaultdict(float) for _ in params]
    sign = -1 if options.pop("maximize", False) else 1

    shared = {}

    def step_all(grads, lr):
        if name == "Prodigy":
            each = zip(params, grads, states, strict=True)
            tensors = [(p, sign * g, state) for p, g, state in each if g is not None]
            papers.Prodigy(tensors, shared, lr, **options)
            return
        for p, g, state in zip(params, grads, states, strict=True):
            if g is not None:
                state["t"] += 1
                p[...] = getattr(papers, name)(p.copy(), sign * g, state, state["t"], lr, **options)

    return step_all
