"""torch's own table of optimizers, options and errors. Importing it changes torch's settings."""

import copy
import warnings

import pytest
import torch
from torch.testing._internal import common_optimizers as matrix

import clopt.torch

# What torch refuses and clopt can do, and what clopt refuses in its own way, as the manual lists.
ALLOWED = (
    "doesn't work with foreach",
    "not supported for capturable",
    "both floats or both Tensors",
    "only support 2D",
)
REFUSED = {"duplicate parameters": ValueError, "complex parameters": TypeError}
MARGINS = {"Muon": {"rtol": 0, "atol": 2e-3}}  # torch's iterates in bfloat16.


def trained(kind, options):
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 4), (5, 1) if kind.__name__ == "Muon" else (5,)
    params = [torch.randn(shape, generator=generator).double() for shape in shapes]
    optimizer = kind([p.requires_grad_() for p in params], **copy.deepcopy(options))
    for _ in range(7):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).double()
        optimizer.step()
    return params


def check_error(kind, error):
    case = error.optimizer_error_input
    params = [torch.ones(2, 3, requires_grad=True)] if case.params is None else case.params
    three_axes = "only support 2D" in case.desc and any(p.ndim == 3 for p in params)
    if any(words in case.desc for words in ALLOWED) and not three_axes:
        kind(params, **case.kwargs).step()
        return
    wanted = next((v for words, v in REFUSED.items() if words in case.desc), error.error_type)
    with pytest.raises(wanted), warnings.catch_warnings(action="ignore"):
        optimizer = kind(params, **case.kwargs)
        assert error.error_on != matrix.OptimizerErrorEnum.CONSTRUCTION_ERROR, case.desc
        optimizer.step()


options = errors = 0
for info in matrix.optim_db:
    if kind := getattr(clopt.torch, info.optim_cls.__name__, None):
        for case in matrix._get_optim_inputs_including_global_cliquey_kwargs(
            "cpu", torch.float64, info, skip=("differentiable",)
        ):
            torch.testing.assert_close(
                trained(kind, case.kwargs),
                trained(info.optim_cls, case.kwargs),
                **MARGINS.get(kind.__name__, {}),
                msg=lambda text, about=(kind, case.desc): f"{about}: {text}",
            )
            options += 1
        for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
            check_error(kind, error)
            errors += 1
print(options, errors)
