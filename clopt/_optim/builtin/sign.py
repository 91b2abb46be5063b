"""Rules that keep only the sign of a direction."""

from clopt._optim.optimizer import Optimizer
from clopt._rules.declare import Hyper, LaterHyper, State


class Lion(Optimizer):
    """Lion (Chen et al., 2023).

        p = p - lr (sign(beta1 m + (1 - beta1) g) + weight_decay p)
        m = beta2 m + (1 - beta2) g

    `caution` is as in Adam, of that sign.
    """

    template = "rules/lion.cl.j2"
    hyperparameters = {
        "lr": Hyper(1e-4),
        "betas": Hyper((0.9, 0.99), "[0, 1)"),
        "weight_decay": Hyper(0),
        "caution": LaterHyper(False),
    }
    states = {"exp_avg": State(moment=1)}


class Rprop(Optimizer):
    """Resilient backpropagation (Riedmiller and Braun, 1993), as torch.optim.Rprop.

    Each element has a step size, which starts at lr; later rates have no effect. It grows by
    etas[1] while the gradient keeps its sign, and stays within `step_sizes`. When the sign
    turns it shrinks by etas[0], and that gradient counts as 0.

        p = p - step_size sign(g)
    """

    template = "rules/rprop.cl.j2"
    hyperparameters = {
        "lr": Hyper(1e-2),
        "etas": Hyper((0.5, 1.2), ("(0, 1)", "(1, inf)")),
        "step_sizes": Hyper((1e-6, 50), "[0, inf]"),
    }
    states = {"prev": State(), "step_size": State(initial="lr")}
