"""Gradients of some rows, in the core."""

import numpy as np
import pyopencl as cl
import pytest
import table
from support import (
    EVERY_FORMAT,
    THREE_BYTES,
    bits,
    buffer_sizes,
    counted,
    device,
    frozen,
    host,
    normal,
    own_rule,
)

import clopt
from clopt import Rows, State
from clopt._devices import opencl

WHOLE_TENSOR = {"Adafactor", "LAMB", "LARS", "Muon", "Prodigy"}


def lookups(count, shape, seed=0, dtype="float32", zipf=False):
    rng = np.random.default_rng(seed)
    indices = (rng.zipf(1.3, count) - 1) % shape[0] if zipf else rng.integers(shape[0], size=count)
    return Rows(indices, rng.standard_normal((count, *shape[1:])).astype(dtype))


def on_device(rows):
    return Rows(*clopt.to_device([np.asarray(rows.indices), rows.values]))


def dense(rows, shape):
    np.add.at(total := np.zeros(shape), rows.indices, rows.values.astype(float))
    return total


def summed(rows, shape, dtype="float32"):
    """The gradient, as a step of plain SGD finds it."""
    clopt.SGD([weight := device(np.zeros(shape), dtype)], 1, maximize=True).step([rows])
    return host(weight)


@pytest.mark.core
@pytest.mark.parametrize(("size", "count"), [((300, 5), 700), ((9, 32), 1100), ((40,), 17)])
def test_equal_rows_are_summed(shape, size, count):
    rows = lookups(count, size, zipf=True)
    np.testing.assert_allclose(summed(on_device(rows), size), dense(rows, size), atol=1e-4)


@pytest.mark.parametrize("count", [0, 1, 15, 16, 17, 1023, 1024, 1025, 2049, 70_000])
def test_any_count_with_a_row_that_takes_most_lookups(shape, count):
    size, rng = (70_000, 3), np.random.default_rng(count)
    indices = np.where(rng.random(count) < 0.7, 65_536, rng.integers(size[0], size=count))
    for each in (indices, np.full(count, 3), np.arange(count)[::-1]):
        rows = Rows(each, rng.integers(-9, 9, (count, 3)).astype("f"))  # Their sums are exact.
        assert (summed(rows, size) == dense(rows, size)).all()


def test_sums_have_the_same_bits_in_every_shape_and_run(impose):
    rows, found = lookups(5000, (50, 20), zipf=True), set()
    for serial in (True, False, False):
        impose(serial=serial, tensor_cores=False)
        found.add(summed(rows, (50, 20)).tobytes())
    assert len(found) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_values_and_indices_of_any_kind(dtype, host_memory):
    rows, size = lookups(12, (7, 2, 3), dtype=dtype), (7, 2, 3)
    strided = np.repeat(rows.values, 2, axis=-1)[..., ::2]
    for each in (
        Rows(rows.indices.tolist(), strided),
        Rows(
            rows.indices.astype(np.int32).reshape(3, 4).T,
            rows.values.reshape(3, 4, 2, 3).swapaxes(0, 1),
        ),
        Rows(device(np.r_[0, rows.indices], "int32")[1:], rows.values),
    ):
        np.testing.assert_allclose(summed(each, size), dense(rows, size), atol=1e-6)
    assert not summed(Rows([], rows.values[:0]), size).any()
    if dtype == "float64":
        np.testing.assert_allclose(summed(rows, size, dtype), dense(rows, size), atol=1e-14)


@pytest.mark.parametrize("name", sorted(table.TABLE.keys() - WHOLE_TENSOR))
def test_every_elementwise_rule_steps_its_rows_and_no_others(name):
    """Rows that have a gradient at every step go as a dense weight of only those would."""
    options, chosen, shapes = table.options_of(name), [7, 2, 4], [(1,), (3, 5)]
    wanted = table.reference(name, options, shapes)[1]
    (start,) = normal([(9, 5)], 9)
    start[chosen] = table.weights(shapes)[1]
    lr = options.pop("lr")
    weight = start.copy()
    optimizer = getattr(clopt, name)([weight], lambda k: table.rate(lr, k), lazy=True, **options)
    for step in range(table.STEPS):
        half = table.gradients(step, shapes)[1] / 2
        optimizer.step([Rows(chosen * 2, np.concatenate([half, half]))])
    np.testing.assert_allclose(weight[chosen], wanted, rtol=2e-5, atol=2e-5)
    assert bits(np.delete(weight, chosen, 0)) == bits(np.delete(start, chosen, 0))


