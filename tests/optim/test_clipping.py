"""Clipping, loss scaling and skipping inside the step."""

import warnings

import numpy as np
import pytest
import table
from support import DTYPES, bits, device, frozen, host, joined

import clopt
from clopt import schedules


@pytest.mark.parametrize("dtype", DTYPES)
def test_clipping_matches_torch_and_leaves_gradients_alone(shape, dtype):
    params, options = clopt.to_device(table.weights()), {"lr": 0.05, "momentum": 0.8}
    optimizer = table.train("SGD", params, options | {"max_grad_norm": 50}, dtype=dtype)
    wanted = table.reference("SGD", options, dtype=dtype, max_norm=50, start=table.weights())
    np.testing.assert_allclose(joined(params), joined(wanted), atol=2e-6)
    grads = clopt.to_device(table.gradients(2, dtype=dtype))
    before = joined(grads)
    result = optimizer.step(grads, grad_scale=-0.5)
    assert result.grad_norm == pytest.approx(np.linalg.norm(before) / 2, rel=1e-6)
    np.testing.assert_array_equal(joined(grads), before)


@pytest.mark.core
@pytest.mark.parametrize(
    ("grad", "dtype", "norm", "clipped"),
    [
        ([0.3, 0.4], "float32", 0.5, [0.3, 0.4]),
        ([1e20, 1, 1], "float32", 1e20, [1, 0, 0]),
        ([3e38, 3e38], "float32", 4.2426407e38, [0.7071068] * 2),
        ([60000, 60000], "float16", 84852.81, [0.7071068] * 2),
        ([1e300, 1e300], "float64", 1.4142136e300, [0.7071068] * 2),
    ],
)
def test_squares_that_overflow_are_clipped(shape, grad, dtype, norm, clipped):
    p = device(np.zeros(len(grad)), "float64" if dtype == "float64" else "float32")
    result = clopt.SGD([p], 1.0, max_grad_norm=1).step([device(grad, dtype)])
    assert (result.skipped, result.grad_norm) == (False, pytest.approx(norm, rel=1e-6))
    np.testing.assert_allclose(-host(p), clipped, atol=1e-6)


@pytest.mark.core
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
def test_a_skipped_step_moves_nothing(poison):
    params = [device(np.ones(5000)), device([1, 1])]
    optimizer = clopt.AdamW(params, schedules.linear(1, 10), max_grad_norm=1, ema_decay=0.5)
    optimizer.step([device(np.ones(5000)), device([1, 1])])
    before = list(map(bits, params)), frozen(optimizer.state_dict())
    result = optimizer.step(grads := [device(np.ones(5000)), device([poison, 1])], zero_grads=True)
    assert result.skipped is True
    np.testing.assert_equal(result.grad_norm, abs(poison))
    assert (list(map(bits, params)), frozen(optimizer.state_dict())) == before
    assert (optimizer.steps, optimizer.lr, joined(grads).any()) == (1, 0.9, False)


def test_skipping_can_be_chosen_either_way():
    p, bad = device([1, 1]), [device([np.nan, 1])]
    assert clopt.SGD([p], skip_nonfinite=True).step(bad).skipped
    assert host(p).tolist() == [1, 1]
    assert not clopt.SGD([p], max_grad_norm=1, skip_nonfinite=False).step(bad).skipped
    assert np.isnan(host(p)).all()
    plain = clopt.SGD([p]).step(bad)
    assert (plain.skipped, plain.grad_norm) == (False, None)


@pytest.mark.core
@pytest.mark.parametrize("dampening", [0, 0.5])
def test_a_skipped_first_step(dampening):
    p, scaler = device([1]), clopt.LossScaler(1024)
    schedule = schedules.step_decay(0.1, 1)
    optimizer = clopt.SGD([p], schedule, momentum=0.9, dampening=dampening, scaler=scaler)
    optimizer.step([device([np.inf])])
    optimizer.step([device([512])])
    assert (host(p), scaler.scale, optimizer.steps) == (pytest.approx(0.9), 512, 1)
    assert optimizer.lr == pytest.approx(0.01)


def test_the_scaler_grows_and_backs_off_within_its_bounds():
    scaler = clopt.LossScaler(4, growth_interval=2, min_scale=2, max_scale=8)
    optimizer, scales = clopt.SGD([device([1])], scaler=scaler), []
    for grad in (1, np.inf, 1, np.nan, 1, 1, 1, 1, 1, 1):
        optimizer.step([device([grad], "float16")])
        scales.append(scaler.array.get().item())
    assert scales == [4, 2, 2, 2, 2, 4, 4, 8, 8, 8]
    with pytest.raises(ValueError, match="already serves"):
        clopt.SGD([device([1])], scaler=scaler)


