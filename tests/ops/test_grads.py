"""The functions of many gradients."""

import copy
import math

import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import Array
from support import DTYPES, bits, device, host, joined, normal

import clopt

SHAPES = [(40001,), (), (0,), (13, 7)]
ROUNDING = {"float64": 1e-14, "float32": 1e-6, "float16": 1e-3, "bfloat16": 8e-3}


@pytest.mark.core
@pytest.mark.parametrize("ord", [1, 2, math.inf])
def test_norms_of_mixed_dtypes(shape, ord):
    grads = clopt.to_device([*normal(SHAPES), *normal(SHAPES, 1, "bfloat16")])
    norm = clopt.grad_norm([*grads, None], ord)
    assert float(norm) == pytest.approx(np.linalg.norm(joined(grads), ord), rel=1e-6)
    assert float(clopt.grad_norm(dict(enumerate(grads)), ord)) == float(norm)
    assert math.isnan(float(clopt.grad_norm([grads[0], device([np.inf, np.nan, 1])], ord)))
    assert float(clopt.grad_norm([], ord)) == 0


@pytest.mark.parametrize("value", [None, 0.1, 1e20, 1e-25])
def test_the_norm_of_a_hundred_million(shape, value):
    block = normal([10**6])[0] if value is None else np.full(10**6, value, np.float32)
    source, grad = device(block), Array(shape, 10**8, np.float32)
    for k in range(100):
        cl.enqueue_copy(
            shape, grad.data, source.data, dst_offset=k * block.nbytes, byte_count=block.nbytes
        )
    wanted = 10 * np.linalg.norm(block.astype(np.float64))
    norms = {float(clopt.grad_norm(grad)) for _ in range(2)}
    assert len(norms) == 1
    assert norms.pop() == pytest.approx(wanted, rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_in_place_functions(dtype):
    def check(function, formula, *arguments):
        grads = clopt.to_device(normal(SHAPES, 0, dtype))
        before = joined(grads)
        result = function(grads, *arguments)
        np.testing.assert_allclose(joined(grads), formula(before), ROUNDING[dtype], 1e-7)
        return result, np.linalg.norm(before)

    check(clopt.scale_grads, lambda g: g * -0.3, -0.3)
    check(clopt.clip_grad_value, lambda g: g.clip(-0.5, 0.5), 0.5)
    check(clopt.zero_grads, np.zeros_like)
    check(clopt.clip_grad_norm, lambda g: g, 1e4)
    got, norm = check(clopt.clip_grad_norm, lambda g: g * 20 / (np.linalg.norm(g) + 1e-6), 20)
    assert float(got) == pytest.approx(norm, rel=1e-6)


@pytest.mark.core
def test_numpy_arrays_with_gaps(host_memory):
    matrix = np.ones((50, 4), np.float32)
    assert float(clopt.clip_grad_norm([matrix[:, 0], matrix[:, 2]], 5)) == 10
    np.testing.assert_allclose(matrix, np.tile([0.5, 1], (50, 2)), rtol=1e-6)
    clopt.zero_grads(matrix[:, 1])
    np.testing.assert_allclose(matrix[7], [0.5, 0, 0.5, 1], rtol=1e-6)


@pytest.mark.core
def test_device_arrays_with_gaps(shape):
    matrix = device(np.ones((50, 4)))
    clopt.scale_grads([matrix[:, 0], matrix[:, 2]], 3)
    np.testing.assert_array_equal(matrix.get(), np.tile([3, 1], (50, 2)))


def test_what_is_not_finite():
    grad = device([np.inf, 1, np.nan])
    before = bits(grad)
    assert float(clopt.clip_grad_norm(grad[:2], 1)) == math.inf
    assert bits(grad) == before
    clopt.clip_grad_value(grad, 0.5)
    np.testing.assert_array_equal(host(grad), [0.5, 0.5, np.nan])
    clopt.zero_grads(grad)
    assert not host(grad).any()


@pytest.mark.core
def test_accumulate_across_dtypes_and_layouts(shape):
    totals, (grad,) = normal([(30, 70), (3,)]), normal([(70, 30)], 1, "bfloat16")
    on_device = clopt.to_device(dict(zip("ab", totals, strict=True)))
    clopt.accumulate(on_device, {"a": clopt.to_device(grad).T}, 0.5)
    np.testing.assert_allclose(host(on_device["a"]), totals[0] + 0.5 * host(grad).T, atol=1e-6)
    assert bits(on_device["b"]) == bits(totals[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: clopt.grad_norm(g, 3), "ord"),
        (lambda g: clopt.clip_grad_norm(g, 0), "max_norm"),
        (lambda g: clopt.clip_grad_value(g, -1), "limit"),
        (lambda g: clopt.scale_grads(g, math.nan), "factor"),
        (lambda g: clopt.scale_grads({"a": g, "b": g}, 2), "'a'.*'b'"),
        (lambda g: clopt.accumulate([g], [g[:2]]), "shape"),
        (lambda g: clopt.accumulate([g], []), "0 grads for 1"),
        (lambda g: clopt.accumulate({"a": g}, {"b": g}), "'b'"),
        (lambda g: clopt.accumulate(g[1:], g[:-1]), "overlap"),
    ],
)
def test_bad_input(call, message):
    grad = device([1, 2, 3])
    with pytest.raises(ValueError, match=message):
        call(grad)
    assert host(grad).tolist() == [1, 2, 3]


def test_a_norm_acts_as_a_number():
    five, two = clopt.grad_norm(device([3, 4])), clopt.mse_loss(device([2, 0]), device([0, 0]))
    assert (five.item(), five + two, 1 - five, five * 2, 10 / five, two**3) == (5, 7, -4, 10, 2, 8)
    assert (-five, abs(five), int(five), round(two), round(five / 3, 1)) == (-5, 5, 5, 2, 1.7)
    assert (two < five, five >= 6, five == 5, five != two, {five, 5.0}) == (
        True,
        False,
        True,
        True,
        {5},
    )
    assert (+five, divmod(five, two), divmod(11, five)) == (5, (2, 1), (2, 1))
    assert (np.mean([five, two]), sum([five, two]), min(five, two)) == (3.5, 7, 2)
    assert (np.float32(2) * five, np.exp(two), copy.deepcopy(five)) == (10, np.exp(2), 5)
