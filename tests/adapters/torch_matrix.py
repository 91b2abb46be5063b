"""torch's own table of optimizers, options and errors. Importing it changes torch's settings."""

import copy
import warnings
from collections import Counter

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
REFUSED = {"duplicate parameters": ValueError, "dense params required": TypeError}
REFUSED |= {"complex parameters": ValueError}
MARGINS = {"Muon": {"rtol": 0, "atol": 2e-3}}  # torch's iterates in bfloat16.


def trained(kind, options, dtype=torch.float64, sparse_axes=None):
    """With `sparse_axes`, about half of each gradient is left out, along so many of its axes."""
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 4), (5, 1) if kind.__name__ == "Muon" else (5,)
    params = [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]
    optimizer = kind([p.requires_grad_() for p in params], **copy.deepcopy(options))
    for _ in range(7):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator, dtype=dtype)
            if sparse_axes:
                param.grad[torch.rand(param.shape[:sparse_axes], generator=generator) < 0.5] = 0
                param.grad = param.grad.to_sparse(min(sparse_axes, param.ndim))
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


def variants(info, options):
    """The dtypes and the sparse axes of the gradients that both sides take with these options."""
    if not info.only_supports_sparse_grads:
        yield torch.float64, None
    if info.supports_complex:
        yield torch.complex128, None
    moves_all_rows = options.get("momentum") or options.get("weight_decay")
    if (info.supports_sparse or info.only_supports_sparse_grads) and not moves_all_rows:
        for axes in () if options.get("fused") else (1, 2):
            yield torch.float64, axes


counts = Counter()
for info in matrix.optim_db:
    if kind := getattr(clopt.torch, info.optim_cls.__name__, None):
        for case in matrix._get_optim_inputs_including_global_cliquey_kwargs(
            "cpu", torch.float64, info, skip=("differentiable",)
        ):
            for dtype, axes in variants(info, case.kwargs):
                theirs = {
                    k: v for k, v in case.kwargs.items() if k != "fused" or not dtype.is_complex
                }
                torch.testing.assert_close(
                    trained(kind, case.kwargs, dtype, axes),
                    trained(info.optim_cls, theirs, dtype, axes),
                    **MARGINS.get(kind.__name__, {}),
                    msg=lambda text, about=(kind, case.desc, dtype, axes): f"{about}: {text}",
                )
                counts["sparse" if axes else "complex" if dtype.is_complex else "dense"] += 1
        for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
            check_error(kind, error)
            counts["errors"] += 1
print(*(counts[name] for name in ("dense", "complex", "errors", "sparse")))
