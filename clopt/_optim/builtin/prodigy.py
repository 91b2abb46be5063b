"""Prodigy."""

import math
from collections.abc import Mapping
from typing import Any

from clopt._checks import LIMIT, POSITIVE
from clopt._optim.optimizer import Optimizer
from clopt._rules.declare import Hyper, State


class Prodigy(Optimizer):
    """Adam that estimates its own rate (Mishchenko and Defazio, 2024), as the package prodigyopt.

        m = beta1 m + (1 - beta1) d g
        v = beta2 v + (1 - beta2) d^2 g^2
        r = beta3 r + lr d^2 <g, p0 - p>
        s = beta3 s + lr d^2 g
        d' = max(d, d_coef r / |s|_1),  and at most growth_rate d once d has left d0
        p = p - lr d weight_decay p - lr d m / (sqrt(v) + d' eps)

    p0 is the weight at its first step, and the sums are over all tensors. Leave `lr` at 1, or
    let a schedule start from there. `beta3` is by default the root of beta2. `safeguard_warmup`
    takes lr out of s, and without `decouple` the decay is added to g.

    The first group's `beta3`, `d0`, `d_coef` and `growth_rate` decide the estimate. Unlike in
    prodigyopt, groups may have different rates, and one whose rate is 0 does not decay.
    """

    template = "rules/prodigy.cl.j2"
    hyperparameters = {
        "lr": Hyper(1.0),
        "betas": Hyper((0.9, 0.999), "[0, 1)"),
        "beta3": Hyper(None, "[0, 1]"),
        "eps": Hyper(1e-8, POSITIVE),
        "weight_decay": Hyper(0),
        "decouple": Hyper(True),
        "use_bias_correction": Hyper(False),
        "safeguard_warmup": Hyper(False),
        "d0": Hyper(1e-6, POSITIVE),
        "d_coef": Hyper(1.0),
        "growth_rate": Hyper(math.inf, LIMIT),
    }
    states = {
        "exp_avg": State(moment=1),
        "exp_avg_sq": State(moment=2),
        "s": State(),
        "p0": State(initial="p"),
        "d": State(per="optimizer", initial="d0"),
        "d_max": State(per="optimizer", initial="d0"),
        "d_numerator": State(per="optimizer"),
        "k": State(per="optimizer"),  # steps in which there was a gradient to go by
    }
    _needs_small_steps = True

    @staticmethod
    def constants(options: Mapping[str, Any]) -> Mapping[str, float]:
        beta3 = options["beta3"]
        return {"beta3": math.sqrt(options["betas"][1]) if beta3 is None else beta3}

    @property
    def d(self) -> float:
        """The estimated distance to a solution, which multiplies lr. It waits for the step."""
        return self._shared_state().get("d", float(self.param_groups[0]["d0"]))
