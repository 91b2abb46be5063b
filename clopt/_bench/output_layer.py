"""An output layer with its loss, forward and backward: time, memory and the gradients' errors."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor, nn

import clopt.torch
from clopt._bench import contest
from clopt._bench.peers import Run, has_liger
from clopt._bench.workloads import Head

LinearLoss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of rows, a weight and targets

_FLOOR = "the products alone"
_REFERENCE_ROWS = 512  # at a time


class _Batch(NamedTuple):
    """What a loss takes besides the layer and its input."""

    target: Tensor
    factors: Tensor  # Each row's loss is multiplied by its factor, and the results are summed.
    teacher: tuple[Tensor, ...]  # its input and its weight, for distillation

    def part(self, rows: slice, dtype: torch.dtype) -> "_Batch":
        teacher = [*(x[rows] for x in self.teacher[:1]), *self.teacher[1:]]
        return _Batch(self.target[rows], self.factors[rows], tuple(t.to(dtype) for t in teacher))


_Loss = Callable[[Tensor, Tensor, _Batch], Tensor]


def measured(
    device: torch.device,
    head: Head,
    compiles: bool,
    wanted: Callable[[contest.Builders], contest.Builders],
    medians: contest.Medians,
) -> contest.Figures:
    """Each contender's figures. Memory is the peak beyond the inputs and their gradients."""
    torch.manual_seed(0)
    with device:
        (x, weight), batch = _layer(head), _batch(head)
    inputs = x.requires_grad_(), weight.requires_grad_()
    losses = _CONTENDERS[head.loss](device)
    if compiles:
        torch.compiler.reset()  # Otherwise many shapes would use up its limit of recompilations.
        losses["torch.compile"] = torch.compile(losses["torch"], dynamic=False)

    def gradients(loss: _Loss) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss(x, weight, batch), inputs)

    builders: dict[str, Callable[[], Run]] = {
        name: partial(partial, gradients, loss) for name, loss in losses.items()
    }
    if head.loss == "mean" and not head.ignored:
        builders[_FLOOR] = partial(partial, _products, x.detach(), weight.detach())
    figures = contest.measured(device, head.name, wanted(builders), medians)
    exact = _exact_gradients(x, weight, batch)
    for name, own in figures.items():
        if "peak_mib" in own:
            own["peak_mib"] -= (x.nbytes + weight.nbytes) / 2**20
        if name != _FLOOR:
            own["input_error"], own["weight_error"] = map(_error, gradients(losses[name]), exact)
    return figures


def unfused(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(_logits(x, weight), target)


def fused_peers(device: torch.device) -> dict[str, LinearLoss]:
    """The other libraries' mean cross-entropy of a layer, for those that are installed."""
    found: dict[str, LinearLoss] = {}
    if has_liger(device):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        found["Liger"] = liger_fused_linear_cross_entropy
    if device.type == "cuda" and find_spec("cut_cross_entropy"):
        found["Cut Cross-Entropy"] = _cut_cross_entropy
    return found


def _cut_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """It does not follow autocast, and takes only 16 bits."""
    from cut_cross_entropy import linear_cross_entropy

    loss: Tensor = linear_cross_entropy(x.bfloat16(), weight.bfloat16(), target)
    return loss


def ignoring(target: Tensor, share: float) -> Tensor:
    """The targets, with this share of them ignored, at random places."""
    places = torch.randperm(len(target), device=target.device)[: int(share * len(target))]
    return target.index_fill(0, places, -100)


def _layer(head: Head) -> tuple[Tensor, Tensor]:
    dtype, scale = getattr(torch, head.dtype), head.deviation / head.width**0.5
    weight = torch.randn(head.classes, head.width).mul_(scale)
    return torch.randn(head.rows, head.width).to(dtype), weight.to(dtype)


def _batch(head: Head) -> _Batch:
    target = ignoring(torch.randint(head.classes, (head.rows,)), head.ignored)
    counts = target != -100
    factors = torch.randn(head.rows) if head.loss == "tokens" else counts / counts.sum()
    return _Batch(target, factors, _layer(head) if head.loss == "distillation" else ())


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    logits = nn.functional.linear(x, weight)
    # Autocast widens them itself, and later, which takes less memory.
    return logits.float() if weight.element_size() == 2 else logits


def _row_by_row(x: Tensor, weight: Tensor, batch: _Batch) -> Tensor:
    """Any of the losses in plain torch, as a weighted sum over the rows."""
    logits = _logits(x, weight)
    if batch.teacher:
        student, teacher = logits.log_softmax(1), _logits(*batch.teacher).log_softmax(1)
        losses = nn.functional.kl_div(student, teacher, reduction="none", log_target=True).sum(1)
    else:
        losses = nn.functional.cross_entropy(logits, batch.target, reduction="none")
    return (losses * batch.factors).sum()


def _means(device: torch.device) -> dict[str, _Loss]:
    losses: dict[str, LinearLoss] = {"clopt": clopt.torch.linear_cross_entropy, "torch": unfused}
    if hasattr(nn.functional, "linear_cross_entropy"):
        options = nn.LinearCrossEntropyOptions()
        losses["torch chunked"] = partial(nn.functional.linear_cross_entropy, options=options)
    return {name: partial(_mean, loss) for name, loss in (losses | fused_peers(device)).items()}


def _mean(loss: LinearLoss, x: Tensor, weight: Tensor, batch: _Batch) -> Tensor:
    return loss(x, weight, batch.target)


def _by_token(device: torch.device) -> dict[str, _Loss]:
    def ours(x: Tensor, weight: Tensor, batch: _Batch) -> Tensor:
        log_probs = clopt.torch.token_log_probs(x, weight, batch.target).log_probs
        return -(log_probs * batch.factors).sum()

    return {"clopt": ours, "torch": _row_by_row}


def _distillations(device: torch.device) -> dict[str, _Loss]:
    def ours(x: Tensor, weight: Tensor, batch: _Batch) -> Tensor:
        return clopt.torch.linear_distillation_loss(x, weight, *batch.teacher)

    def ligers(x: Tensor, weight: Tensor, batch: _Batch) -> Tensor:
        from liger_kernel.transformers.functional import liger_fused_linear_jsd

        loss: Tensor = liger_fused_linear_jsd(x, weight, *batch.teacher, jsd_beta=0.0)
        return loss

    return {"clopt": ours, "torch": _row_by_row} | ({"Liger": ligers} if has_liger(device) else {})


_CONTENDERS = {"mean": _means, "tokens": _by_token, "distillation": _distillations}


def _products(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    logits = x @ weight.T
    return logits @ weight, logits.T @ x


def _exact_gradients(x: Tensor, weight: Tensor, batch: _Batch) -> list[Tensor]:
    """Plain torch's, in the next wider dtype."""
    dtype = torch.float32 if x.element_size() == 2 else torch.float64
    x, weight = (each.detach().to(dtype).requires_grad_() for each in (x, weight))
    for start in range(0, len(x), _REFERENCE_ROWS):
        rows = slice(start, start + _REFERENCE_ROWS)
        _row_by_row(x[rows], weight, batch.part(rows, dtype)).backward()
    return [each.grad for each in (x, weight) if each.grad is not None]


def _error(gradient: Tensor, exact: Tensor) -> float:
    return float((gradient - exact).norm() / exact.norm())
