"""clopt.torch's two losses against unfused float64 torch, in host memory and on a stream."""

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
from streams import stream  # noqa: F401
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from clopt.torch import cross_entropy, linear_cross_entropy
from clopt.torch._backends import vendors
from clopt.torch._loss import chunks, kernels

# ruff: noqa: F811

ALL = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 2.0, "ignore_index": 3}


def unfused(x, target, weight=None, reduction="mean", z_loss=0, softcap=None, **options):
    x = softcap * torch.tanh(x / softcap) if softcap else x
    soft, axis = target.is_floating_point(), min(x.ndim - 1, 1)
    target, weight = target.double() if soft else target.long(), weight is None or weight.double()
    weight = x.new_ones(x.shape[axis]) if weight is True else weight
    losses = functional.cross_entropy(x, target, weight, reduction="none", **options)
    kept = losses == losses if soft else target != options.get("ignore_index", -100)
    losses = losses + z_loss * x.logsumexp(axis) ** 2 * kept
    count = kept.sum() if soft else weight[target[kept]].sum()
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


def unfused_linear(x, w, b, target, **options):
    logits = functional.linear(x, w, b)
    if logits.ndim > 2:
        logits = logits.movedim(-1, 1)
        target = target.movedim(-1, 1) if target.is_floating_point() else target
    return unfused(logits, target, **options)


def fused_linear(x, w, b, target, **options):
    return linear_cross_entropy(x, w, target, linear_bias=b, **options)


def check(ours, theirs, leaves, *rest, upstream=-0.3, tolerance=None, **options):
    """Compare the loss, and the gradient of each leaf that wants one."""
    tolerance = tolerance or TOLERANCE[leaves[0].dtype]
    doubles = [x if x is None else x.detach().double().requires_grad_() for x in leaves]
    got, wanted = ours(*leaves, *rest, **options), theirs(*doubles, *rest, **options)
    assert got.dtype == torch.promote_types(leaves[0].dtype, torch.float32)
    assert_near(got, wanted, tolerance)
    factors = upstream * (random(got.device, *got.shape).detach() if got.ndim else 1)
    (got * factors).sum().backward()
    (wanted * factors).sum().backward()
    for leaf, double in zip(leaves, doubles, strict=True):
        if leaf is not None and leaf.requires_grad:
            assert_near(leaf.grad, double.grad, tolerance)
            leaf.grad = None


def check_both(where, target, dtype=torch.float32, **options):
    check(cross_entropy, unfused, [random(where, ROWS, CLASSES, dtype=dtype)], target, **options)
    check(fused_linear, unfused_linear, layer(where, dtype), target, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_dtypes_and_reductions(where, dtype, reduction):
    check_both(where, labels(where, ROWS), dtype, reduction=reduction)


@pytest.mark.parametrize("where", ["host", "nvidia-shape", "cuda"], indirect=True)
@pytest.mark.parametrize("upstream", [1.0, 0.0, 1e-20])
def test_upstream_gradients(where, upstream):
    check_both(where, labels(where, ROWS), upstream=upstream)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_option(where, reduction):
    weight = random(where, CLASSES).detach().abs()
    target = labels(where, ROWS, ignored=3).to(torch.uint8)
    check_both(where, target, weight=weight, reduction=reduction, **ALL)


def test_probabilities(where):
    check_both(where, random(where, ROWS, CLASSES).detach().flip(0).softmax(1), label_smoothing=0.1)
    target = random(where, 2, CLASSES, 3).detach().flip(0).softmax(1)
    check(cross_entropy, unfused, [random(where, 2, CLASSES, 3)], target)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("size", "view"),
    [
        ((CLASSES,), lambda x: x),
        ((2, CLASSES, 3, 4), lambda x: x),
        ((2, 6, CLASSES), lambda x: x[:, :-1].transpose(1, 2)),
        ((5, 2 * CLASSES), lambda x: x[:, ::2]),
        ((CLASSES,), lambda x: x.expand(5, -1)),
        ((5, CLASSES), torch._neg_view),
    ],
)
def test_layouts(where, size, view, inplace):
    x = random(where, *size)
    rows = view(x).sum(min(view(x).ndim - 1, 1)).shape
    check(
        lambda x, target: cross_entropy(view(x * 1), target, inplace=inplace),
        lambda x, target: unfused(view(x), target),
        [x],
        labels(where, *rows),
    )


