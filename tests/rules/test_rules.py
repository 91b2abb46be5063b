"""Every optimizer against its independent reference."""

import inspect

import numpy as np
import pytest
import table
import torch
from support import FORMATS, bits, device, frozen, host, joined, normal
from table import TABLE, merged, options_of, reference, train, weights

import clopt
from clopt._adapters import built_in

TOLERANCE = 2e-5  # of the distance that the weights moved, or of 1 if that is less

CHAINS = [
    pytest.param(name, chain, id="-".join([name, *merged(chain)]))
    for name, (_, chains) in TABLE.items()
    for chain in [[], [{"maximize": True}], *chains]
]


def error(got, wanted, start):
    got, wanted = joined(got), joined(wanted)
    return np.abs(got - wanted).max() / max(np.abs(wanted - joined(start)).max(), 1)


def test_the_table_has_every_optimizer_and_option():
    assert set(TABLE) == set(built_in())
    for name, (_, chains) in TABLE.items():
        tried = {option for chain in chains for option in chain[-1]} | {"lr"}
        # t0 moves only the average, which has a test of its own.
        assert tried == set(getattr(clopt, name).hyperparameters) - {"t0"}


@pytest.mark.parametrize(("name", "chain"), CHAINS)
def test_matches_its_reference(shape, name, chain):
    lr = {"lr": TABLE[name][0]}
    params = clopt.to_device(weights())
    train(name, params, lr | merged(chain))
    wanted = reference(name, lr | merged(chain))
    assert error(params, wanted, weights()) < TOLERANCE
    without = reference(name, lr | merged(chain[:-1])) if chain else weights()
    assert error(without, wanted, weights()) > 10 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLE)
def test_float64(name):
    params = clopt.to_device(weights(dtype="float64"))
    train(name, params, options_of(name))
    wanted = reference(name, options_of(name), dtype="float64")
    assert error(params, wanted, weights()) < 1e-10


@pytest.mark.parametrize("name", TABLE)
def test_seven_bytes_with_clipping_skipping_groups_and_a_resume(name, tmp_path):
    """All that a rule gets for nothing, at once, which keeps the number of programs down."""
    dtype, storage = FORMATS["bfloat16-24"]
    shapes = [(3, 5), (2001,), (40, 48)]
    options = options_of(name) | storage | {"max_grad_norm": 30.0}
    lr = options.pop("lr")

    def make(params):
        groups = [{"params": params[:1]}, {"params": params[1:]}]
        return getattr(clopt, name)(groups, lambda k: table.rate(lr, k), **options)

    def go(params, optimizer, steps):
        return train(name, params, {"lr": lr}, steps, optimizer)

    straight, resumed = (clopt.to_device(weights(shapes, dtype)) for _ in range(2))
    whole = go(straight, make(straight), range(table.STEPS))

    first = go(resumed, make(resumed), range(5))
    before = frozen(first.state_dict())
    assert first.step([device(np.full(s, np.nan), dtype) for s in shapes]).skipped
    assert frozen(first.state_dict()) == before
    first.save(tmp_path / "state")
    second = make(resumed)
    second.load(tmp_path / "state")
    go(resumed, second, range(5, table.STEPS))
    assert list(map(bits, resumed)) == list(map(bits, straight))
    assert frozen(second.state_dict()) == frozen(whole.state_dict())

    wanted = joined(reference(name, options_of(name), shapes, dtype, max_norm=30.0))
    moved = np.linalg.norm(wanted - joined(weights(shapes, dtype)))
    assert np.linalg.norm(joined(straight) - wanted) < 0.1 * moved


@pytest.mark.parametrize("name", table.IN_TORCH)
def test_has_torchs_defaults_and_state(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (clopt, torch.optim))
    for option in theirs.keys() - {"params", "foreach", "fused", "capturable", "differentiable"}:
        assert ours[option].default == theirs[option].default
    options = options_of(name) | ({"t0": 1, "lambd": 0.1} if name == "ASGD" else {})
    params, tensors = weights([(4, 5), (3,)]), [torch.tensor(w) for w in weights([(4, 5), (3,)])]
    optimizer, peer = (
        getattr(clopt, name)(params, **options),
        getattr(torch.optim, name)(tensors, **options),
    )
    for step in range(6):
        optimizer.step(grads := normal([(4, 5), (3,)], step + 1))
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad)
        peer.step()
    for index, state in optimizer.state_dict()["state"].items():
        wanted = {"step": torch.tensor(6)} | peer.state_dict()["state"][index]
        assert state.keys() == wanted.keys()
        for key, value in state.items():
            np.testing.assert_allclose(value, wanted[key], rtol=1e-4, atol=1e-6, strict=False)
            assert value.shape == wanted[key].shape


OUT_OF_RANGE = [
    {"lr": -1.0},
    {"lr": float("nan")},
    {"eps": -1.0},
    {"weight_decay": -1.0},
    {"momentum": -0.1},
    {"nesterov": True},
    {"betas": (1.0, 0.9)},
    {"betas": (0.9, -0.1)},
    {"rho": 1.1},
    {"lr_decay": -1.0},
    {"initial_accumulator_value": -1.0},
    {"momentum_decay": -1.0},
    {"etas": (1.0, 1.2)},
    {"etas": (0.5, 1.0)},
    {"beta2_decay": 0.1},
    {"d": 0.5},
]


