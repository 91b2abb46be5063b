"""16-bit weights and narrow state."""

import numpy as np
import pytest
import table
from support import (
    BF16,
    FORMATS,
    THREE_BYTES,
    bits,
    buffer_sizes,
    device,
    frozen,
    host,
    joined,
    normal,
)

import clopt
from clopt._ops.formats import MOMENTS

NARROW = list(MOMENTS)
RANDOM = {"master_bits": 16, "stochastic_rounding": True}


def adamw_path(grads, state_dtype, lr=1e-3):
    """The weights after each step, from 0, and the last second moment."""
    p, path = np.zeros(grads.shape[1], np.float32), [np.zeros(grads.shape[1])]
    optimizer = clopt.AdamW([p], lr, weight_decay=0, state_dtype=state_dtype)
    for grad in grads.astype(np.float32):
        optimizer.step([grad])
        path.append(p.copy())
    return np.array(path), optimizer.state_dict(portable=True)["state"][0]["exp_avg_sq"]


def drifting(scale=1e-3):
    return scale * (0.5 + np.random.default_rng(0).standard_normal((1000, 1024)))


def error(grads, state_dtype, among=slice(None)):
    got, wanted = (adamw_path(grads, kind)[0][-1, among] for kind in (state_dtype, None))
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("state_dtype", NARROW)
class TestNarrowState:
    def test_a_second_moment_decays(self, state_dtype):
        grads = np.random.default_rng(0).standard_normal((4200, 1024)) * 1e-4
        grads[:200] *= 100
        got, wanted = (adamw_path(grads, kind)[1] for kind in (state_dtype, None))
        assert 0.9 < np.sqrt(got.mean() / wanted.mean()) < 1.1

    def test_an_outlier_in_each_block(self, state_dtype):
        grads = drifting()
        grads[:, 5::32] *= 1e4
        most = 0.75 if state_dtype == "int4" else 0.25  # Weights that stood still would give 1.
        assert error(grads, state_dtype, np.arange(1024) % 32 != 5) < most
        assert np.abs(np.diff(adamw_path(grads, state_dtype)[0], axis=0)).max() < 5e-3

    def test_mostly_zero_gradients(self, state_dtype):
        grads = drifting() * (np.random.default_rng(1).random((1000, 1024)) < 0.1)
        assert error(grads, state_dtype) < {"int8": 0.1, "int4": 0.3}.get(state_dtype, 0.03)

    @pytest.mark.parametrize("scale", [1e-7, 1e-3, 1e4])
    def test_any_scale(self, state_dtype, scale):
        assert 0 < error(drifting(scale), state_dtype) < (0.2 if state_dtype == "int4" else 0.1)

    def test_a_weight_without_gradients_does_not_move(self, state_dtype):
        grads = drifting()[:50]
        grads[:, ::3] = grads[:, :64] = 0
        last = adamw_path(grads, state_dtype)[0][-1]
        np.testing.assert_array_equal(last == 0, grads[0] == 0)

    def test_state_follows_a_weight_into_another_order(self, state_dtype):
        p, grad = normal([(40, 40)] * 2)
        (optimizer := clopt.Adam([p], state_dtype=state_dtype)).step([grad])
        optimizer._params.set_weights({0: np.asfortranarray(p)})
        got = optimizer.state_dict(portable=True)["state"][0]["exp_avg"]
        assert np.linalg.norm(got - 0.1 * grad) < 0.3 * np.linalg.norm(0.1 * grad)

    def test_a_tiny_divisor_is_not_zero(self, shape, state_dtype):
        optimizer = clopt.Adam([p := device(np.zeros(40))], eps=0, state_dtype=state_dtype)
        optimizer.step([device(np.full(40, 1e-18))])
        np.testing.assert_allclose(host(p), -1e-3, 1e-3)

    def test_both_shapes_store_the_same_bits(self, impose, state_dtype):
        def run(serial):
            impose(serial=serial)
            params = clopt.to_device(table.weights())
            options = {"lr": 0.5, "momentum": 0.5, "state_dtype": state_dtype}  # exact products
            return frozen(table.train("SGD", params, options).state_dict()["state"])

        assert run(True) == run(False)

    @pytest.mark.core
    def test_any_size_and_offset(self, shape, state_dtype):
        def run(offset):
            sizes = [1, 15, 17, 31, 32, 33, 4096 + 49]
            wholes = [device(np.ones(n + 6)) for n in sizes]
            params = [whole[offset : offset + n] for whole, n in zip(wholes, sizes, strict=True)]
            optimizer = clopt.Adam(params, 0.1, state_dtype=state_dtype)
            for _ in range(3):
                optimizer.step(clopt.to_device(normal(sizes)))
            assert (joined(wholes) == 1).sum() == 6 * len(sizes)
            np.testing.assert_allclose(
                joined(params),
                1 - 0.3 * np.sign(joined(normal(sizes))),
                atol=0.3 if state_dtype == "int4" else 0.06,
            )
            return list(map(bits, params))

        assert run(0) == run(3)

    def test_what_is_not_finite_stays_so_and_spares_its_neighbours(self, state_dtype):
        optimizer = clopt.Adam([p := device(np.ones(6))], 0.1, state_dtype=state_dtype)
        optimizer.step([device([np.inf, -np.inf, np.nan, 0, 1, -1])])
        optimizer.step([device([0, 0, 0, 0, 1, -1])])
        state = optimizer.state_dict(portable=True)["state"][0]
        first, second = [np.inf, -np.inf, np.nan], [np.inf, np.inf, np.nan]
        rtol = 0.03
        if state_dtype == "int4":  # It has one code for all three, and a coarser scale.
            first, second, rtol = [np.nan] * 3, [np.inf] * 3, 0.07
        np.testing.assert_allclose(state["exp_avg"], [*first, 0, 0.19, -0.19], 0.02)
        np.testing.assert_allclose(state["exp_avg_sq"], [*second, 0, 2e-3, 2e-3], rtol)
        np.testing.assert_allclose(host(p)[3:], [1, 0.8, 1.2], 0.01)


