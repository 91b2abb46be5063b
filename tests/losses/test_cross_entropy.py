import numpy as np
import pytest
import torch
from support import DTYPES, bits, buffer_sizes, device, host, normal

import clopt
from clopt._devices.profile import CPU, VENDORS


def reference(logits, targets, reduction="mean", upstream=1.0, z_loss=0.0, softcap=None, **options):
    x = torch.tensor(host(logits), requires_grad=True)
    capped = (softcap * torch.tanh(x / softcap) if softcap else x).reshape(-1, x.shape[-1])
    soft = targets.dtype.kind != "i"
    y = (
        torch.tensor(host(targets)).reshape(capped.shape)
        if soft
        else torch.tensor(targets).long().ravel()
    )
    weight = torch.tensor(host(options.pop("weight"))) if "weight" in options else None
    losses = torch.nn.functional.cross_entropy(capped, y, weight, reduction="none", **options)
    kept = torch.ones(len(y), dtype=bool) if soft else y != options.get("ignore_index", -100)
    losses = (losses + z_loss * capped.logsumexp(-1) ** 2 * kept).reshape(x.shape[:-1])
    count = kept.sum() if soft or weight is None else weight[y[kept]].sum()
    loss = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]
    (loss * torch.as_tensor(upstream)).sum().backward()
    return loss.detach().numpy(), x.grad.numpy()


def problem(rows, classes, dtype="float32"):
    (logits,) = normal([(rows, classes)], classes, dtype, scale=3)
    targets = np.random.default_rng(1).integers(classes, size=rows)
    targets[:3] = [classes - 1, -100, 0][:rows]
    return logits, targets


def check(logits, targets, tolerance=2e-6, **options):
    loss, wanted = reference(logits, targets, **options)
    arrays = {name: clopt.to_device(options.pop(name)) for name in ("weight",) if name in options}
    x = clopt.to_device(logits)
    got = clopt.cross_entropy(x, clopt.to_device(targets), grad=x, **options, **arrays)
    np.testing.assert_allclose(host(got) if loss.ndim else float(got), loss, rtol=3e-6, atol=1e-6)
    np.testing.assert_allclose(
        host(x), wanted, rtol=tolerance, atol=tolerance * np.abs(wanted).max()
    )


@pytest.mark.core
@pytest.mark.parametrize("classes", [1, 2, 19, 20, 257, 1027, 5001])
def test_short_rows(shape, classes):
    check(*problem(11, classes))


@pytest.mark.parametrize("classes", [9001, 50257, 256000])
@pytest.mark.parametrize(
    "profile", [CPU, VENDORS["nvidia"], VENDORS["amd"]], ids=["cpu", "nv", "amd"]
)
def test_long_rows(impose, profile, classes):
    impose(profile)
    check(*problem(5, classes))


def test_options_over_several_stretches_of_a_row(impose):
    impose(VENDORS["amd"])
    weight = np.linspace(0.5, 2, 60_001, dtype=np.float32)
    check(*problem(3, len(weight)), label_smoothing=0.2, weight=weight, softcap=2.0, z_loss=0.01)


def test_millions_of_rows(shape):
    check(*problem(2_000_003, 2))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_dtypes(shape, dtype):
    tolerance = {"float64": 1e-13, "float16": 1e-3, "bfloat16": 4e-3}[dtype]
    logits, targets = problem(7, 1001, dtype)
    check(logits, targets.astype(np.int32), tolerance)


WEIGHT = np.linspace(0.5, 2, 301, dtype=np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.2},
        {"weight": WEIGHT},
        {"z_loss": 0.01},
        {"softcap": 2.0},
        {"ignore_index": 0},
        {"reduction": "sum"},
        {
            "label_smoothing": 0.2,
            "weight": WEIGHT,
            "softcap": 2.0,
            "z_loss": 0.01,
            "reduction": "none",
        },
    ],
    ids="-".join,
)
def test_options(shape, options):
    logits, targets = problem(9, 301)
    targets[1] = options.get("ignore_index", -100)
    check(logits, targets, **options)
    plain = reference(logits, np.where(targets == 0, 0, targets))[0]
    assert np.abs(reference(logits, targets, **options)[0] - plain).max() > 1e-3


@pytest.mark.core
def test_probabilities(shape):
    logits, _ = problem(9, 301)
    soft = np.random.default_rng(2).dirichlet(np.ones(301), 9).astype(np.float32)
    check(logits, soft, label_smoothing=0.1, weight=WEIGHT)


def test_new_shapes_compile_nothing(shape):
    check(*problem(8, 300))
    builds = clopt.cache_info()[:2]
    for rows, classes in ((1, 299), (77, 512), (300, 1000)):
        check(*problem(rows, classes))
    assert clopt.cache_info()[:2] == builds


def test_minus_infinity_and_large_logits(shape):
    logits, targets = problem(4, 301)
    logits[:, 1:200] = -np.inf
    logits[3] += 1e4
    targets[3] = 250
    check(logits, targets)
    soft = np.eye(301, dtype=np.float32)[[0, 300, 0, 250]]
    wanted = reference(logits, soft.argmax(1))[0]
    assert float(clopt.cross_entropy(logits, soft)) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("view", [lambda x: x[:, :-1, :257], lambda x: x.transpose((2, 1, 0))])
