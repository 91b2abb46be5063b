"""int4 state: the optimizers that stand it, and those that refuse it."""

import sys

import numpy as np
import pytest
import table
from support import ROOT, bits, frozen, joined, normal

import clopt
from clopt import Hyper, State

sys.path.append(str(ROOT / "docs" / "examples"))
from outliers import excess_loss

INT4 = {"state_dtype": "int4"}


@pytest.mark.parametrize("name", sorted(table.TABLE.keys() - table.REFUSE_INT4))
def test_every_rule_that_takes_it(name):
    shapes, options = [(33, 70), (1001,)], table.options_of(name)
    start, wide, narrow = (table.weights(shapes) for _ in range(3))
    table.train(name, wide, options)
    table.train(name, narrow, options | INT4)
    moved = np.linalg.norm(joined(wide) - joined(start))
    assert np.linalg.norm(joined(narrow) - joined(wide)) < 0.35 * moved


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("Adam", {"larger": 100}),
        ("Adam", {"larger": 1000}),
        ("Adam", {"decades": 4}),
        ("RMSprop", {"larger": 100, "momentum": 0.9, "lr": 1e-4}),
        ("ADOPT", {"larger": 100, "lr": 3e-3}),
    ],
    ids=str,
)
def test_small_gradients_are_learned_beside_large_ones(name, case):
    assert excess_loss(name, "int4", **case) < 2.5 * excess_loss(name, None, **case)


@pytest.mark.parametrize("decades", [0, 3, 12])
@pytest.mark.parametrize("density", [1, 0.05])
def test_no_step_is_five_times_the_rate(decades, density):
    rng, p = np.random.default_rng(0), np.zeros(1024, "f")
    optimizer, sizes = clopt.Adam([p], 1.0, **INT4), 0.1 ** (decades * rng.random(1024))
    for _ in range(1000):
        grad = sizes * (0.5 + rng.standard_normal(1024)) * (rng.random(1024) < density)
        p[:] = 0
        optimizer.step([grad.astype("f")])
        assert np.abs(p).max() < 5


@pytest.mark.parametrize("name", sorted(table.REFUSE_INT4))
def test_the_others_refuse_it_and_stay_as_they_were(name):
    params, kind = normal([(4, 9), (33,)]), getattr(clopt, name)
    message = rf'params\[\d\]: {name} cannot keep \w+ in int4.*"int8"'
    with pytest.raises(ValueError, match=message):
        kind(params, **INT4)
    (optimizer := kind(params)).step(grads := normal([(4, 9), (33,)], 1))
    before = bits(joined(params)), frozen(optimizer.state_dict())
    optimizer.param_groups[0]["state_dtype"] = "int4"
    with pytest.raises(ValueError, match=message):
        optimizer.step(grads)
    optimizer.param_groups[0]["state_dtype"] = None
    assert (bits(joined(params)), frozen(optimizer.state_dict())) == before


def test_muons_adamw_groups_take_it():
    matrix, vector = normal([(8, 8), (3200,)])
    groups = [{"params": [matrix]}, {"params": [vector], **INT4}]
    assert clopt.Muon(groups).state_nbytes == 4 * 64 + 1.125 * 3200


def test_amsgrad_keeps_eight_bits():
    def sizes(amsgrad):
        optimizer = clopt.Adam([p := np.ones(32, "f")], amsgrad=amsgrad, **INT4)
        optimizer.step([p.copy()])
        state = optimizer.state_dict()["state"][0]
        return [state[key].nbytes for key in clopt.Adam.states if key in state]

    assert (sizes(False), sizes(True)) == ([16, 16], [16, 32, 32])


def test_a_ratio_is_not_loaded_without_its_second_moment():
    (optimizer := clopt.Adam([p := np.ones(32, "f")], **INT4)).step([p.copy()])
    saved = optimizer.state_dict()
    del saved["state"][0]["exp_avg_sq"], saved["state"][0]["exp_avg_sq_scale"]
    with pytest.raises(clopt.CheckpointError, match=r"params\[0\] lacks 'exp_avg_sq'"):
        clopt.Adam([p]).load_state_dict(saved)


def test_a_rule_of_your_own_says_what_stands_it(tmp_path):
    (tmp_path / "rule.cl.j2").write_text(
        "m = lerp(m, g, 0.1); v = lerp(v, g * g, 0.01);\n"
        "{% per tensor %}\nscalar size = norm(m);\n"  # a pass that mentions only the ratio
        "{% per element %}\np = size;"
    )

    def rule(**states):
        members = {"template": tmp_path / "rule.cl.j2", "hyperparameters": {"lr": Hyper(1)}}
        return type("Own", (clopt.Optimizer,), members | {"states": states})

    p, second = np.zeros(32, "f"), State(moment=2, int4=True)
    with pytest.raises(ValueError, match="Own cannot keep m in int4"):
        rule(m=State(moment=1), v=second)([p], **INT4)
    with pytest.raises(TypeError, match="names 'w', no second moment"):
        rule(m=State(moment=1, int4="w"), v=second)
    optimizer = rule(m=State(moment=1, int4="v"), v=second)([p], **INT4)
    for _ in range(2):
        optimizer.step([np.full(32, 100, "f")])
    np.testing.assert_allclose(p, 19 * 32**0.5, rtol=0.03)