def settled(name, state_dtype, outlier, steps=4000, **options):
    """The rms error on a noisy quadratic, where one gradient in 32 is `outlier` times larger."""
    rng, p = np.random.default_rng(0), np.zeros(512, np.float32)
    best, scale = rng.standard_normal(512, "f"), np.resize(np.float32([outlier] + [1] * 31), 512)
    optimizer = getattr(clopt, name)([p], state_dtype=state_dtype, weight_decay=0, **options)
    for _ in range(steps):
        optimizer.step([scale * (p - best + rng.standard_normal(512, "f"))])
    return np.sqrt(np.mean((p - best) ** 2))


@pytest.mark.parametrize(("state_dtype", "outlier"), [("int8", 1e6), ("int4", 10)])
@pytest.mark.parametrize("name", ["AdEMAMix", "AdamW"])
def test_long_averages_do_not_drift(name, state_dtype, outlier):
    got, wanted = (settled(name, kind, outlier, lr=3e-3) for kind in (state_dtype, None))
    assert got < 1.25 * wanted


def with_residual(p, optimizer):
    """The float32 that a bfloat16 weight and its residual stand for."""
    residual = optimizer.state_dict()["state"][0]["p_residual"]
    low = residual.astype(np.int32) << (8 if residual.dtype == np.int8 else 0)
    return ((p.get().view(np.uint16).astype(np.int32) << 16) + low).view(np.float32)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "NAdam"])
def test_bfloat16_with_32_bits_is_float32_training(shape, name):
    start = table.weights([(20001,)], "bfloat16")[0]
    narrow, wide = device(start, "bfloat16"), device(start)
    optimizer = table.train(name, [narrow], table.options_of(name))
    table.train(name, [wide], table.options_of(name), dtype="bfloat16")
    assert bits(with_residual(narrow, optimizer)) == bits(wide)
    assert (narrow.get() != wide.get().astype(BF16)).sum() <= 3  # Exact ties round away from 0.


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_follows_float64(shape, name):
    dtype, storage = FORMATS[name]
    params = clopt.to_device(table.weights(dtype=dtype))
    table.train("AdamW", params, {"lr": 0.05} | storage)
    wanted = joined(table.reference("AdamW", {"lr": 0.05}, dtype=dtype))
    limit = 0.07 if storage.get("state_dtype") == "int8" else 0.01
    moved = np.linalg.norm(wanted - joined(table.weights(dtype=dtype)))
    assert np.linalg.norm(joined(params) - wanted) < limit * moved


def thousand_steps(kind, start, dtype, grad, **options):
    p, grads = device(start, dtype), [device(np.full(len(start), grad), dtype)]
    optimizer = kind([p], **options)
    for _ in range(1000):
        optimizer.step(grads)
    return p, optimizer


def test_24_bits_follow_decay():
    (start,) = normal([4096], 0, "bfloat16", 0.02)
    got = with_residual(
        *thousand_steps(clopt.AdamW, start, "bfloat16", 0, weight_decay=0.1, master_bits=24)
    )
    wanted = host(start) * (1 - 1e-4) ** 1000
    assert np.linalg.norm(got - wanted) < 0.01 * np.linalg.norm(wanted - host(start))


@pytest.mark.parametrize("sign", [1, -1])
def test_24_bits_follow_tiny_steps(sign):
    start = np.random.default_rng(0).uniform(0.9, 1.1, 4096).astype(BF16)
    got = with_residual(
        *thousand_steps(clopt.SGD, start, "bfloat16", sign, lr=1e-5, master_bits=24)
    )
    assert np.sqrt(np.mean((got - (host(start) - sign * 0.01)) ** 2)) < 0.08 * 0.01


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("options", "wanted"),
    [({}, 0.9048), ({"master_bits": 24}, 0.9048), (RANDOM, 0.9048), ({"master_bits": 16}, 1)],
)
def test_decay_is_not_rounded_away(dtype, options, wanted):
    p, _ = thousand_steps(clopt.AdamW, np.ones(4096), dtype, 0, weight_decay=0.1, **options)
    assert host(p).mean() == pytest.approx(wanted, abs=2e-3)


