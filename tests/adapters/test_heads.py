"""token_log_probs and linear_distillation_loss against unfused float64 torch."""

import math
from functools import partial

import pytest
import torch
from layers import (
    CLASSES,
    FEATURES,
    ROWS,
    TOLERANCE,
    Work,
    assert_near,
    labels,
    layer,
    random,
    where,  # noqa: F401
)
from torch.nn import functional

from clopt.torch import linear_distillation_loss, token_log_probs

# ruff: noqa: F811

EVERY_SHAPE = ["host", "nvidia-shape", "cuda"]


def fused_log_probs(x, w, b, target, **options):
    return token_log_probs(x, w, target, linear_bias=b, entropy=True, **options)[:2]


def unfused_log_probs(x, w, b, target, temperature=1, softcap=None, ignore_index=-100):
    logits = functional.linear(x, w, b)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    log_p, counts = (logits / temperature).log_softmax(-1), target != ignore_index
    chosen = log_p.gather(-1, (target * counts)[..., None].long())[..., 0]
    return chosen * counts, -(log_p.exp() * log_p).sum(-1) * counts


def fused_divergence(x, w, teacher, **options):
    return [linear_distillation_loss(x, w, *teacher, **options)]


def unfused_divergence(x, w, teacher, mask=None, beta=0, temperature=1, reduction="mean"):
    s = (x @ w.T / temperature).softmax(-1)
    t = (teacher[0].double() @ teacher[1].double().T / temperature).softmax(-1).detach()

    def kl(p, q):
        return (p * (p / q).log()).sum(-1)

    m = beta * t + (1 - beta) * s
    rows = {0: kl(t, s), 1: kl(s, t)}.get(beta, beta * kl(t, m) + (1 - beta) * kl(s, m))
    mask = torch.ones_like(rows) if mask is None else mask
    rows = rows * mask
    return [{"none": rows, "sum": rows.sum(), "mean": rows.sum() / mask.sum()}[reduction]]


def teacher_of(where, dtype=torch.float32, rows=(ROWS,)):
    return [random(where, *shape, dtype=dtype) for shape in ((*rows, 5), (CLASSES, 5))]


def check(ours, theirs, leaves, *rest, tolerance=None, **options):
    """Compare each result, and the gradient of each leaf that wants one."""
    tolerance = tolerance or 2 * TOLERANCE[leaves[0].dtype]
    doubles = [x if x is None else x.detach().double().requires_grad_() for x in leaves]
    got, wanted = ours(*leaves, *rest, **options), theirs(*doubles, *rest, **options)
    for one, other in zip(got, wanted, strict=True):
        assert one.dtype == torch.promote_types(leaves[0].dtype, torch.float32)
        assert_near(one, other, tolerance)
    factors = [random(x.device, *x.shape).detach() + k for k, x in enumerate(got)]
    for results in (got, wanted):
        sum((x * factor).sum() for x, factor in zip(results, factors, strict=True)).backward()
    for leaf, double in zip(leaves, doubles, strict=True):
        if leaf is not None and leaf.requires_grad:
            assert_near(leaf.grad, double.grad, tolerance)
            leaf.grad = None


check_log_probs = partial(check, fused_log_probs, unfused_log_probs)
check_divergence = partial(check, fused_divergence, unfused_divergence)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_dtypes(where, dtype):
    x, w, b = layer(where, dtype, (3, 7))
    check_log_probs([x, w, b], labels(where, 3, 7))
    check_divergence([x, w], teacher_of(where, dtype, (3, 7)), mask=labels(where, 3, 7) >= 0)


@pytest.mark.parametrize("where", EVERY_SHAPE, indirect=True)
def test_a_cap_and_then_a_temperature(where):
    target = labels(where, ROWS, ignored=3).int()
    check_log_probs(layer(where), target, temperature=0.7, softcap=2.0, ignore_index=3)


@pytest.mark.parametrize("where", EVERY_SHAPE, indirect=True)
@pytest.mark.parametrize(("beta", "reduction"), [(0, "sum"), (0.3, "mean"), (1, "none")])
def test_each_divergence(where, beta, reduction):
    teacher, mask = teacher_of(where), (labels(where, ROWS) >= 0).long()
    options = {"beta": beta, "reduction": reduction, "temperature": 2}
    check_divergence(layer(where)[:2], teacher, mask=mask, **options)
    check_divergence(layer(where)[:2], teacher, **options)
    assert [each.grad for each in teacher] == [None, None]