def test_lazy_adamw_follows_its_formula_beside_a_dense_weight(shape):
    shapes, options = [(30, 6), (4,), (20, 16)], {"lr": 0.1, "weight_decay": 0.3}
    params, wanted = clopt.to_device(normal(shapes)), normal(shapes, dtype=float)
    moments = [np.zeros((2, *size)) for size in shapes]
    optimizer = clopt.AdamW(params, lazy=True, max_grad_norm=2, **options)
    for t in range(1, 7):
        given = [lookups(5 * t, shapes[0], t), *normal([(4,)], t), lookups(9 - t, shapes[2], t)]
        result = optimizer.step(given, grad_scale=0.5)
        grads = [0.5 * (dense(g, s) if s[1:] else g) for g, s in zip(given, shapes, strict=True)]
        norm = np.sqrt(sum((g**2).sum() for g in grads))
        assert result.grad_norm == pytest.approx(norm, rel=1e-6)
        for p, g, (m, v), each in zip(wanted, grads, moments, given, strict=True):
            at = np.unique(each.indices) if isinstance(each, Rows) else slice(None)
            g = g[at] * min(1, 2 / (norm + 1e-6))
            m[at], v[at] = 0.9 * m[at] + 0.1 * g, 0.999 * v[at] + 0.001 * g * g
            direction = m[at] / (1 - 0.9**t) / (np.sqrt(v[at] / (1 - 0.999**t)) + 1e-8)
            p[at] -= 0.1 * (0.3 * p[at] + direction)
    for param, p in zip(params, wanted, strict=True):
        np.testing.assert_allclose(host(param), p, atol=2e-5)


@pytest.mark.parametrize("bad", ["sparse", "dense", "sum"])
def test_one_decision_to_skip(bad):
    params = normal([(5, 3), (2,)])
    optimizer, before = clopt.Adagrad(params, skip_nonfinite=True), list(map(bits, params))
    values = np.full((2, 3), {"sparse": np.nan, "sum": 3e38}.get(bad, 1), "f")
    other = np.full(2, np.inf if bad == "dense" else 1, "f")
    assert optimizer.step([Rows([1, 1], values), other]).skipped
    assert list(map(bits, params)) == before and not optimizer.state_dict()["state"]


@pytest.mark.core
@pytest.mark.parametrize("format_name", ["float16-24", "bfloat16-24", "bfloat16-32", "int4"])
def test_narrow_rows_get_the_bits_of_a_dense_step(shape, format_name):
    (dtype, storage), size, chosen = EVERY_FORMAT[format_name], (11, 96), [9, 0, 4, 5]
    start, runs = normal([size], dtype=dtype)[0], []
    for is_sparse in (True, False):
        optimizer = clopt.AdamW([weight := device(start, dtype)], 0.1, lazy=True, **storage)
        for step in range(3):
            rows = Rows(chosen, normal([(4, 96)], step)[0])
            optimizer.step([rows if is_sparse else dense(rows, size).astype("f")])
        entry = optimizer.state_dict()["state"][0]
        arrays = [v.reshape(11, -1) for k, v in entry.items() if k not in ("step", "_layout")]
        runs.append([weight.get(), *arrays])
    for sparse, whole in zip(*runs, strict=True):
        assert bits(sparse[chosen]) == bits(whole[chosen])
    assert bits(np.delete(runs[0][0], chosen, 0)) == bits(np.delete(start, chosen, 0))


OWN = "a += g; b = maximum(b, g * g); p -= lr * (a + b + z - p);"


@pytest.mark.parametrize("state_dtype", [None, pytest.param("int8", marks=pytest.mark.core)])
def test_a_row_that_comes_late_starts_from_the_initial_state(shape, state_dtype, tmp_path):
    states = {"a": State(initial=3), "b": State(initial="lr", moment=2), "z": State(initial="p")}
    kind, (start,) = own_rule(tmp_path, OWN, states=states), normal([(6, 32)])
    weight, zeros = device(start), np.zeros((1, 32), "f")
    optimizer = kind([weight], 0.5, lazy=True, skip_nonfinite=True, state_dtype=state_dtype)
    fresh = optimizer.state_dict()
    for _ in range(2):  # The second time, the state's memory holds old values.
        assert optimizer.step([Rows([0], zeros + np.nan)]).skipped
        optimizer.step([Rows([1], zeros)])
        optimizer.step([Rows([5], zeros)])
        np.testing.assert_allclose(host(weight)[5], start[5] - 0.5 * 3.5, atol=0.01)
        optimizer.step([Rows([5], zeros + 7)])
        optimizer.load_state_dict(fresh)
        weight.set(start := start + 1)


