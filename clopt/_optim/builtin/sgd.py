"""Rules that step along the gradient, or along its momentum."""

from collections.abc import Mapping
from typing import Any

from clopt._optim.optimizer import Optimizer
from clopt._rules.declare import Hyper, State


class SGD(Optimizer):
    """Gradient descent with momentum (Sutskever et al., 2013), as torch.optim.SGD.

        g = g + weight_decay p
        b = momentum b + (1 - dampening) g      (b = g at first)
        p = p - lr (g + momentum b  if nesterov else  b)

    Beyond torch: `decoupled_weight_decay` decays by p = p - lr weight_decay p instead.
    `lr_in_momentum` multiplies g by lr before it enters b, as Caffe and Keras do.
    """

    template = "rules/sgd.cl.j2"
    hyperparameters = {
        "lr": Hyper(1e-3),
        "momentum": Hyper(0),
        "dampening": Hyper(0, "(-inf, inf)"),
        "weight_decay": Hyper(0),
        "nesterov": Hyper(False),
        "decoupled_weight_decay": Hyper(False),
        "lr_in_momentum": Hyper(False),
    }
    states = {"momentum_buffer": State(moment=1, int4=True)}

    @staticmethod
    def check(options: Mapping[str, Any]) -> None:
        if options["nesterov"] and (options["dampening"] or not options["momentum"]):
            raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")

    @staticmethod
    def _rests(options: Mapping[str, Any]) -> bool:
        return not (options["momentum"] or options["weight_decay"])


class ASGD(Optimizer):
    """Averaged SGD (Polyak and Juditsky, 1992), as torch.optim.ASGD.

        p = p (1 - lambd eta) - eta (g + weight_decay p)
        ax = ax + mu (p - ax)
        eta = lr / (1 + lambd lr t)^alpha       (lr at first)
        mu = 1 / max(1, t - t0)                 (1 at first)

    The average is the state `ax`.
    """

    template = "rules/asgd.cl.j2"
    hyperparameters = {
        "lr": Hyper(1e-2),
        "lambd": Hyper(1e-4, "(-inf, inf)"),
        "alpha": Hyper(0.75, "(-inf, inf)"),
        "t0": Hyper(1e6, "[-inf, inf]"),
        "weight_decay": Hyper(0),
    }
    states = {"ax": State(), "eta": State("tensor", "lr"), "mu": State("tensor", 1)}


class LARS(Optimizer):
    """Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017).

        trust = trust_coefficient |p| / (|g| + weight_decay |p|)
        b = momentum b + lr trust (g + weight_decay p)
        p = p - b

    Norms are over one tensor. Trust is 1 where either norm is 0, and in a group with
    `trust_ratio=False`, as is usual for biases and normalization layers. The denominator is
    the paper's; optax has |g + weight_decay p|.
    """

    template = "rules/lars.cl.j2"
    hyperparameters = {
        "lr": Hyper(),
        "momentum": Hyper(0.9),
        "trust_coefficient": Hyper(1e-3, "(0, inf)"),
        "weight_decay": Hyper(0),
        "trust_ratio": Hyper(True),
    }
    states = {"momentum_buffer": State(moment=1, int4=True)}
