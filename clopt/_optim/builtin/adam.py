"""Adam and its relatives."""

import math
from collections.abc import Mapping
from typing import Any

from clopt._optim.optimizer import Optimizer
from clopt._rules.declare import Hyper, HyperOrNone, LaterHyper, State

_ADAM = {
    "lr": Hyper(1e-3),
    "betas": Hyper((0.9, 0.999), "[0, 1)"),
    "eps": Hyper(1e-8),
    "weight_decay": Hyper(0),
}
_MOMENTS = {"exp_avg": State(moment=1, int4="exp_avg_sq"), "exp_avg_sq": State(moment=2, int4=True)}


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), as torch.optim.Adam.

        g = g + weight_decay p
        m = beta1 m + (1 - beta1) g
        v = beta2 v + (1 - beta2) g^2
        p = p - lr (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    `amsgrad` divides by the greatest v so far (Reddi et al., 2018).
    `decoupled_weight_decay` makes it AdamW. `caution` moves only the elements whose m has the sign
    of g, divided by their share of the tensor (Liang et al., 2024), as timm's keyword does.
    """

    template = "rules/adam.cl.j2"
    hyperparameters = _ADAM | {
        "amsgrad": Hyper(False),
        "decoupled_weight_decay": Hyper(False),
        "caution": LaterHyper(False),
    }
    # The maximum keeps the peaks of the rounding noise, which in 4 bits would halve the steps.
    states = _MOMENTS | {
        "exp_avg_sq": State(moment=2, wide_if="amsgrad", least_bits=8, int4=True),
        "max_exp_avg_sq": State(moment=2, least_bits=8),
    }


class AdamW(Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as torch.optim.AdamW.

        p = p - lr weight_decay p - lr m' / (sqrt(v') + eps)

    m' and v' are Adam's bias-corrected moments, and `amsgrad` and `caution` are as in Adam.
    """

    template = "rules/adamw.cl.j2"
    hyperparameters = _ADAM | {
        "weight_decay": Hyper(1e-2),
        "amsgrad": Hyper(False),
        "caution": LaterHyper(False),
    }
    states = Adam.states


class SparseAdam(Optimizer):
    """Adam for sparse gradients only, as torch.optim.SparseAdam. It is in clopt.torch alone.

        p = p - lr sqrt(1 - beta2^t) / (1 - beta1^t) m / (sqrt(v) + eps)

    m and v are Adam's moments. Only the rows that have a gradient change, whatever `lazy` says.
    For weight decay, or to mix in dense gradients, use AdamW with `lazy=True`.
    """

    template = "rules/sparse_adam.cl.j2"
    hyperparameters = {
        "lr": _ADAM["lr"],
        "betas": _ADAM["betas"],
        "eps": Hyper(1e-8, "(0, inf)"),
    }
    states = _MOMENTS
    _only_sparse = True


class ADOPT(Optimizer):
    """Adam that divides by the earlier second moment (Taniguchi et al., 2024), as timm's Adopt.

        m = beta1 m + (1 - beta1) clamp(g / max(sqrt(v), eps), -c, c),   c = (t - 1)^clip_exp
        p = p - lr m
        v = beta2 v + (1 - beta2) g^2

    The first step only sets v = g^2. With `clip_exp=None` nothing is clamped. Both kinds of
    weight decay, and `caution`, are Adam's.
    """

    template = "rules/adopt.cl.j2"
    hyperparameters = _ADAM | {
        "betas": Hyper((0.9, 0.9999), "[0, 1)"),
        "eps": Hyper(1e-6),
        "clip_exp": HyperOrNone(0.25),
        "decoupled_weight_decay": Hyper(False),
        "caution": Hyper(False),
    }
    # It divides each gradient before it averages them.
    states = _MOMENTS | {"exp_avg": State(moment=1, int4=True)}


class Adamax(Optimizer):
    """Adam with the infinity norm (Kingma and Ba, 2015), as torch.optim.Adamax.

        g = g + weight_decay p
        u = max(beta2 u, |g| + eps)
        p = p - lr m' / u

    m' is Adam's bias-corrected first moment.
    """

    template = "rules/adamax.cl.j2"
    hyperparameters = _ADAM | {"lr": Hyper(2e-3)}
    states = {"exp_avg": State(moment=1), "exp_inf": State(moment=2)}


class NAdam(Optimizer):
    """Adam with Nesterov momentum (Dozat, 2016), as torch.optim.NAdam.

        mu(t) = beta1 (1 - 0.96^(t momentum_decay) / 2),   P(t) = mu(1) ... mu(t)
        d = mu(t + 1) m / (1 - P(t + 1)) + (1 - mu(t)) g / (1 - P(t))
        p = p - lr d / (sqrt(v') + eps)

    m, v' and both kinds of weight decay are Adam's.
    """

    template = "rules/nadam.cl.j2"
    hyperparameters = _ADAM | {
        "lr": Hyper(2e-3),
        "momentum_decay": Hyper(4e-3),
        "decoupled_weight_decay": Hyper(False),
    }
    states = _MOMENTS | {"mu_product": State("tensor", 1)}


class RAdam(Optimizer):
    """Rectified Adam (Liu et al., 2020), as torch.optim.RAdam.

        R = 2 / (1 - beta2) - 1,   rho = R - 2 t beta2^t / (1 - beta2^t)
        r = sqrt((rho - 4) (rho - 2) R / ((R - 4) (R - 2) rho))
        p = p - lr m' (r sqrt(1 - beta2^t) / (sqrt(v) + eps)  if rho > 5 else  1)

    m', v and both kinds of weight decay are Adam's.
    """

    template = "rules/radam.cl.j2"
    hyperparameters = _ADAM | {"decoupled_weight_decay": Hyper(False)}
    states = _MOMENTS

    @staticmethod
    def constants(options: Mapping[str, Any]) -> Mapping[str, float]:
        beta2 = options["betas"][1]
        limit = 2 / (1 - beta2) - 1
        span = -2 / math.log(beta2) if beta2 else 0
        return {"rho_limit": limit, "rho_span": span, "rho_base": limit - span}


class LAMB(Optimizer):
    """Layer-wise adaptive moments (You et al., 2020).

        u = m' / (sqrt(v') + eps) + weight_decay p
        p = p - lr (|p| / |u|) u

    m' and v' are Adam's bias-corrected moments, and norms are over one tensor. The ratio is 1
    where either norm is 0, and in a group with `trust_ratio=False`.
    """

    template = "rules/lamb.cl.j2"
    hyperparameters = _ADAM | {"eps": Hyper(1e-6), "trust_ratio": Hyper(True)}
    states = _MOMENTS


class AdEMAMix(Optimizer):
    """AdamW with a second, much slower momentum (Pagliardini, Ablin and Grangier, 2024).

        s = beta3 s + (1 - beta3) g
        p = p - lr ((m' + alpha s) / (sqrt(v') + eps) + weight_decay p)

    m' and v' are Adam's bias-corrected moments. Over `t_alpha` steps alpha climbs linearly from
    0. Over `t_beta3` steps beta3 climbs from beta1, linearly in 1 / log(beta3).
    """

    template = "rules/ademamix.cl.j2"
    hyperparameters = _ADAM | {
        "betas": Hyper((0.9, 0.999, 0.9999), "[0, 1)"),
        "alpha": Hyper(5),
        "t_alpha": Hyper(None),
        "t_beta3": Hyper(None),
    }
    # Over its ten thousand steps, the noise of rounding to 8 bits would outgrow the average.
    states = _MOMENTS | {"exp_avg_slow": State(moment=1, least_bits=16)}