@pytest.mark.parametrize(("width", "state_dtype"), [(7, None), (96, "int8")])
def test_rows_lie_across_the_buffers_of_a_large_table(shape, impose, width, state_dtype):
    size, profile, found = (100_000 // width, width), opencl.device_of(shape).profile, []
    for max_buffer in (profile.max_buffer, 2**17):
        impose(profile, max_buffer=max_buffer, uses_host_memory=False, compute_units=2)
        (weight,) = normal([size])
        optimizer = clopt.Adam([weight], 0.1, lazy=True, ema_decay=0.5, state_dtype=state_dtype)
        for step in range(2):
            rows = lookups(50, size, step)
            rows.indices[:6] = np.arange(2**14, 100_000, 2**14) // width
            optimizer.step([rows])
        found.append(weight)
    np.testing.assert_allclose(*found, atol=0.02 if state_dtype else 0)


@pytest.mark.slow
def test_a_table_of_more_than_two_to_the_31_elements():
    if not opencl.device_of(clopt.default_queue()).profile.uses_host_memory:
        pytest.skip("only the host's memory can be left untouched")
    weight, last = np.zeros((2**26 + 9, 33), "float16"), 2**26 + 8
    chosen = [last, 0, 2**31 // 33, last]
    clopt.SGD([weight], 1, master_bits=16).step([Rows(chosen, np.ones((4, 33), "f"))])
    assert weight[chosen].tolist() == [[-n] * 33 for n in (2, 1, 1, 2)]
    assert not weight[[1, last - 1, 2**31 // 33 - 1, 2**31 // 33 + 1]].any()


def test_a_new_count_needs_no_plan_and_no_wait_and_memory_follows_it(monkeypatch):
    size = (100_000, 8)
    optimizer = clopt.Adagrad([device(np.zeros(size))], max_grad_norm=1)
    optimizer.step([on_device(lookups(5, size))])
    later = [on_device(lookups(count, size)) for count in (900, 3, 901, 40)]
    calls = [counted(monkeypatch, opencl.OpenCLDevice, n) for n in ("launch", "compile", "wait")]
    sizes = buffer_sizes(monkeypatch)
    for rows in later:
        optimizer.step([rows])
    assert calls == [[], [], []]
    assert 900 * 8 * 4 < sum(sizes) < 2 * 900 * 8 * 4


def test_many_tables_share_their_launches(monkeypatch):
    def launches(tables):
        params = [np.zeros((9, 4), "f") for _ in range(tables)]
        grads = [lookups(k, (9, 4), k) for k in range(1, tables + 1)]
        calls = counted(monkeypatch, opencl.OpenCLDevice, "launch")
        clopt.SGD(on_card := clopt.to_device(params), 1).step(list(map(on_device, grads)))
        count = len(calls)
        for param, rows in zip(on_card, grads, strict=True):
            np.testing.assert_allclose(-host(param), dense(rows, (9, 4)), atol=1e-6)
        return count

    assert launches(12) == launches(1)


def test_zero_grads_clears_the_values_after_both_weights_have_read_them():
    params, rows = clopt.to_device([np.zeros((4, 3), "f")] * 2), lookups(50, (4, 3))
    clopt.SGD(params, 1).step([given := on_device(rows)] * 2, zero_grads=True)
    np.testing.assert_allclose(-host(params[1]), dense(rows, (4, 3)), atol=1e-5)
    assert not host(given.values).any()


ONE = np.ones((1, 4), "f")


@pytest.mark.parametrize(
    ("name", "options", "rows", "message"),
    [
        ("SGD", {}, Rows([5], ONE), r"grads\['w'\] has the index 5.*0 to 4"),
        ("SGD", {}, Rows([-1], ONE), "the index -1"),
        ("SGD", {}, Rows([0], ONE[:, :3]), r"grads\['w'\].values has shape \(1, 3\).*\(1, 4\)"),
        ("SGD", {}, Rows([0, 1], ONE), r"must have \(2, 4\)"),
        ("SGD", {}, Rows([0.0], ONE), "indices has dtype float64"),
        ("SGD", {"momentum": 0.9}, Rows([0], ONE), "lazy=True"),
        ("SGD", {"weight_decay": 0.1}, Rows([0], ONE), "lazy=True"),
        ("Adagrad", {"ema_decay": 0.9}, Rows([0], ONE), "lazy=True"),
        ("Adam", {}, Rows([0], ONE), "lazy=True"),
        ("Adam", {"lazy": True, "state_dtype": "int8"}, Rows([0], ONE), "such as 32 or 64.*not 4"),
        ("Adam", {"lazy": True, "caution": True}, Rows([0], ONE), "whole tensor"),
        *[
            (n, {"lazy": True, "lr": 1}, Rows([0], ONE), "whole tensor")
            for n in sorted(WHOLE_TENSOR)
        ],
    ],
)
def test_refusals_change_nothing(name, options, rows, message):
    params = {"b": np.ones(2, "f"), "w": np.ones((5, 4), "f")}
    optimizer = getattr(clopt, name)(params, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step({"b": np.ones(2, "f"), "w": rows})
    assert all((p == 1).all() for p in params.values()) and optimizer.steps == 0


def test_other_layouts_are_refused():
    with pytest.raises(ValueError, match="weight must be contiguous"):
        clopt.SGD([np.ones((5, 4), "f", order="F")]).step([Rows([0], ONE)])
    with pytest.raises(ValueError, match="values is not contiguous"):
        clopt.SGD([device(np.ones((5, 2)))]).step([Rows([0, 1], device(np.eye(2)).T)])
    with pytest.raises(ValueError, match="no axes"):
        clopt.SGD([np.ones((), "f")]).step([Rows([0], ONE[0, :1])])


def test_a_subclass_with_another_rule_is_not_taken_to_rest(tmp_path):
    (path := tmp_path / "own.cl.j2").write_text("p -= lr * (g + 1);")
    with pytest.raises(ValueError, match="lazy=True"):
        type("_Own", (clopt.SGD,), {"template": path})([np.ones((5, 4), "f")]).step(
            [Rows([0], ONE)]
        )


@pytest.mark.parametrize("stray", [pytest.param(5, marks=pytest.mark.core), -1, 2**32 + 1])
def test_a_stray_index_on_the_device_touches_nothing_and_is_reported(shape, stray):
    memory = device(np.zeros((7, 4)))
    optimizer = clopt.SGD({"other": device(ONE), "w": memory[1:6]}, 1, max_grad_norm=100)
    good, bad = (on_device(Rows([2, k, 2], np.ones((3, 4), "f"))) for k in (0, stray))

    def next_step(_):
        cl.enqueue_marker(shape).wait()  # rusticl's finish() may return before the step has ended.
        optimizer.step({"w": good})

    reads = [
        next_step,
        lambda r: r.skipped,
        lambda _: optimizer.steps,
        lambda _: optimizer.state_dict(),
    ]
    for count, read in enumerate(reads, 1):
        result = optimizer.step({"other": on_device(Rows([0], ONE)), "w": bad})
        with pytest.raises(
            clopt.Error, match=r"index number 1 of grads\['w'\] was not from 0 to 4"
        ):
            read(result)
        assert result.grad_norm == pytest.approx(20**0.5)
        assert host(memory)[:, 0].tolist() == [0, 0, 0, -2 * count, 0, 0, 0]


def test_a_run_resumes_to_the_bit(tmp_path):
    def start(weight):
        return clopt.AdamW([weight], lazy=True, **THREE_BYTES)

    (weight,) = normal([(40, 32)], dtype="bfloat16")
    (optimizer := start(weight)).step([lookups(9, (40, 32))])
    optimizer.save(tmp_path / "a")
    (resumed := start(twin := weight.copy())).load(tmp_path / "a")
    for each in (optimizer, resumed):
        each.step([lookups(60, (40, 32), 1)])
    assert bits(weight) == bits(twin) and frozen(optimizer.state_dict()) == frozen(
        resumed.state_dict()
    )


def test_a_dense_runs_checkpoint_leaves_lazy_on():
    optimizer = clopt.Adam([weight := np.ones((5, 4), "f")], 1, lazy=True)
    optimizer.load_state_dict(clopt.Adam([weight], 1).state_dict())
    optimizer.step([Rows([0], ONE)])
    assert weight[:, 0].round().tolist() == [0, 1, 1, 1, 1]


def test_rows_in_the_wrong_place_or_form_are_explained():
    weight = np.ones((5, 4), "f")
    with pytest.raises(TypeError, match=r"grads\[0\] is a tuple.*clopt\.Rows\(indices, values\)"):
        clopt.SGD([weight]).step([([0], ONE)])
    with pytest.raises(TypeError, match=r"tensors\[0\] is a Rows.*max_grad_norm"):
        clopt.grad_norm([Rows([0], ONE)])
    with pytest.raises(TypeError, match=r"grads\[0\] is a Rows; only an optimizer's step"):
        clopt.accumulate([weight], [Rows([0], ONE)])
    assert (weight == 1).all()