@pytest.mark.parametrize("rows", [(), (3, 7), (2, 1, 5)])
def test_a_layer_takes_any_rows_and_strides(where, rows):
    def turned(loss):
        return lambda x, w, target: loss(x[..., ::2], w.T, None, target, reduction="none")

    leaves = [random(where, *rows, 2 * FEATURES), random(where, FEATURES, CLASSES)]
    check(turned(fused_linear), turned(unfused_linear), leaves, labels(where, *rows))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_only_inplace_overwrites_and_never_a_leaf(where, dtype):
    leaf, target = random(where, ROWS, CLASSES, dtype=dtype), labels(where, ROWS)
    values = leaf.detach().clone()
    for logits, inplace in [(leaf * 1, False), (leaf, True), (leaf[:], True)]:
        cross_entropy(logits, target, inplace=inplace).backward()
        assert logits.equal(values)
    logits = leaf * 1
    with torch.no_grad():
        cross_entropy(logits, target, inplace=True)
    cross_entropy(logits, target, logits[0].detach(), inplace=True).backward()
    assert logits.equal(values)
    (grad,) = torch.autograd.grad(cross_entropy(logits, target, inplace=True), logits)
    assert grad.data_ptr() == logits.data_ptr()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cross_entropy(leaf.tanh(), target, inplace=True).backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_backward(where, reduction):
    leaves, target = layer(where), labels(where, ROWS)
    for loss in (
        cross_entropy(functional.linear(*leaves), target, reduction=reduction, inplace=True).sum(),
        fused_linear(*leaves, target, reduction=reduction).sum(),
    ):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(loss, leaves, create_graph=True)
        twice = torch.autograd.grad(2 * loss, leaves, retain_graph=True)
        half = torch.autograd.grad(loss / 2, leaves)
        torch.testing.assert_close(twice, [4 * grad for grad in half], rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(where, reentrant):
    ours = partial(checkpoint, fused_linear, use_reentrant=reentrant)
    check(ours, unfused_linear, layer(where), labels(where, ROWS))


def test_inplace_spares_what_a_checkpoint_needs(where):
    ours = partial(
        checkpoint, lambda x, y: cross_entropy(x.tanh(), y, inplace=True), use_reentrant=False
    )
    x = random(where, ROWS, CLASSES)
    check(ours, lambda x, y: unfused(x.tanh(), y), [x], labels(where, ROWS))


def test_a_traced_graph_holds_the_kernels(where):
    def both(x, target):
        return (loss := cross_entropy(x, target)), *torch.autograd.grad(loss / 2, x)

    x, target = random(where, ROWS, CLASSES), labels(where, ROWS)
    traced = make_fx(both)(x, target)
    torch.testing.assert_close(traced(x.detach() * 2, target), both(x * 2, target))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(where, dtype):
    def apart(x, w, b, target):
        return cross_entropy(functional.linear(x, w, b), target)

    for loss in (apart, fused_linear):
        ours, leaves = torch.autocast(where, dtype)(loss), layer(where)
        check(ours, unfused_linear, leaves, labels(where, ROWS), tolerance=TOLERANCE[dtype])
        assert ours(*leaves, labels(where, ROWS)) != loss(*leaves, labels(where, ROWS))


def test_a_loss_scale_saves_what_float16_would_lose(where):
    """Unscaled, all but the first class get less than half of its smallest number."""
    x, w = torch.ones(64, 1, device=where), torch.zeros(CLASSES, 1, device=where)
    w[0], target = 15.0, torch.ones(64, dtype=torch.int64, device=where)
    for loss in (linear_cross_entropy, lambda x, w, target: cross_entropy(x @ w.T, target)):
        weight, scaler = w.clone().requires_grad_(), torch.amp.GradScaler(where, 2.0**15)
        with torch.autocast(where, torch.float16):
            scaled = scaler.scale(loss(x, weight, target))
        scaled.backward()
        scaler.unscale_(torch.optim.SGD([weight]))
        assert weight.grad[2].item() == pytest.approx(w.softmax(0)[2].item(), rel=2e-3)


@pytest.mark.parametrize("where", ["host", "nvidia-shape", "cuda"], indirect=True)
def test_a_narrow_gradient_is_summed_wide(where):
    """Summed in bfloat16, it would stop growing at the 256th chunk."""
    x = torch.ones(8 * 384, 1, dtype=torch.bfloat16, device=where)
    w = x.new_zeros(2, 1).requires_grad_()
    linear_cross_entropy(x, w, x.new_zeros(len(x), dtype=torch.int64), reduction="sum").backward()
    assert w.grad.tolist() == [[-4 * 384], [4 * 384]]


def test_tied_weights(where):
    def tied(loss):
        return lambda w, target: loss(w[target.abs() % CLASSES].tanh(), w, None, target)

    w = random(where, CLASSES, FEATURES)
    check(tied(fused_linear), tied(unfused_linear), [w], labels(where, ROWS))


@pytest.mark.parametrize("frozen", [(), (0,), (1,), (0, 1)])
def test_no_work_for_a_gradient_that_nobody_wants(where, frozen):
    leaves, target = layer(where), labels(where, ROWS, ignored=0)
    for index in frozen:
        leaves[index].requires_grad_(False)
    check(fused_linear, unfused_linear, leaves, target)
    product = ROWS * FEATURES * CLASSES
    with Work() as work:
        fused_linear(*leaves, target).backward()
    assert work.multiplications == (3 - len(frozen)) * product + ROWS * CLASSES
    assert work.largest < ROWS * CLASSES / 2 + CLASSES
    with Work() as work, torch.no_grad():
        assert not fused_linear(*leaves, target).requires_grad
    assert work.multiplications == product


def test_mostly_ignored(where):
    target = torch.full((ROWS,), -100, device=where)
    target[[9, 20]] = 5
    check_both(where, target)


def test_ignored_rows_cost_nothing_on_the_host():
    x, w, _ = layer("cpu")
    with Work() as work:
        linear_cross_entropy(x, w, torch.tensor([-100] * (ROWS - 2) + [0, 1])).backward()
    assert work.multiplications == 3 * 2 * FEATURES * CLASSES


@pytest.mark.parametrize("rows", [0, ROWS])
def test_a_mean_over_nothing_is_zero(where, rows):
    leaves, target = layer(where, rows=(rows,)), torch.full((rows,), -100, device=where)
    for loss in (fused_linear(*leaves, target), cross_entropy(functional.linear(*leaves), target)):
        assert loss == 0
        assert not any(grad.any() for grad in torch.autograd.grad(loss, leaves))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_real_vocabulary_in_real_chunks(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    rows, dtype = (700, torch.float32) if device == "cpu" else (6001, torch.bfloat16)
    leaves = [random(device, *shape, dtype=dtype) for shape in [(rows, 16), (50257, 16), (50257,)]]
    target = torch.linspace(0, 50256, rows, device=device).long()
    tolerance = max(TOLERANCE[dtype], 2e-5)
    check(fused_linear, unfused_linear, leaves, target, tolerance=tolerance)
    with Work() as work:
        fused_linear(*leaves, target).backward()
    assert work.largest * dtype.itemsize <= (2**27 if device == "cpu" else 2**29)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torch_compile_has_one_graph(where, reduction):
    def both(apart, linear):
        return lambda x, w, b, target: (
            linear(x.sin(), w, b, target, reduction=reduction)
            + apart((x @ w.T).transpose(1, 2), target, reduction=reduction, z_loss=0.01)
        )

    torch.compiler.reset()
    backend = "inductor" if where == "cuda" else "aot_eager"
    ours = both(partial(cross_entropy, inplace=True), fused_linear)
    ours = torch.compile(ours, fullgraph=True, backend=backend)
    for length in (5, 7):  # The second makes it dynamic.
        leaves = layer(where, rows=(3, length))
        check(ours, both(unfused, unfused_linear), leaves, labels(where, 3, length))


@pytest.mark.parametrize("linear", [False, True])
def test_the_operator_is_as_it_is_declared(where, linear):
    inputs = layer(where) if linear else [random(where, CLASSES, ROWS).T]
    inputs, wanted = [each.detach() for each in inputs], [True] * len(inputs)
    dtype = torch.bfloat16 if linear else torch.float32
    settings = kernels.Settings("cross_entropy", dtype, "mean", -100)
    arguments = inputs, labels(where, ROWS), [], wanted, *settings
    assert set(torch.library.opcheck(torch.ops.clopt.loss, arguments).values()) == {"SUCCESS"}


def test_nothing_waits_for_the_card(stream):
    def run():
        loss = fused_linear(*leaves, target) + cross_entropy(functional.linear(*leaves), target)
        return torch.autograd.grad(loss / 2, leaves)

    leaves, target = layer(stream.device), labels(stream.device, ROWS)
    first = run()
    with stream.busy():
        second = run()
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_a_graph_replays_a_loss(stream):
    def both():
        return (loss := cross_entropy(x, target)), *torch.autograd.grad(loss, x, half)

    x, target = random(stream.device, ROWS, CLASSES), labels(stream.device, ROWS)
    half, made = torch.tensor(0.5, device=stream.device), []
    both()
    replay = stream.capture(lambda: made.extend(both()))
    for factor in (2, -1):
        x.data.mul_(factor)
        target.copy_(target.roll(1))
        wanted = both()  # This must leave the graph's own addresses alone.
        replay()
        torch.testing.assert_close(made, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"reduction": "none", "z_loss": 0.01, "softcap": 2.0}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("pixels", [(4, 4), (3, 7), (23, 101)])
def test_images(pixels, dtype, options):
    weight = random("cpu", CLASSES).detach().abs() if options else None
    x, target = random("cpu", 3, CLASSES, *pixels, dtype=dtype), labels("cpu", 3, *pixels)
    check(cross_entropy, unfused, [x], target, weight, **options)
    check(lambda x, *rest: cross_entropy(x * 1, *rest, inplace=True), unfused, [x], target)


def test_an_image_with_a_masked_class_and_an_ignored_nan():
    x, target = random("cpu", 1, 3, 20).detach(), torch.tensor([[-100] + [0] * 19])
    x[0, 2], x[0, :, 0] = -torch.inf, torch.nan
    loss = cross_entropy(x.requires_grad_(), target)
    wanted = unfused(x[..., 1:].double(), target[:, 1:])
    (slope,) = torch.autograd.grad(wanted, x)
    torch.testing.assert_close((loss, *torch.autograd.grad(loss, x)), (wanted.float(), slope))


@pytest.mark.parametrize("wrong", [CLASSES, -1, 2**40])
def test_a_class_out_of_range(where, request, wrong):
    leaves, target = layer(where), labels(where, ROWS)
    target[-1] = wrong
    for loss in (
        partial(fused_linear, *leaves),
        partial(cross_entropy, functional.linear(*leaves)),
    ):
        if "host" in request.node.name:
            with pytest.raises(ValueError, match=f"holds {wrong}, but there are 37 classes"):
                loss(target)
        else:
            assert loss(target).isnan()


X, W, B = layer("cpu")
Y = labels("cpu", ROWS)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": X.tolist()}, TypeError, "input is a list"),
        ({"input": X.long()}, TypeError, "input has dtype torch.int64"),
        ({"input": X.to_sparse()}, TypeError, "input is sparse"),
        ({"input": X[0, 0]}, ValueError, r"input ha\w+ shape \(\)"),
        ({"target": Y.bool()}, TypeError, "target has dtype torch.bool"),
        ({"target": Y[1:]}, ValueError, r"target has shape \(20,\), but must have shape \(21,\)"),
        ({"target": Y.float()}, ValueError, "floats are probabilities"),
        ({"target": Y.to("meta")}, ValueError, "target is on meta and input on cpu"),
        ({"target": X}, ValueError, "target requires a gradient"),
        ({"weight": torch.ones(2)}, ValueError, r"weight has shape \(2,\)"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"softcap": 0}, ValueError, "softcap must be in"),
        ({"label_smoothing": "0"}, TypeError, "label_smoothing must be a number"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must be an integer"),
    ],
)
def test_bad_input(changes, error, message):
    for loss in (cross_entropy, partial(linear_cross_entropy, linear_weight=W)):
        with pytest.raises(error, match=message):
            loss(**{"input": X, "target": Y % FEATURES} | changes)


