"""Sections and state per optimizer, and Prodigy, which is made of them."""

import numpy as np
import pytest
from support import bits, frozen, host, joined, normal, own_rule

import clopt
from clopt import State

SHAPES = [(70, 301), (0,), (), (5,)]
NEAR = {"d0": 1e-3}

SUMS = """
{% per optimizer %}
scalar size = norm(g);
scalar middle = mean(g);
seen += numel;
{% per tensor %}
scalar share = norm(g) / size;
{% per element %}
real centred = g - middle;
{% per optimizer %}
total = 0.5 * total + sum(fabs(centred));
{% per element %}
p -= lr * step * share * centred * seen / total;
"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_in_turn_over_the_tensors_that_have_gradients(shape, dtype, tmp_path):
    states = {"seen": State(per="optimizer"), "total": State(per="optimizer", initial=7)}
    wanted = normal(SHAPES, dtype=dtype)
    params = clopt.to_device(wanted)
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.2}]
    optimizer = own_rule(tmp_path, SUMS, states=states)(groups)
    wanted, seen, total, steps = list(map(host, params)), 0, 7, np.zeros(4)
    for step in range(3):
        grads = normal(SHAPES, step + 1, dtype)
        grads[0] = None if step == 1 else grads[0]
        optimizer.step(grads)
        given = {k: g.astype(float) for k, g in enumerate(grads) if g is not None}
        whole = joined(given.values())
        seen, total = seen + whole.size, 0.5 * total + np.abs(whole - whole.mean()).sum()
        for k, g in given.items():
            steps[k] += 1
            share = np.linalg.norm(g) / np.linalg.norm(whole)
            wanted[k] -= [0.1, 0.2][k // 2] * steps[k] * share * (g - whole.mean()) * seen / total
    tolerance = {"float32": 2e-6, "float64": 1e-13}[dtype]
    np.testing.assert_allclose(joined(params), joined(wanted), atol=tolerance)


def test_a_state_that_is_only_summed_has_its_initial_value(tmp_path):
    template = "{% per tensor %}scalar far = norm(p - origin);{% per element %}p -= g + far;"
    optimizer = own_rule(tmp_path, template, states={"origin": State(initial="p")})
    optimizer = optimizer([p := np.full(4, 9, "f")])
    for _ in range(2):
        optimizer.step([np.ones(4, "f")])
    assert p.tolist() == [9 - 1 - 1 - 2] * 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{% per optimizer %}scalar x = g;", "g is not one number"),
        ("{% per optimizer %}scalar x = own;", "own"),
        ("{% per element %}shared += 1;", "shared"),
        ("{% if not matrix %}{% per optimizer %}shared = sum(g);{% endif %}", "out of"),
    ],
)
def test_a_mistake_is_named_at_its_line(tmp_path, line, message):
    states = {"shared": State(per="optimizer"), "own": State(per="tensor")}
    kind = own_rule(tmp_path, f"p -= g;\n{line}\n", states=states)
    with pytest.raises(clopt.BuildError, match=rf"own.cl.j2:2: .*({message})"):
        kind([np.zeros(2, "f")]).step([np.ones(2, "f")])


@pytest.mark.parametrize("dtype", ["float64"])
def test_float64_does_not_mix_with_the_rest(dtype):
    with pytest.raises(TypeError, match=r"params\[0\] is not float64"):
        clopt.Prodigy([np.zeros(2, "f"), np.zeros(2, dtype)]).step([np.ones(2), np.ones(2)])


def descend(optimizer, params, steps):
    for _ in range(steps):
        optimizer.step([np.asarray(host(p) - 3, "f") for p in params])
    return list(map(bits, params)), optimizer.d


@pytest.mark.core
def test_prodigy_finds_its_rate(shape):
    params = clopt.to_device(normal([(9, 5), (3,)]))
    optimizer = clopt.Prodigy(params, **NEAR)
    assert optimizer.d == 1e-3
    assert 0.1 < descend(optimizer, params, 25)[1] < 10


def test_skipped_steps_and_zero_gradients_leave_the_estimate_alone():
    def run(disturbed):
        params = clopt.to_device(normal(SHAPES))
        optimizer = clopt.Prodigy(params, skip_nonfinite=True, use_bias_correction=True, **NEAR)
        for value in (0, np.nan):
            if disturbed:
                optimizer.step([np.full(shape, value, "f") for shape in SHAPES])
        descend(optimizer, params, 4)
        if disturbed:
            assert optimizer.step([np.full(shape, np.inf, "f") for shape in SHAPES]).skipped
        return descend(optimizer, params, 4)

    assert run(True) == run(False)


def test_a_group_whose_rate_is_zero_takes_no_part():
    params, alone = (clopt.to_device(normal(SHAPES)) for _ in range(2))
    groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0}]
    got, d = descend(clopt.Prodigy(groups, weight_decay=0.1, **NEAR), params, 6)
    wanted = descend(clopt.Prodigy(alone[:1], weight_decay=0.1, **NEAR), alone[:1], 6)[1]
    assert (got, d) == (list(map(bits, alone)), wanted)


@pytest.mark.parametrize("way", ["file", "dict"])
def test_the_estimate_is_in_a_checkpoint(tmp_path, way):
    params = clopt.to_device(normal(SHAPES))
    fresh = (optimizer := clopt.Prodigy(params, **NEAR)).state_dict()
    _, d = descend(optimizer, params, 5)
    resumed = clopt.Prodigy(copies := clopt.to_device([p.get() for p in params]))
    if way == "file":
        optimizer.save(tmp_path / "c.safetensors")
        resumed.load(tmp_path / "c.safetensors")
    else:
        resumed.load_state_dict(optimizer.state_dict())
    assert resumed.d == d > 2e-3
    assert descend(resumed, copies, 3) == descend(optimizer, params, 3)
    assert frozen(resumed.state_dict()) == frozen(optimizer.state_dict())
    resumed.load_state_dict(fresh)
    assert resumed.d == 1e-3
