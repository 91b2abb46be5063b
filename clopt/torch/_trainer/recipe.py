"""An optimizer's keywords and groups, from a Trainer's arguments and the user's options."""

import math
import re
from typing import Any, NoReturn

from clopt import _adapters
from clopt._optim.builtin.adam import AdamW
from clopt._params.groups import defaults_of
from clopt.torch._muon_groups import muon_groups
from clopt.torch._optimizer import TorchOptimizer

ADAMW = _adapters.adapted(AdamW, TorchOptimizer, "clopt.torch")


class Recipe:
    """How to make the optimizer for one trainer.

    It reads the arguments anew each time, since a search over hyperparameters changes them. It
    never writes them, since other trainers may share them.
    """

    def __init__(self, trainer: Any, kind: type[TorchOptimizer], options: dict[str, Any]) -> None:
        self._trainer, self.kind, self._options = trainer, kind, options
        self.defaults = defaults_of(kind._kind._declaration)
        self.is_muon = "use_muon" in self.defaults
        self.releases = bool(options.get("gradient_release"))

    def limit(self) -> float | None:
        """With no clipping it is infinite, so that the step still takes the norm for the log."""
        given = self._options.get("max_grad_norm", max(self._trainer.args.max_grad_norm or 0, 0))
        return given or (None if self.releases else math.inf)

    def keywords(self) -> dict[str, Any]:
        arguments = self._trainer.args
        keywords = {"lr": arguments.learning_rate}
        if arguments.weight_decay or "weight_decay" in self.defaults:
            keywords["weight_decay"] = arguments.weight_decay
        prefix = "adamw_" if self.is_muon else ""
        if betas := self.defaults.get(f"{prefix}betas"):
            keywords[f"{prefix}betas"] = arguments.adam_beta1, arguments.adam_beta2, *betas[2:]
            if f"{prefix}eps" in self.defaults:
                keywords[f"{prefix}eps"] = arguments.adam_epsilon
        return keywords | self._from_optim() | self._options | {"max_grad_norm": self.limit()}

    def _from_optim(self) -> dict[str, Any]:
        """The keywords that the argument `optim` asks for. Raises if it names another optimizer."""
        optim = self._trainer.args.optim
        name = str(getattr(optim, "value", optim))
        if self.kind is ADAMW and not re.match("(paged_)?adamw(?!.*4bit)", name):
            refuse(
                f"the arguments ask for optim={name!r}, and this call for plain AdamW",
                "leave out optim, and choose the optimizer and its state_dtype in this call",
            )
        return {"state_dtype": "int8"} if name.endswith("8bit") else {}

    def groups(self) -> list[dict[str, Any]]:
        """As in Trainer's own groups, biases and norms do not decay."""
        model = self._trainer.model
        trained = [param for param in model.parameters() if param.requires_grad]
        whole = muon_groups(model) if self.is_muon else [{"params": trained}]
        if (decay := self.keywords().get("weight_decay")) is None:
            return whole
        names = set(self._trainer.get_decay_parameter_names(model))
        decayed = {param for name, param in model.named_parameters() if name in names}
        groups = []
        for group in whole:
            with_decay = [param for param in group["params"] if param in decayed]
            without = [param for param in group["params"] if param not in decayed]
            groups.append(group | {"params": with_decay, "weight_decay": decay})
            groups.append(group | {"params": without, "weight_decay": 0.0})
        # A stock trainer's checkpoint has both of its groups, even if one is empty.
        return [group for group in groups if group["params"] or not self.is_muon]


def refuse(problem: str, remedy: str) -> NoReturn:
    raise ValueError(f"configure_trainer: {problem}; {remedy}")
