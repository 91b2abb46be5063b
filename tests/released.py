"""The runs that wrote the adapters' fixtures, after five steps. Never write those again."""

import torch
from support import FORMATS, ROOT, normal
from tinygrad import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import clopt
import clopt.tinygrad
import clopt.torch

FIXTURES = ROOT / "tests" / "fixtures"
TORCH = ["float32", "bfloat16-32", "float16-24", "bfloat16-24", "bfloat16-16", "schedule-free"]
TINYGRAD = ["float32", "float16-24", "bfloat16-24"]
WIDENED = "slow-int8"  # Its slow average has since gained a byte.
SHAPES = [(3, 5), (70,), (4,)]


def _options(name, seed):
    dtype, storage = FORMATS.get(
        name, ("float32", {"state_dtype": "int8"} if name == WIDENED else {})
    )
    scaler = clopt.LossScaler(1, growth_interval=3)
    options = {"lr": clopt.schedules.cosine(0.05, 20), "ema_decay": 0.9, "scaler": scaler}
    return dtype, options | storage | {"seed": seed}


def _kind(module, name):
    kinds = {"schedule-free": "ScheduleFreeAdamW", WIDENED: "AdEMAMix"}
    return getattr(module, kinds.get(name, "AdamW"))


def torch_run(name, seed=7):
    """The first weight is frozen, and the second is in Fortran order."""
    dtype, options = _options(name, seed)
    first, second, third = (torch.tensor(w).to(getattr(torch, dtype)) for w in normal(SHAPES))
    model = torch.nn.ParameterList([third, first.T.contiguous().T, second])
    model[0].requires_grad_(False)
    return model, _kind(clopt.torch, name)(model.named_parameters(), **options)


def torch_steps(model, optimizer, steps):
    for step in steps:
        for param, grad in zip(list(model)[1:], normal(SHAPES[:2], step + 1), strict=True):
            param.grad = torch.tensor(grad).to(param.dtype)
        optimizer.step()


def distributed_state(model, optimizer, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    saved = get_optimizer_state_dict(model, optimizer, options=options)
    return {"model": model.state_dict(), "optimizer": saved}, options


def tinygrad_run(name, seed=7):
    dtype, options = _options(name, seed)
    return _kind(clopt.tinygrad, name)([Tensor(w).cast(dtype) for w in normal(SHAPES)], **options)


def tinygrad_steps(optimizer, steps):
    for step in steps:
        for param, grad in zip(optimizer.params, normal(SHAPES, step + 1), strict=True):
            param.grad = Tensor(grad)
        optimizer.step()
