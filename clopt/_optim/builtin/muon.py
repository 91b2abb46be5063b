"""Muon."""

from collections.abc import Mapping
from typing import Any

from clopt._checks import FINITE
from clopt._optim.optimizer import Optimizer
from clopt._rules.declare import Choice, Count, Hyper, Stacking, State, Triples


class Muon(Optimizer):
    """Momentum, orthogonalized by Newton and Schulz (Jordan et al., 2024), as torch.optim.Muon.

        m = momentum m + (1 - momentum) g
        X = momentum m + (1 - momentum) g,  or m without `nesterov`
        X = X / max(|X|, eps),  and then `ns_steps` times  X = a X + b X X' X + c X X' X X' X
        p = p - lr weight_decay p - lr scale X

    a, b and c are `ns_coefficients`: one triple, or a sequence of `ns_steps` triples. The scale is
    sqrt(max(1, rows / columns)), or with `adjust_lr_fn="match_rms_adamw"`,
    0.2 sqrt(max(rows, columns)).

    Unlike torch's it takes a whole model. Tensors of fewer than two axes, and groups with
    `use_muon=False`, take AdamW with `adamw_betas` and `adamw_eps`. Put embeddings and the output
    layer in such a group.

    With `stacked=True`, the last two axes of a weight are its matrices, as for stacked experts.
    With False, axes after the first are flattened into columns, as for a convolution. With None,
    a weight of three axes is refused, since it may be either, and one of more is flattened.

    `adjust_lr_fn="tinygrad"` gives tinygrad's form, and is the default in clopt.tinygrad. The
    scale is 1, and a vector is orthogonalized as a matrix of one column.
    """

    template = "rules/muon.cl.j2"
    hyperparameters = {
        "lr": Hyper(1e-3),
        "weight_decay": Hyper(0.1),
        "momentum": Hyper(0.95),
        "nesterov": Hyper(True),
        "ns_coefficients": Triples((3.4445, -4.775, 2.0315), FINITE),
        "eps": Hyper(1e-7),
        "ns_steps": Count(5, "[0, 100)"),
        "adjust_lr_fn": Choice(None, among=(None, "original", "match_rms_adamw", "tinygrad")),
        "use_muon": Hyper(True),
        "adamw_betas": Hyper((0.9, 0.95), "[0, 1)"),
        "adamw_eps": Hyper(1e-8),
        "stacked": Stacking(None),
    }
    states = {
        "momentum_buffer": State(moment=1),
        "exp_avg": State(moment=1, int4="exp_avg_sq"),
        "exp_avg_sq": State(moment=2, int4=True),
    }

    @staticmethod
    def check(options: Mapping[str, Any]) -> None:
        triples, steps = options["ns_coefficients"], options["ns_steps"]
        if isinstance(triples[0], tuple) and len(triples) != steps:
            raise ValueError(
                f"ns_coefficients has a triple for each of {len(triples)} iterations, and ns_steps "
                f"is {steps}; pass ns_steps={len(triples)}"
            )