@pytest.mark.parametrize("name", TABLE)
def test_refuses_what_is_out_of_range(name):
    kind = getattr(clopt, name)
    for options in OUT_OF_RANGE:
        ((option, value),) = options.items()
        if option not in kind.hyperparameters or (name, option) == ("Muon", "nesterov"):
            continue
        if name == "Adafactor" and option == "eps":
            options = {"eps": (value, 1e-3)}
        if name in table.IN_TORCH and value == value:
            with pytest.raises(ValueError):
                getattr(torch.optim, name)([torch.zeros(1)], **options)
        with pytest.raises(ValueError, match=option):
            kind([np.zeros(1, np.float32)], **{"lr": 0.1} | options)


@pytest.mark.core
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (0, 2, 3, 1), (2, 0, 3, 1)])
def test_adafactor_finds_rows_and_columns_in_any_layout(shape, order):
    shapes = [(2, 3, 5, 16), (1, 2, 70, 1), (3, 1, 1, 9), (1, 1, 3, 1100)]
    params = [
        np.ascontiguousarray(w.transpose(order)).transpose(np.argsort(order))
        for w in weights(shapes)
    ]
    train("Adafactor", params, {"lr": 0.05})
    assert error(params, reference("Adafactor", {"lr": 0.05}, shapes), weights(shapes)) < TOLERANCE


@pytest.mark.parametrize("name", ["LAMB", "LARS", "Adafactor"])
def test_launches_do_not_grow_with_each_tensor(name):
    def launches(count):
        params = clopt.to_device(weights([(4, 8), (8,)] * count))
        optimizer = getattr(clopt, name)(params, 0.1)
        optimizer.step(grads := clopt.zeros_like(params))
        (plan,) = optimizer._stepper._plans._plans.values()
        assert grads
        return len(plan.commands)

    assert launches(1) == launches(100)


@pytest.mark.parametrize(("name", "wanted"), [("LAMB", -0.1), ("LARS", -0.2)])
def test_trust_is_one_where_a_norm_is_zero(name, wanted):
    zero, still = device([0, 0]), device([1, 1])
    getattr(clopt, name)([zero, still], 0.1).step([device([2, 2]), device([0, 0])])
    np.testing.assert_allclose(joined([zero, still]), [wanted, wanted, 1, 1], rtol=1e-5)


@pytest.mark.parametrize("size", [1e-25, 1e20])
def test_trust_survives_squares_that_vanish_or_overflow(size):
    p = device([1, 1])
    clopt.LARS([p], 1.0, trust_coefficient=0.1).step([device([size, size])])
    np.testing.assert_allclose(host(p), 0.9, rtol=1e-6)


@pytest.mark.parametrize(("name", "grad", "wanted"), [("AdamW", 1, 0.85), ("Lion", -0.01, 1.05)])
def test_decay_uses_the_weight_from_before_the_step(name, grad, wanted):
    p = device([1])
    getattr(clopt, name)([p], 0.1, weight_decay=0.5).step([device([grad])])
    assert host(p) == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize("name", TABLE)
def test_a_nan_gradient_is_not_swallowed(name):
    p = device([1, 1])
    optimizer = getattr(clopt, name)([p], **options_of(name))
    optimizer.step([device([np.nan, 1])])
    if name == "ADOPT":  # Its first step moves nothing.
        optimizer.step([device([1, 1])])
    assert np.isnan(host(p)[0])


def test_schedule_free_converts_its_weights(tmp_path):
    params, state, y = weights([(50,)]), table.defaultdict(float), weights([(50,)], "float64")[0]
    optimizer = clopt.ScheduleFreeAdamW(params, 0.1)
    optimizer.eval()
    optimizer.train()
    assert bits(params[0]) == bits(weights([(50,)])[0])
    for t in range(1, 9):
        optimizer.step(grads := normal([(50,)], t))
        y = table.papers.ScheduleFreeAdamW(y, grads[0].astype(float), state, t, 0.1)
    optimizer.eval()
    optimizer.eval()
    np.testing.assert_allclose(params[0], state["x"], atol=1e-5)
    optimizer.save(tmp_path / "state")
    resumed = clopt.ScheduleFreeAdamW(params, 0.1)
    resumed.load(tmp_path / "state")
    with pytest.raises(clopt.Error, match=r"train\(\)"):
        resumed.step(grads)
    resumed.train()
    np.testing.assert_allclose(params[0], y, atol=1e-5)
    assert np.abs(y - state["x"]).max() > 1e-3


def test_counts_steps_beyond_float32():
    p = device([1])
    optimizer = clopt.Adam([p])
    optimizer.step([device([1])])
    saved = optimizer.state_dict()
    saved["state"][0]["step"] = np.array(2**24)
    optimizer.load_state_dict(saved)
    optimizer.step([device([1])])
    assert optimizer.state_dict()["state"][0]["step"] == 2**24 + 1