def test_more_bad_input():
    with pytest.raises(ValueError, match=r"linear_weight \(8, 37\), but"):
        linear_cross_entropy(X, W.T, Y)
    with pytest.raises(ValueError, match=r"linear_bias has shape \(1,\)"):
        fused_linear(X, W, B[:1], Y)
    with pytest.raises(TypeError, match=r"linear_weight has dtype torch\.float16 and input"):
        linear_cross_entropy(X, W.half(), Y)
    with pytest.raises(ValueError, match="on meta, which clopt cannot reach"):
        cross_entropy(X.to("meta"), Y.to("meta"))
    (freed := X.detach().clone()).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="input has no memory"):
        cross_entropy(freed, Y)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        cross_entropy(torch.autograd.forward_ad.make_dual(X.detach(), X), Y % FEATURES)


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_ignored_rows_keep_gradients_of_zero_whatever_comes_from_upstream(where, reduction, dtype):
    inputs, target = layer(where, dtype), torch.full((ROWS,), -100, device=where)
    logits = random(where, ROWS, CLASSES, dtype=dtype)
    for loss, leaves in (
        (fused_linear(*inputs, target, reduction=reduction), inputs),
        (cross_entropy(logits, target, reduction=reduction), [logits]),
    ):
        assert not any(grad.any() for grad in torch.autograd.grad(loss.sum() / 0, leaves))