@pytest.mark.parametrize(
    "options",
    [
        {"init_scale": 0},
        {"init_scale": 2**30},
        {"growth_factor": 0.5},
        {"backoff_factor": 2},
        {"growth_interval": 0},
    ],
)
def test_bad_scalers(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        clopt.LossScaler(**options)


def test_the_loss_and_the_step_share_the_scale():
    p, grad, scaler = device([1.0]), device([0], "float16"), clopt.LossScaler(2**20)
    optimizer = clopt.SGD([p], 1e8, scaler=scaler)
    loss = clopt.half_squared_error(p, device([0]), grad=grad, grad_scale=2**-30, scaler=scaler)
    assert optimizer.step([grad]).grad_norm == 2**-30  # far below the least float16
    assert (float(loss), host(p)) == (0.5, pytest.approx(1 - 1e8 * 2**-30))


def test_each_result_keeps_its_own_values():
    optimizer = clopt.SGD([device([1])], max_grad_norm=1)
    values = [np.inf if k % 7 == 0 else k for k in range(200)]
    results = [optimizer.step([device([value])]) for value in values]
    assert [(r.grad_norm, r.skipped) for r in results] == [(v, v == np.inf) for v in values]


def test_schedules():
    def rates(schedule):
        return pytest.approx([schedule(k) for k in range(6)])

    assert rates(schedules.linear(1, 4, 0.2)) == [1, 0.8, 0.6, 0.4, 0.2, 0.2]
    assert rates(schedules.cosine(1, 3)) == [1, 0.75, 0.25, 0, 0, 0]
    assert rates(schedules.step_decay(1, 2)) == [1, 1, 0.1, 0.1, 0.01, 0.01]
    assert rates(schedules.warmup(2, 4)) == [0.5, 1, 1.5, 2, 2, 2]
    assert rates(schedules.warmup(schedules.linear(1, 2), 2)) == [0.5, 1, 1, 0.5, 0, 0]
    assert rates(schedules.warmup(3, 0)) == [3] * 6
    for make, arguments in ((schedules.cosine, (1, 0)), (schedules.linear, (-1, 5))):
        with pytest.raises(ValueError):
            make(*arguments)


def test_a_gradient_that_overflows_as_it_is_scaled_is_skipped():
    optimizer = clopt.Adam([p := device([1, 1])], skip_nonfinite=True)
    assert optimizer.step([device([1e38, 1])], grad_scale=10).skipped
    assert host(p).tolist() == [1, 1]


def test_a_gradient_too_large_for_its_own_weight_is_skipped():
    params = [device([1]), device([1], "float64")]
    optimizer = clopt.Adam(params, max_grad_norm=1)
    assert optimizer.step([device([1e200], "float64"), device([1], "float64")]).skipped
    assert joined(params).tolist() == [1, 1]


def test_the_limit_can_be_set_and_taken_away():
    optimizer, moved = clopt.SGD([p := np.zeros(1, np.float32)], 1.0), []
    for limit, grad in ((None, 8), (2, 8), (4, 8), (4, np.inf), (None, 8)):
        optimizer.max_grad_norm, p[0] = limit, 0
        optimizer.step([np.full(1, grad, np.float32)])
        moved.append(-p[0])
    assert (moved, optimizer.steps) == (pytest.approx([8, 2, 4, 0, 8]), 4)
    with pytest.raises(ValueError, match="max_grad_norm"):
        optimizer.max_grad_norm = 0
    assert optimizer.max_grad_norm is None


@pytest.mark.parametrize("place", [list, clopt.to_device])
def test_fifty_skipped_steps_in_a_row_warn_once(place):
    optimizer = clopt.SGD(place([np.zeros(1, np.float32)]), 1.0, max_grad_norm=1)
    good, bad = (place([np.full(1, value, np.float32)]) for value in (1, np.nan))
    history, warned = [*[bad] * 49, good, *[bad] * 49, good, *[bad] * 170, good, *[bad] * 99], []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step, grads in enumerate(history, 1):
            assert optimizer.step(grads).skipped == (grads is bad)
            warned += [step] * (len(caught) - len(warned))
    assert warned == pytest.approx([150, 321], abs=place is not list)
    assert (caught[0].category, caught[0].filename) == (RuntimeWarning, __file__)
