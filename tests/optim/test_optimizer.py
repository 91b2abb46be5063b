"""What every optimizer has beside its rule: groups, rates, counts, averages and its source."""

import re

import numpy as np
import pytest
from support import bits, counted, device, host, joined, normal

import clopt
from clopt._devices import compiler


def test_missing_gradients_leave_a_tensor_and_its_count_alone():
    params, one = clopt.to_device({"a": np.ones(1, "f"), "b": np.ones(1, "f")}), device([1])
    optimizer = clopt.Adam(params, 0.1)
    for grads in ({"a": one}, [one, None], {"b": one, "a": one}):
        optimizer.step(grads)
    np.testing.assert_allclose(joined(params.values()), [0.7, 0.9], rtol=1e-6)
    assert [entry["step"] for entry in optimizer.state_dict()["state"].values()] == [3, 1]
    optimizer.step({})
    assert optimizer.steps == 4


def test_a_rate_of_zero_moves_only_the_state():
    optimizer = clopt.AdamW([p := device([1, 2])], 0)
    optimizer.step([device([0, 1])])
    state = optimizer.state_dict()["state"][0]
    assert (host(p).tolist(), state["step"]) == ([1, 2], 1)
    np.testing.assert_allclose(state["exp_avg"], [0, 0.1], rtol=1e-6)


def test_changed_numbers_hold_at_once_and_compile_nothing():
    optimizer, grads = clopt.SGD([p := device([1])], 0.1), [device([1])]
    optimizer.step(grads)
    builds = clopt.cache_info()[:2]
    optimizer.lr = 0.01
    optimizer.step(grads)
    assert (optimizer.lr, host(p)) == (0.01, pytest.approx(0.89))
    for k in range(1000):
        optimizer.lr = k * 1e-6
        optimizer.step(grads)
    assert host(p) == pytest.approx(0.89 - 0.4995, rel=1e-4)
    optimizer.param_groups[0].update(lr=1, weight_decay=1, maximize=True)
    optimizer.step(grads)
    assert host(p) == pytest.approx(1)
    assert clopt.cache_info()[:2] == builds


def test_groups_override_and_can_be_added():
    a, b, c = params = [device([1]) for _ in range(3)]
    optimizer = clopt.SGD([{"params": {"a": a}}, {"params": {"b": b}, "lr": 0.2}], 0.1)
    optimizer.step([device([1])] * 2)
    optimizer.add_param_group({"params": {"c": c}, "momentum": 0.5, "maximize": True})
    optimizer.step(dict.fromkeys("abc", device([1])))
    np.testing.assert_allclose(joined(params), [0.8, 0.6, 1.1], rtol=1e-6)
    assert optimizer.state_nbytes == 4
    optimizer.lr = 0.5
    assert [group["lr"] for group in optimizer.param_groups] == [0.5] * 3


def test_momentum_can_be_turned_on_and_off_as_in_torch():
    optimizer, grads = clopt.SGD([p := device([0])], 1.0, dampening=0.5), [device([1])]
    assert optimizer.state_nbytes == 0
    moves = []
    for momentum in (0, 0.9, 0.9, 0, 0.9):
        optimizer.param_groups[0]["momentum"], before = momentum, host(p)
        optimizer.step(grads)
        moves.extend(before - host(p))
    np.testing.assert_allclose(moves, [1, 1, 1.4, 1, 1.76], rtol=1e-5)


def test_float32_and_float64_weights_share_an_optimizer():
    params = [device([1], "float32"), device([1], "float64")]
    result = clopt.SGD(params, 0.1, max_grad_norm=5).step([device([30]), device([40], "float64")])
    assert result.grad_norm == 50
    assert host(params[0]) == pytest.approx(0.7)
    assert host(params[1]) == pytest.approx(1 - 4 * 5 / (50 + 1e-6), rel=1e-14)


def test_grad_scale_and_zero_grads_with_a_shared_gradient():
    params, grad = [device(np.ones(5000)) for _ in range(2)], device(np.full(5000, 4))
    clopt.SGD(params, 0.5).step([grad, grad], grad_scale=0.25, zero_grads=True)
    assert (joined(params) == 0.5).all()
    assert not host(grad).any()


@pytest.mark.parametrize("place", [clopt.to_device, dict], ids=["device", "host"])
def test_the_average_starts_from_the_weights_and_follows_them(place):
    params = place(dict(zip("ab", normal([(5, 7), (3,)]), strict=True)))
    optimizer, wanted = clopt.AdamW(params, 0.1, ema_decay=0.9), host(params["a"])
    first = optimizer.ema()
    for step in range(5):
        optimizer.step(place({"a": normal([(5, 7)], step)[0]}))
        wanted = 0.9 * wanted + 0.1 * host(params["a"])
    average = optimizer.ema()
    np.testing.assert_allclose(host(average["a"]), wanted, atol=1e-6)
    assert type(average["a"]) is type(params["a"])
    assert bits(average["b"]) == bits(params["b"])
    assert bits(first["a"]) == bits(normal([(5, 7)])[0])
    with pytest.raises(ValueError, match="ema_decay"):
        clopt.AdamW(params).ema()


def test_source_is_what_runs(monkeypatch):
    optimizer = clopt.AdamW([device([1])], amsgrad=True, max_grad_norm=1)
    compiled = counted(monkeypatch, compiler, "program")
    shown = optimizer.source()
    assert not compiled
    optimizer.step([device([1])])
    assert re.split(r"\n// =+\n\n", shown) == [source.text for _, source, *_ in compiled]
    assert "max_exp_avg_sq" in shown
    assert "max_exp_avg_sq" not in clopt.AdamW([device([1])]).source()


def test_names_never_reach_the_source():
    name = 'x"; } kernel void evil() { //../../'
    optimizer = clopt.Adam({name: (p := device([1]))}, 0.1)
    optimizer.step({name: device([1])})
    assert host(p) == pytest.approx(0.9)
    assert optimizer.source() == clopt.Adam([p]).source()


def test_a_group_can_be_replaced_or_given_an_array():
    optimizer = clopt.Adam([p := device([1])], 0.1)
    optimizer.param_groups[0] = optimizer.param_groups[0] | {"lr": 0.5, "betas": np.zeros(2)}
    optimizer.step([device([1])])
    assert (host(p), optimizer.param_groups[0]["betas"]) == (pytest.approx(0.5), (0, 0))
