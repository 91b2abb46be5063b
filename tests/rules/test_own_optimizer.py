"""Declaring an optimizer, and the errors that mistakes get."""

import pickle

import numpy as np
import pytest
import torch
from support import device, host, normal

import clopt
import clopt.torch
from clopt import Hyper, State


@pytest.fixture
def declare(tmp_path):
    def declare(text, states=(), **hyperparameters):
        (path := tmp_path / "mine.cl.j2").write_text(text)
        attributes = {"template": path, "hyperparameters": {"lr": Hyper(0.1)} | hyperparameters}
        return type("Mine", (clopt.Optimizer,), attributes | {"states": dict(states)})

    return declare


def test_every_kind_of_section(shape, declare):
    rule = """
{% per row %}
rows += norm(g - p) + sum(p);
{% per column %}
scalar columns = mean(g);
{% per matrix %}
scalar matrices = sum(rows * rows);
{% per element %}
real update = rows * columns / matrices;
{% per tensor %}
count += 1;
scalar shift = mean(update) * count + sum(g) / numel;
{% per element %}
p -= lr * (update + shift * one_minus_share);
"""
    states = {"rows": State("row", 0.5), "count": State("tensor", 2), "unused": State()}
    p, g = (x.astype(np.float64) for x in normal([(2, 40, 48)] * 2))
    optimizer = declare(rule, states, share=Hyper(0.25))([weight := device(p)])
    rows = 0.5
    for count in (3, 4):
        optimizer.step([device(g)])
        rows = rows + np.linalg.norm(g - p, axis=2, keepdims=True) + p.sum(2, keepdims=True)
        update = rows * g.mean(1, keepdims=True) / (rows**2).sum(1, keepdims=True)
        p = p - 0.1 * (update + (update.mean() * count + g.mean()) * 0.75)
    np.testing.assert_allclose(host(weight), p, atol=1e-6)
    assert optimizer.state_nbytes == 4 * (2 * 40 + 1)
    with pytest.raises(clopt.BuildError, match="if matrix"):
        type(optimizer)([device([1])]).step([device([1])])


def test_it_appears_in_the_adapters(declare):
    kind = declare("p -= lr * signum(g);")
    assert clopt.torch.Mine is clopt.torch.adapt(kind)
    optimizer = clopt.torch.Mine([tensor := torch.ones(2)])
    tensor.grad = torch.tensor([5.0, -5.0])
    optimizer.step()
    assert tensor.tolist() == pytest.approx([0.9, 1.1])
    assert type(pickle.loads(pickle.dumps(optimizer))) is type(optimizer)
    assert clopt.tinygrad.Mine is clopt.tinygrad.adapt(kind)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("p -= lr * g;\n{# a\n comment #}\np -= lr * typo;", 4, "typo"),
        (
            "{% per tensor %}\nscalar a = 1;\nscalar b = norm(typo);\n{% per element %}\np -= b;",
            3,
            "typo",
        ),
        ("p -= g;\n{% if nestrov %}\np -= g;\n{% endif %}", 2, "nestrov"),
        ("{% per tensor %}\nscalar a = mean(g);\nscalar b = sum(g - a);", 3, "another section"),
        ("\n{% if %}", 2, "Expected"),
        ("p -= g;\n{% per banana %}\np -= g;", 2, "banana"),
        ("\np -= g / norm(g);", 2, "per tensor"),
        ("\n{% per tensor %}\nscalar a = g;", 3, "not one number"),
        ("p -= g;\n{% per row %}\nscalar a = sum(g);", 2, "before any"),
        ("\n{% per tensor %}\nscalar n = 1;", 3, "'n'"),
        ("\np -= start;", 2, "start"),
        ("\np -= factor;", 2, "factor"),
        ("\nreal p = g;", 2, "declared already"),
        ("\np -= abs(g);", 2, ": abs is for integers; use fabs$"),
        ("\np -= g ** 2;", 2, "or pow"),
        ("\nfloat u = g;\np -= u;", 2, "declare it as real"),
        ("\np -= {{ lr }} * g;", 2, "use it in C"),
        ("\np -= g * (g > 0);", 2, r"choose with \?:"),
        ("\nif (g > 0) p -= g;", 2, r"choose with \?:"),
    ],
)
def test_a_mistake_is_shown_at_its_own_line(declare, text, line, message):
    p = device([[1]])
    with pytest.raises(clopt.BuildError, match=rf"mine\.cl\.j2\W+{line}\b.*{message}") as info:
        declare(text)([p]).step([device([[1]])])
    assert "\n" not in str(info.value)
    assert host(p) == 1


def test_mistakes_in_a_declaration(declare):
    for states, hyperparameters, message in (
        ({"g": State()}, {}, "'g'"),
        ({"m": 0}, {}, "clopt.State"),
        ({"m": State(initial="beta")}, {}, "'beta'"),
        ({}, {"seed": Hyper(0)}, "'seed'"),
        ({}, {"betas": Hyper((0, 0)), "beta1": Hyper(0)}, "tuple's member"),
    ):
        with pytest.raises(TypeError, match=message):
            declare("", states, **hyperparameters)
    with pytest.raises(clopt.BuildError, match="OpenCL C has the name 'half'"):
        declare("p -= half;", half=Hyper(1))([device([1])])
    with pytest.raises(clopt.BuildError, match=r"j2:1: prev is declared already"):
        declare("real prev = g;", {"prev": State()})([device([1])])
    with pytest.raises(TypeError, match="'offload' already"):
        clopt.torch.adapt(declare("p -= offload;", offload=Hyper(1)))([torch.zeros(1)])
    with pytest.raises(ValueError, match="interval"):
        Hyper(1, "0 to 1")
    with pytest.raises(TypeError, match="template"):
        clopt.Optimizer([device([1])])
    with pytest.raises(
        clopt.BuildError, match=r"looked for .*rules.absent\.cl\.j2, .*kernels.absent"
    ):
        type("Lost", (clopt.SGD,), {"template": "absent.cl.j2", "__module__": __name__})(
            [device([1])]
        )


def moved_by(kind):
    kind([p := device([0, 0])]).step([device([1, 1])])
    return -host(p)[0]


def test_a_rules_names_are_its_own(declare):
    assert moved_by(declare("p -= {{ 2 if half else 1 }};", half=Hyper(1))) == 2
    summing = "int n = 3;\n{% per tensor %}\nscalar s = sum(g * n);\n{% per element %}\np -= s;"
    assert moved_by(declare(summing)) == 6


def test_a_name_that_clopt_derives_is_refused(declare):
    with pytest.raises(TypeError, match="derives a number named 'log_scale'; rename"):
        declare("p -= log_scale;", log_scale=Hyper(3), scale=Hyper(1))
    with pytest.raises(TypeError, match=r"'log_lr'.*rename"):
        declare("p -= log_lr;", {"log_lr": State(initial=5)})


@pytest.mark.parametrize("name", ["fused", "offload", "process_group", "gradient_release"])
def test_an_adapters_keyword_is_refused_as_a_hyperparameter(declare, name):
    kind = declare(f"p -= {name};", **{name: Hyper(7)})
    assert moved_by(kind) == 7
    with pytest.raises(TypeError, match=f"has '{name}' already; rename"):
        clopt.torch.adapt(kind)


def test_a_new_optimizer_has_the_edited_rule(declare):
    kind = declare("p -= 1;")
    assert moved_by(kind) == 1
    kind.template.write_text("p -= 2;")
    assert moved_by(kind) == 2