@pytest.mark.parametrize("narrow", [0, 1, 2])
def test_a_float16_gradient_gets_the_loss_scale_before_it_is_rounded(where, narrow):
    inputs = layer(where)
    inputs[narrow] = leaf = inputs[narrow].detach().half().requires_grad_()
    target, weight = labels(where, ROWS), torch.full((CLASSES,), 1e-8, device=where)
    with torch.autocast(where, torch.bfloat16):
        loss = fused_linear(*inputs, target, weight=weight, reduction="sum")
    (got,) = torch.autograd.grad(loss * 2**24, leaf)
    exact = [each.detach().double().requires_grad_() for each in inputs]
    loss = unfused_linear(*exact, target, weight=weight, reduction="sum")
    assert_near(got, torch.autograd.grad(loss * 2**24, exact[narrow])[0], 4e-2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("linear", [False, True])
def test_a_gradient_penalty_is_refused_when_compiled_too(backend, linear):
    def loss_of(x, w, b):
        if linear:
            return fused_linear(x, w, b, target)
        return cross_entropy(functional.linear(x, w, b), target)

    torch.compiler.reset()
    inputs, target = layer("cpu"), labels("cpu", ROWS)
    loss = torch.compile(loss_of, backend=backend, fullgraph=True)(*inputs)
    with pytest.raises(RuntimeError, match=r"second derivative|double backward|create_graph"):
        (slope,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        (loss + slope.square().sum()).backward()


@pytest.mark.parametrize("major", [7, 8])
def test_bfloat16_on_cards_before_and_from_ampere(monkeypatch, major):
    """The card is imitated: what matters is that torch refuses this product on the older ones."""
    addmm, widened = torch.addmm, []

    def as_on_the_card(total, a, b, *dtype, beta=1, out):
        if not dtype:
            return addmm(total, a, b, beta=beta, out=out)
        if major < 8:
            raise RuntimeError("addmm with out_dtype needs Ampere for bfloat16")
        widened.append(dtype)
        return addmm(total, a.float(), b.float(), beta=beta, out=out)

    inputs, target = layer("cpu", torch.bfloat16), labels("cpu", ROWS)
    monkeypatch.setattr(chunks, "HOST", chunks.HOST._replace(nbytes=1, rows=2))
    monkeypatch.setattr("clopt.torch._loss.layer.FEW_CHUNKS", 1)
    monkeypatch.setattr(torch, "addmm", as_on_the_card)
    monkeypatch.setattr("clopt.torch._loss.layer.VENDORS", {"cpu": vendors.Nvidia()})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 5))
    (got,) = torch.autograd.grad(fused_linear(*inputs, target), inputs[1])
    exact = [each.detach().double().requires_grad_() for each in inputs]
    assert_near(got, torch.autograd.grad(unfused_linear(*exact, target), exact[1])[0], 2e-2)
    assert bool(widened) == (major >= 8)