@pytest.mark.parametrize("options", [{}, {"master_bits": 24}, RANDOM])
def test_float16_learns_among_its_subnormals(options):
    p, _ = thousand_steps(clopt.SGD, np.full(4096, 2**-20), "float16", 1, lr=2**-31, **options)
    assert host(p).mean() == pytest.approx(2**-20 - 1000 * 2**-31, rel=0.06)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("options", [{}, {"master_bits": 24}, {"master_bits": 16}, RANDOM])
def test_every_overwritten_weight_is_honoured(dtype, options):
    """Whatever residual is left, a step of nothing returns each of the 65536 values as it was."""
    p, grad = (device(x, dtype) for x in normal([2**16] * 2))
    optimizer = clopt.SGD([p], 0.01, **options)
    optimizer.step([grad])
    everything = np.arange(2**16, dtype=np.uint16).view(dtype)
    p.set(everything)
    optimizer.step([clopt.zeros_like(grad)])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(host(p), everything.astype(np.float64))


def test_eps_is_not_lost_in_float16():
    p = device([1, -2, 0.5], "float16")
    clopt.Adam([p], 0.01).step([device([0, 0, 1e-4], "float16")])
    assert bits(p) == bits(np.float16([1, -2, 0.49]))


def test_float16_overflows_to_infinity():
    p = device([65504, -65504, 1], "float16")
    clopt.SGD([p], 1.0).step([device([-100, 1e9, np.nan])])
    np.testing.assert_array_equal(host(p), [np.inf, -np.inf, np.nan])


def test_random_rounding_depends_on_seed_and_tensor_alone(impose):
    def run(seed, **profile):
        impose(**profile)
        params = [device(np.ones(40000), "bfloat16") for _ in range(2)]
        optimizer = clopt.SGD(params, 2**-9, seed=seed, **RANDOM)
        optimizer.step([device(np.ones(40000), "bfloat16")] * 2)
        assert joined(params).mean() == pytest.approx(1 - 2**-9, abs=3e-5)
        return list(map(bits, params))

    first = run(1, serial=True)
    assert first == run(1, serial=False) == run(1, max_buffer=2**17)
    assert len({*first, *run(2)}) == 4


def test_state_dtype_by_group_and_by_edit():
    params, grads = (clopt.to_device(normal([64, 64], seed)) for seed in (0, 1))
    optimizer = clopt.Adam([{"params": params[:1], "state_dtype": "int8"}, {"params": params[1:]}])
    optimizer.step(grads)
    assert optimizer.state_nbytes == 2 * (64 + 4) + 2 * 64 * 4
    optimizer.param_groups[1]["state_dtype"] = "bfloat16"
    state = optimizer.state_dict()["state"]
    assert (state[0]["exp_avg"].dtype, state[1]["exp_avg"].dtype) == (np.int8, BF16)
    np.testing.assert_allclose(host(state[1]["exp_avg"]), 0.1 * host(grads[1]), rtol=2**-7)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("float32", 16.01), ("bfloat16-24", 7.13), ("bfloat16-16", 6.13), ("int4", 5.13)],
)
def test_bytes_a_parameter_from_real_allocations(shape, monkeypatch, name, limit):
    sizes = buffer_sizes(monkeypatch)
    dtype, storage = FORMATS.get(name, ("bfloat16", THREE_BYTES))
    params = clopt.to_device([np.ones(shape, dtype) for shape in [(1024, 768), (768,)] * 3])
    optimizer = clopt.AdamW(params, max_grad_norm=1, **storage)
    optimizer.step(clopt.zeros_like(params))
    count = sum(p.size for p in params)
    assert limit - 0.02 < sum(sizes) / count <= limit
    assert optimizer.state_nbytes / count == pytest.approx(
        limit - 2 * params[0].dtype.itemsize, abs=0.02
    )


@pytest.mark.parametrize("master_bits", [32, 24])
def test_a_float16_zero_gathers_steps_that_are_each_too_small_for_it(master_bits):
    weight = device([0, 0], "float16")
    optimizer = clopt.SGD([weight], 2**-27, master_bits=master_bits)
    for _ in range(64):
        optimizer.step([device([1, -1], "float16")])
    assert weight.get().tolist() == [-(2**-21), 2**-21]


@pytest.mark.core
@pytest.mark.parametrize("storage", [{"state_dtype": "bfloat16"}, {"state_dtype": "int8"}])
def test_a_tensor_gets_the_same_bits_at_any_address(shape, storage):
    size, found = 4200, set()
    start, grad = normal([(size,)] * 2, dtype="bfloat16")
    for before, grad_before in ((0, 0), (0, 1), (1, 0), (2, 3)):
        memory = device(np.pad(start.view(np.int16), (before, 1)).view(BF16), BF16)
        padded = device(np.pad(grad.view(np.int16), (grad_before, 0)).view(BF16), BF16)
        clopt.AdamW([memory[before:-1]], 0.1, **storage).step([padded[grad_before:]])
        assert not host(memory)[:before].any() and not host(memory)[-1]
        found.add(bits(memory[before:-1]))
    assert len(found) == 1 and bits(start) not in found
