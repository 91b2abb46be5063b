"""clopt.tinygrad.cross_entropy against unfused float64 torch, eagerly and under TinyJit."""

import numpy as np
import pytest
import torch
from support import normal
from test_tinygrad import on_opencl  # noqa: F401
from test_torch_loss import ALL, unfused
from tinygrad import GlobalCounters, Tensor, TinyJit, Variable, dtypes

import clopt.tinygrad
from clopt.tinygrad import cross_entropy

(LOGITS,) = normal([(2, 5, 37)], 0, scale=2)
TARGETS = np.array([[36, 3, 0, 7, 3], [1, 2, 3, 4, 5]], np.int32)


def reference(logits, targets, factors, weight=None, **options):
    x, y = torch.tensor(logits, dtype=torch.float64, requires_grad=True), torch.tensor(targets)
    y = y.flatten(0, -2) if y.is_floating_point() else y.flatten()
    weight = weight and torch.tensor(weight)
    loss = unfused(x.reshape(-1, x.shape[-1]), y, weight, **options)
    (loss * torch.tensor(factors).flatten()).sum().backward()
    return loss.detach().numpy().ravel(), x.grad.numpy()


def assert_near(got, wanted, tolerance=5e-6):
    got = got.float().numpy().reshape(wanted.shape)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


@pytest.mark.parametrize(
    "options",
    [
        {"ignore_index": 3},
        {"reduction": "sum"},
        {"reduction": "none", **ALL},
        {"weight": [k / 8 for k in range(37)], **ALL},
    ],
)
def test_eagerly_and_under_tinyjit(options):
    factors = normal([TARGETS.shape if options.get("reduction") == "none" else (1,)], 1)[0]

    def run(x, targets, upstream):
        loss = cross_entropy(x, targets, **options)
        (grad,) = (loss * upstream).sum().gradient(x)
        return loss.realize(grad), grad

    jit = TinyJit(run)
    for k in range(4):
        values = LOGITS * (k + 1), np.roll(TARGETS, k), factors * (k + 1)
        got = jit(*(Tensor(each).realize() for each in values))
        for pair in zip(got, reference(*values, **options), strict=True):
            assert_near(*pair)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16], ids=str)
def test_views_expressions_and_narrow_logits(dtype):
    x = Tensor(LOGITS).cast(dtype).realize()
    values = x.float().numpy()
    for view in (lambda t: t[1], lambda t: t[:, 1:], lambda t: t[1, 2]):
        x.grad = None
        loss = cross_entropy(view(x), view(Tensor(TARGETS)) + 0).backward()
        wanted, grad = reference(view(values), view(TARGETS), 1.0)
        view(whole := np.zeros(values.shape))[...] = grad
        assert loss.dtype == dtypes.float32
        assert_near(loss, wanted)
        assert_near(x.grad, whole, 5e-6 if dtype == dtypes.float32 else 4e-3)
    assert (x.float().numpy() == values).all()


def test_probabilities_constants_and_no_rows():
    soft = torch.tensor(LOGITS).flip(0).softmax(-1).numpy()
    loss = cross_entropy(x := Tensor(LOGITS), Tensor(soft)).backward()
    for pair in zip((loss, x.grad), reference(LOGITS, soft, 1.0), strict=True):
        assert_near(*pair)
    zeros = Tensor.zeros(3, dtype=dtypes.int32)
    assert cross_entropy(Tensor.ones(3, 4), zeros).item() == pytest.approx(np.log(4))
    assert cross_entropy(Tensor.ones(0, 4), zeros[:0]).item() == 0
    assert np.isnan(cross_entropy(Tensor.ones(3, 4), zeros + 4).item())


def test_a_loss_that_was_read_keeps_its_gradient():
    x = Tensor(LOGITS).realize()
    loss = cross_entropy(x * 2, Tensor(TARGETS.astype(np.uint8)))
    wanted, grad = reference(LOGITS * 2, TARGETS, 2.0)
    assert_near(loss, wanted)
    assert_near(loss.gradient(x)[0], grad)


def test_the_logits_are_made_once_and_never_copied():
    x, w, targets = (Tensor(each).realize() for each in (LOGITS, LOGITS[0].T, TARGETS % 5))
    loss = cross_entropy(logits := x @ w, targets)
    GlobalCounters.reset()
    loss.realize(*loss.gradient(logits))
    assert GlobalCounters.kernel_count == 6  # the product, our two, and three for single numbers


def test_training_follows_tinygrads_own_loss():
    def train(loss_of):
        w = Tensor(normal([(37, 37)], 2, scale=0.1)[0])
        optimizer = clopt.tinygrad.AdamW([w], 0.01)

        @TinyJit
        def iteration(x, targets):
            optimizer.zero_grad()
            return loss_of(x @ w, targets).backward().realize(*optimizer.schedule_step())

        batches = [(Tensor(np.roll(LOGITS, k)), Tensor(TARGETS)) for k in range(6)]
        return [iteration(*batch).item() for batch in batches]

    own = train(Tensor.sparse_categorical_crossentropy)
    assert train(cross_entropy) == pytest.approx(own, rel=1e-5)


def test_only_the_logits_have_a_gradient_and_only_a_first():
    x, soft = Tensor(LOGITS), Tensor(LOGITS + 1)
    (grad,) = cross_entropy(x, Tensor(TARGETS)).gradient(x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.square().sum().gradient(x)
    loss = cross_entropy(x, (soft * 2).softmax())
    of_logits, of_targets = loss.gradient(x, soft)
    assert of_logits.numpy().any()
    with pytest.raises(RuntimeError, match="detach them"):
        of_targets.realize()


def test_bad_input():
    x, y = Tensor(LOGITS), Tensor(TARGETS)
    length = Variable("length", 1, 5).bind(2)
    for arguments, options, error, message in [
        ((LOGITS, y), {}, TypeError, "logits is a ndarray"),
        ((x, TARGETS), {}, TypeError, "targets is a ndarray"),
        ((y, y), {}, TypeError, "logits has dtype"),
        ((x, y == 0), {}, TypeError, "targets has dtype"),
        ((x, y[0]), {}, ValueError, r"targets has shape \(5,\), but must have shape \(2, 5\)"),
        ((x[0, 0, 0], y), {}, ValueError, "needs a last axis"),
        ((x[:, :length], y[:, :length]), {}, ValueError, "symbolic shape"),
        ((x, y), {"weight": [1.0]}, ValueError, r"weight has shape \(1,\)"),
        ((x, y), {"z_loss": -1}, ValueError, "z_loss must be in"),
        ((x, y.to("PYTHON")), {}, ValueError, "targets is on PYTHON"),
        ((x.to("PYTHON"), y), {}, ValueError, "run with DEV=CL"),
    ]:
        with pytest.raises(error, match=message):
            cross_entropy(*arguments, **options)
