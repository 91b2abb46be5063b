"""Rules that divide the gradient by the root of its past squares."""

from collections.abc import Mapping
from typing import Any

from clopt._optim.optimizer import Optimizer
from clopt._rules.declare import Hyper, State


class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012; centered by Graves, 2013), as torch.optim.RMSprop.

        g = g + weight_decay p
        v = alpha v + (1 - alpha) g^2
        a = alpha a + (1 - alpha) g             (0 unless centered)
        b = momentum b + g / (sqrt(v - a^2) + eps)
        p = p - lr b

    Beyond torch: `decoupled_weight_decay` decays by p = p - lr weight_decay p instead;
    `eps_in_sqrt` divides by sqrt(v - a^2 + eps); v starts at `initial_square_avg`. The last two
    as True and 1.0 give TensorFlow 1's form. Where rounding makes v - a^2 negative, torch gives
    NaN and this takes 0. That difference needs every digit, so when centered, `state_dtype`
    narrows only b.
    """

    template = "rules/rmsprop.cl.j2"
    hyperparameters = {
        "lr": Hyper(1e-2),
        "alpha": Hyper(0.99, "[0, 1]"),
        "eps": Hyper(1e-8),
        "weight_decay": Hyper(0),
        "momentum": Hyper(0),
        "centered": Hyper(False),
        "decoupled_weight_decay": Hyper(False),
        "eps_in_sqrt": Hyper(False),
        "initial_square_avg": Hyper(0),
    }
    states = {
        "square_avg": State(initial="initial_square_avg", moment=2, wide_if="centered", int4=True),
        "grad_avg": State(),
        "momentum_buffer": State(moment=1, int4=True),
    }


class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011), as torch.optim.Adagrad.

    g = g + weight_decay p
    s = s + g^2                             (from initial_accumulator_value)
    p = p - lr / (1 + (t - 1) lr_decay) g / (sqrt(s) + eps)
    """

    template = "rules/adagrad.cl.j2"
    hyperparameters = {
        "lr": Hyper(1e-2),
        "lr_decay": Hyper(0),
        "weight_decay": Hyper(0),
        "initial_accumulator_value": Hyper(0),
        "eps": Hyper(1e-10),
    }
    states = {"sum": State(initial="initial_accumulator_value")}

    @staticmethod
    def _rests(options: Mapping[str, Any]) -> bool:
        return not options["weight_decay"]


class Adadelta(Optimizer):
    """Adadelta (Zeiler, 2012), as torch.optim.Adadelta.

    g = g + weight_decay p
    v = rho v + (1 - rho) g^2
    d = g sqrt(u + eps) / sqrt(v + eps)
    u = rho u + (1 - rho) d^2
    p = p - lr d
    """

    template = "rules/adadelta.cl.j2"
    hyperparameters = {
        "lr": Hyper(1.0),
        "rho": Hyper(0.9, "[0, 1]"),
        "eps": Hyper(1e-6),
        "weight_decay": Hyper(0),
    }
    states = {"square_avg": State(moment=2), "acc_delta": State(moment=2)}


class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018), as torch.optim.Adafactor.

    Each average moves towards its new value by t^beta2_decay. With two or more axes, R averages
    the mean of g^2 in each row and C in each column; with fewer, v averages g^2.

        v = R C / max(mean(R), eps1)            (with two or more axes)
        u = g / sqrt(max(v, eps1^2))
        size = max(eps2, rms(p)) min(lr, 1 / sqrt(t))
        p = p - lr weight_decay p - size u / max(1, rms(u) / d)

    An eps1 of None is the epsilon of the arithmetic, so float32's for 16-bit weights, where
    torch takes the storage's.
    """

    template = "rules/adafactor.cl.j2"
    hyperparameters = {
        "lr": Hyper(1e-2),
        "beta2_decay": Hyper(-0.8, "(-inf, 0]"),
        "eps": Hyper((None, 1e-3)),
        "d": Hyper(1.0, "[1, inf]"),
        "weight_decay": Hyper(0),
    }
    states = {"row_var": State("row"), "col_var": State("column"), "variance": State(moment=2)}