def test_views_of_logits(shape, view):
    (whole,) = normal([(30, 4, 260)])
    targets = np.random.default_rng(0).integers(30, size=view(whole).shape[:-1])
    loss, wanted = reference(view(whole), targets)
    x = clopt.to_device(whole)
    assert float(clopt.cross_entropy(view(x), targets, grad=view(x))) == pytest.approx(
        loss, rel=1e-6
    )
    view(whole)[...] = wanted
    np.testing.assert_allclose(x.get(), whole, atol=1e-8)


def test_many_adjacent_rows(shape):
    logits, targets = problem(2**14 + 3, 21)
    loss, wanted = reference(logits, targets)
    x = clopt.to_device(logits.T.copy()).T
    assert clopt.cross_entropy(x, targets, grad=x) == pytest.approx(loss, rel=1e-6)
    np.testing.assert_allclose(x.get(), wanted, atol=1e-10)


@pytest.mark.core
def test_numpy_arrays_and_upstream_gradients(host_memory):
    grad, upstream = np.full((3, 2), 9, np.float32), np.float32([0, 2, 3])
    losses = clopt.cross_entropy(
        np.zeros((3, 2), np.float32), [-100, 0, 1], grad=grad, reduction="none", grad_scale=upstream
    )
    np.testing.assert_allclose(losses, [0, 0.693147, 0.693147], rtol=1e-6)
    assert (losses.dtype, losses.shape) == (np.float32, (3,))
    np.testing.assert_allclose(grad, [[0, 0], [-1, 1], [1.5, -1.5]], rtol=1e-6)


def test_everything_ignored_and_no_rows():
    logits = device([[1, 2, 3]])
    assert float(clopt.cross_entropy(logits, device([-100], "int64"), grad=logits)) == 0
    assert not host(logits).any()
    assert float(clopt.cross_entropy(device(np.zeros((0, 3))), np.zeros(0, int))) == 0


def test_the_loss_alone_leaves_the_logits():
    logits = device([1, 2, 3])
    assert [float(clopt.cross_entropy(logits, 0)) for _ in "ab"] == pytest.approx([2.407606] * 2)
    assert host(logits).tolist() == [1, 2, 3]


def test_unequal_micro_batches():
    batches, total = [device([[0, 0]]), device([[0, 2]] * 3)], 0
    for x in batches:
        total += float(
            clopt.cross_entropy(x, [0] * len(x), grad=x, reduction="sum", grad_scale=0.25)
        )
    assert total / 4 == pytest.approx(1.768483)
    np.testing.assert_allclose(host(batches[0]), [[-0.125, 0.125]], rtol=1e-6)
    np.testing.assert_allclose(host(batches[1]), [[-0.220199, 0.220199]] * 3, rtol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize("wrong", [3, -1, 2**40])
def test_a_target_out_of_range(shape, wrong):
    logits, targets = device(np.zeros((2, 3))), np.array([wrong, 1])
    with pytest.raises(ValueError, match=f"holds {wrong}.*3 classes"):
        clopt.cross_entropy(logits, targets, grad=logits)
    targets, weight = clopt.to_device(targets), device([1, 1, 1])
    assert np.isnan(float(clopt.cross_entropy(logits, targets, weight=weight)))
    losses = clopt.cross_entropy(logits, targets, weight=weight, grad=logits, reduction="none")
    np.testing.assert_allclose(host(losses), [np.nan, np.log(3)], rtol=1e-6)
    np.testing.assert_allclose(host(logits), [[np.nan] * 3, [1 / 3, -2 / 3, 1 / 3]], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda x: {"targets": [0]}, "targets has shape"),
        (lambda x: {"targets": np.zeros(2, np.float32)}, "probabilities"),
        (lambda x: {"weight": [1, 1]}, "weight has shape"),
        (lambda x: {"grad": device([1])}, "grad has shape"),
        (lambda x: {"grad": x[::-1]}, "overlap"),
        (lambda x: {"reduction": "avg"}, "reduction"),
        (lambda x: {"label_smoothing": 1.5}, "label_smoothing"),
        (lambda x: {"softcap": 0}, "softcap"),
        (lambda x: {"grad_scale": device([1, 1])}, "reduction='none'"),
    ],
)
def test_bad_input(options, message):
    logits = device(np.ones((2, 3)))
    with pytest.raises(ValueError, match=message):
        clopt.cross_entropy(logits, **{"targets": [0, 1], "grad": logits} | options(logits))
    assert bits(logits) == bits(np.ones((2, 3), np.float32))


@pytest.mark.parametrize("loss", ["cross_entropy", "mse_loss"])
def test_no_temporary_is_the_size_of_the_input(shape, monkeypatch, loss):
    x, target = device(np.zeros((64, 4099))), device(np.ones((64, 4099)))
    sizes = buffer_sizes(monkeypatch)
    assert float(getattr(clopt, loss)(x, target if loss == "mse_loss" else [0] * 64, grad=x)) > 0
    assert 0 < sum(sizes) < x.nbytes / 100