@pytest.mark.parametrize("where", EVERY_SHAPE, indirect=True)
def test_rows_of_several_turns_of_a_work_group(where):
    classes = 9001
    x, w, target = random(where, 3, 4), random(where, classes, 4), torch.tensor([9000, 0, 4500])
    check_log_probs([x, w, None], target.to(where))
    check_divergence([x, w], [random(where, 3, 5), random(where, classes, 5)], beta=0.3)


def test_a_device_with_memory_of_its_own(impose, monkeypatch):
    queue = impose(uses_host_memory=False)
    monkeypatch.setattr("clopt.torch._backends.host.host_queue", lambda: queue)
    check_log_probs(layer("cpu"), labels("cpu", ROWS))
    check_divergence(layer("cpu")[:2], teacher_of("cpu"), mask=labels("cpu", ROWS) >= 0)


def test_a_teacher_in_another_dtype(where):
    check_divergence(layer(where)[:2], teacher_of(where, torch.bfloat16), tolerance=2e-2)


def test_what_is_asked_for(where):
    (x, w, b), target = layer(where), labels(where, ROWS)
    target[2::2] = functional.linear(x, w, b).argmax(1)[2::2]
    plain = token_log_probs(x, w, target, linear_bias=b)
    log_probs, entropy, top1 = token_log_probs(x, w, target, linear_bias=b, top1=True)
    assert (plain.entropy, plain.top1, entropy, plain.log_probs.equal(log_probs)) == (
        None,
        None,
        None,
        True,
    )
    assert top1.equal(functional.linear(x, w, b).argmax(1) == target)
    wanted = unfused_log_probs(x.double(), w.double(), b.double(), target)[0]
    assert_near(
        *(torch.autograd.grad(each.sum(), x)[0].double() for each in (log_probs, wanted)), 1e-5
    )


@pytest.mark.parametrize("frozen", [0, 1])
def test_frozen_layers_cost_nothing_and_no_logits_are_whole(where, frozen):
    (x, w, _), target, teacher = layer(where), labels(where, ROWS, ignored=0), teacher_of(where)
    (x, w)[frozen].requires_grad_(False)
    check_log_probs([x, w, None], target)
    check_divergence([x, w], teacher)
    product = ROWS * FEATURES * CLASSES
    with Work() as work:
        token_log_probs(x, w, target).log_probs.sum().backward()
    assert (work.multiplications, work.largest < ROWS * CLASSES / 2) == (3 * product, True)
    with Work() as work:
        linear_distillation_loss(x, w, *teacher).backward()
    assert work.multiplications == 2 * product + ROWS * 5 * CLASSES
    assert work.largest < ROWS * CLASSES / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(where, dtype):
    leaves, tolerance, cast = layer(where), 3 * TOLERANCE[dtype], torch.autocast(where, dtype)
    check(
        cast(fused_log_probs), unfused_log_probs, leaves, labels(where, ROWS), tolerance=tolerance
    )
    check(
        cast(fused_divergence),
        unfused_divergence,
        leaves[:2],
        teacher_of(where),
        tolerance=tolerance,
    )


def test_a_loss_scale_saves_what_float16_would_lose(where):
    """Unscaled, the gradient of the last class's logit is under half of its smallest number."""
    x, target = torch.ones(64, 1, device=where), torch.ones(64, dtype=torch.int64, device=where)
    w, certain = torch.tensor([[[15.0], [0], [0]], [[-99], [99], [-99]]], device=where)
    for loss in (
        lambda w: -token_log_probs(x, w, target).log_probs.mean(),
        lambda w: linear_distillation_loss(x, w, x, certain),
    ):
        with torch.autocast(where, torch.float16):
            scaled = loss(weight := w.clone().requires_grad_()) * 2**15
        scaled.backward()
        assert weight.grad[2].item() / 2**15 == pytest.approx(math.exp(-15), rel=2e-3)


@pytest.mark.parametrize("rows", [0, ROWS])
def test_a_batch_in_which_no_row_counts(where, rows):
    (x, w, _), target = layer(where, rows=(rows,)), torch.full((rows,), -100, device=where)
    results = token_log_probs(x, w, target, entropy=True, top1=True)
    assert not any(each.any() for each in results)
    divergence = linear_distillation_loss(x, w, *teacher_of(where, rows=(rows,)), mask=target >= 0)
    for loss in (results.log_probs.sum() + results.entropy.sum(), divergence):
        assert loss == 0
        assert not any(grad.any() for grad in torch.autograd.grad(loss / 0, (x, w)))


