"""The one rule whose weights take two forms."""

from clopt._optim.optimizer import Optimizer
from clopt._rules.declare import Hyper, State


class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages its iterates in place of a schedule (Defazio et al., 2024).

        rate = lr min(1, t / warmup_steps)
        z = z - rate (g / (sqrt(v') + eps) + weight_decay y)
        x = x + c (z - x),   c = w(t) / (w(1) + ... + w(t))
        y = beta1 x + (1 - beta1) z

    v' is Adam's bias-corrected second moment, and w is the greatest rate so far to the power
    `weight_lr_power`. The weights hold y while training, which is how it starts. Call `eval()`
    to make them x before evaluating or shipping the model, and `train()` to go on.
    """

    template = "rules/schedule_free_adamw.cl.j2"
    hyperparameters = {
        "lr": Hyper(2.5e-3),
        "betas": Hyper((0.9, 0.999), ("(0, 1)", "[0, 1)")),
        "eps": Hyper(1e-8),
        "weight_decay": Hyper(0),
        "warmup_steps": Hyper(0),
        "weight_lr_power": Hyper(2),
    }
    states = {
        "z": State(initial="p"),
        "exp_avg_sq": State(moment=2, int4=True),
        "lr_max": State("tensor"),
        "relative_weight_sum": State("tensor"),
    }

    def train(self) -> None:
        """Convert the weights in place to the point at which gradients are taken."""
        self._change_mode(True, "rules/schedule_free_train.cl.j2")

    def eval(self) -> None:
        """Convert the weights in place to their average. A step raises until `train()`."""
        self._change_mode(False, "rules/schedule_free_eval.cl.j2")