def test_classes_that_cannot_occur(where):
    (x, w, b), target = layer(where), labels(where, ROWS) % 5
    b.data[5:] = -torch.inf
    got = fused_log_probs(x, w, b, target)
    wanted = unfused_log_probs(x.double(), w[:5].double(), b[:5].double(), target)
    for one, other in zip(got, wanted, strict=True):
        assert_near(one, other, 1e-5)
        grads = (torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in (one, other))
        assert_near(next(grads), next(grads).double(), 1e-5)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_models_that_are_far_apart(where, beta):
    """Each one's probabilities are too small for float32 where the other's are large."""
    x, w = torch.ones(1, 1, device=where), torch.tensor([[120.0], [0], [60]], device=where)
    loss = linear_distillation_loss(x, w.requires_grad_(), x, -w, beta=beta)
    wanted = unfused_divergence(x.double(), w.double(), [x, -w], beta=beta)[0]
    assert loss.item() == pytest.approx(wanted.item())
    assert torch.autograd.grad(loss, w)[0].isfinite().all()


def test_a_class_out_of_range(where, request):
    (x, w, _), target = layer(where), labels(where, ROWS)
    target[-1] = CLASSES
    if "host" in request.node.name:
        with pytest.raises(ValueError, match="holds 37, but there are 37 classes"):
            token_log_probs(x, w, target)
    else:
        log_probs = token_log_probs(x, w, target).log_probs
        for each in (log_probs, torch.autograd.grad(log_probs.sum(), x)[0][:, 0]):
            assert each.isnan().tolist() == [False] * (ROWS - 1) + [True]


def test_torch_compile_has_one_graph(where):
    def all_three(log_probs, divergence):
        def results(x, w, b, target, teacher):
            pair = log_probs(x.sin(), w, b, target, temperature=0.7)
            return *pair, *divergence(x, w, teacher, mask=target >= 0, beta=0.3)

        return results

    torch.compiler.reset()
    backend = "inductor" if where == "cuda" else "aot_eager"
    compiled = partial(torch.compile, fullgraph=True, backend=backend)
    ours = compiled(all_three(partial(fused_log_probs, top1=True), fused_divergence))
    for length in (5, 7):  # The second makes it dynamic.
        rest = labels(where, 3, length), teacher_of(where, rows=(3, length))
        theirs = all_three(unfused_log_probs, unfused_divergence)
        check(ours, theirs, layer(where, rows=(3, length)), *rest)


(X, W, _), (TX, TW), Y = layer("cpu"), teacher_of("cpu"), labels("cpu", ROWS)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"temperature": 0}, ValueError, r"temperature must be in \(0, inf\)"),
        ({"temperature": math.nan}, ValueError, "temperature must be in"),
        ({"softcap": -1}, ValueError, "softcap must be in"),
        ({"target": Y[1:]}, ValueError, r"target has shape \(20,\)"),
        ({"target": Y.float()}, TypeError, "target has dtype torch.float32, and must hold classes"),
        ({"linear_weight": W.T}, ValueError, r"linear_weight \(8, 37\), but"),
        ({"entropy": "yes"}, TypeError, "entropy must be"),
    ],
)
def test_bad_input_of_log_probs(changes, error, message):
    with pytest.raises(error, match=message):
        token_log_probs(**{"input": X, "linear_weight": W, "target": Y} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be in"),
        ({"beta": 1.5}, ValueError, r"beta must be in \[0, 1\]"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be one of"),
        ({"teacher_input": TX[1:]}, ValueError, r"teacher_input has shape \(20,\)"),
        ({"teacher_input": X}, ValueError, r"teacher_input has shape \(21, 8\) and teacher_weight"),
        (
            {"teacher_weight": TW[1:]},
            ValueError,
            "teacher_weight has 36 classes and linear_weight 37",
        ),
        ({"teacher_weight": TW.half()}, TypeError, "teacher_weight has dtype torch.float16"),
        ({"teacher_weight": TW.to("meta")}, ValueError, "teacher_weight is on meta"),
        ({"mask": Y[1:] > 0}, ValueError, r"mask has shape \(20,\)"),
        ({"mask": Y.float()}, TypeError, "mask has dtype torch.float32"),
    ],
)
def test_bad_input_of_distillation(changes, error, message):
    given = {"input": X, "linear_weight": W, "teacher_input": TX, "teacher_weight": TW}
    with pytest.raises(error, match=message):
        linear_distillation_loss(**given | changes)
