"""A rule builds to what its text means in C, or gets a BuildError that names the line."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import clopt


def move_of(path, content, **declared):
    """How far one step moves a weight, with lr = 1 and a gradient of 1."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    hyperparameters = {"lr": clopt.Hyper(1.0), "on": clopt.Hyper(True), "eps": clopt.Hyper(0.5)}
    declared |= {"template": path, "hyperparameters": hyperparameters}
    type("_Own", (clopt.Optimizer,), declared)([p := np.zeros(2, "f")]).step([np.ones(2, "f")])
    return -p[0]


@pytest.mark.parametrize(
    ("text", "move"),
    [
        ("{% if on %}p -= 1; // note {% endif %}\np -= 2;", 3),
        ("p -= 1; // note {# another #}\np -= 2;", 3),
        ("p -= 1; // {{ on }}{% if on %}\np -= 2;{% endif %}", 3),
        ("p -= 1; // note\n{%- if on %} p -= 2; {% endif %}", 3),
        ("if (lr == 0) p -= 1; else{% if on %}\np -= 2;{% endif %}", 2),
        ("{% for k in [1, 2] %}p -= {{ k }}; // note {% endfor %}\np -= 4;", 7),
        ("p -= 1; // {% if on %} p -= 2; {% endif %} p -= 4;", 1),
        ("{% macro m() %}p -= 1; // note{% endmacro %}\n{{ m() }} p -= 2;", 3),
        ("p -= 1; // goes on \\\np -= 2;\np -= 4;", 5),
        ("{% per tensor %}\nscalar a = 2 * lr, b = 3 * lr;\n{% per element %}\np -= a * b;", 6),
        ("{% per tensor %}\nscalar const b[] = {3, 4}, c = b[1];{% per element %}p -= c;", 4),
        ("{% per tensor %}\nscalar a = '}' - '{', b = sum(g);{% per element %}p -= a + b;", 4),
        ('p -= sizeof("// sum(g) /*");', 13),
        ("{% per tensor %}\n#define ALL(x) sum(x)\n{% per tensor %}scalar a = ALL(g);"
         "{% per element %}p -= a;", 2),
        ("{% per tensor %}\n#define eps 3\n{% per element %}\np -= eps;", 3),
        ("#define lr (lr + 1)\n#define TWICE(x) (x + x)\np -= TWICE(lr);\n#undef lr\np -= lr;", 5),
        ("#define MINUS -\n#define STEP(w, by) \\\n  w = w MINUS-by\nSTEP(p, -2);", 2),
        ("#pragma unroll\nfor (int k = 0; k < 3; k++) p -= 0x1p-1;", 1.5),
        ("real pointN = 1, point16 = 2, point4 = 4; p -= pointN + point16 + point4; // ½ · π", 7),
        ("\ufeffp -= 1; // a\r\np -= 2; // b\rp -= 4;", 7),
    ],
)  # fmt: skip
def test_it_means_what_c_means(tmp_path, text, move):
    assert move_of(tmp_path / "own.cl.j2", text) == move


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", 1, "never assigns to p"),
        ("g = 2 * g\np -= g;", 1, "expected ';'"),
        ("// p -= g;\nreal q = p - g;\n{ real p = g; }", 1, "never assigns to p"),
        ("{% if matrix %}\np -= g;\n{% endif %}", 1, "fewer than two axes.*never assigns"),
        ("p -= g;\n// déjà".encode("latin-1"), 2, "not UTF-8"),
        ("p -= g;".encode("utf-16"), 1, "not UTF-8"),
        ("p -= g;".encode("utf-16-le"), 1, "UTF-16"),
        ("\np -=\u00a0g;", 2, "no-break space"),
        ("\np \u2212= g;", 2, "minus sign"),
        ("p -= g;\n/* open\np -= g;", 2, "not closed"),
        ("p -= g;\n// {% per tensor %}\n", 2, "even inside a C comment"),
        ('p -= g;\n// {% include "stages/moments.cl.j2" %}\n', 2, "even inside a C comment"),
        ("\nif (lr > 0) {\n{% per element %}\np -= g; }", 2, "not closed"),
        ("{% per tensor %}\nif (lr > 2)\n{% per element %}\np -= g;", 2, "not complete"),
        ("{% per tensor %}\nreturn;\n{% per element %}\np -= g;", 2, "skip storing"),
        ("{% per tensor %}\nscalar a = 1,\nstep = 2;\n{% per element %}\np -= a;", 3, "'step'"),
        ("\nreal a = g, m = g;\np -= m;", 2, "m is declared already"),
        ("\nreal a = g;\n{% per tensor %}\nscalar a = 2;{% per element %}p -= a;", 4, "already"),
        ("\np -= a;\n{% per tensor %}\nscalar a = 2;", 2, "above its declaration"),
        ("real eps = g;\n{% per tensor %}\nscalar a = eps;{% per element %}p -= a;", 3, "not one"),
        ("p -= g;{% per tensor %}\nscalar a = sum(g - mean(g));", 2, "another section"),
        ("p -= g;{% per tensor %}\nscalar a = sum(g *= 2);", 2, "assigns nothing"),
        ("p -= g;{% per tensor %}\nwhile (c < 3) { scalar a = sum(g * c); ++c; }", 2, "another"),
        *((f"p -= g;\n{{% if eps {test} %}}{{% endif %}}", 2, "only whether eps is on")
          for test in ("== 2", "< 1", "is none", "| int", "in [0.5]")),
        ("p -= g;\n{% for _ in range(eps) %}{% endfor %}", 2, "only whether eps is on"),
        ("p -= g;\np -= {{ eps }};", 2, "only whether eps is on"),
        ('p -= g;\n{% include "absent.j2" %}', 2, "there is no file absent.j2"),
        ("\n#if 0\np -= g;\n#endif", 2, "{% if %}"),
        ("p -= g;\n{{ 1 // 0 }}", 2, "by zero"),
    ],
)  # fmt: skip
def test_it_is_refused_at_its_line(tmp_path, text, line, message):
    states = {"m": clopt.State(), "c": clopt.State("tensor", 1)}
    with pytest.raises(clopt.BuildError, match=rf"own\.cl\.j2:{line}: .*{message}"):
        move_of(tmp_path / "own.cl.j2", text, states=states)


def test_it_includes_the_files_beside_it(tmp_path):
    (tmp_path / "part.j2").write_text("p -= 2;")
    assert move_of(tmp_path / "own.j2", 'p -= 1;\n{% include "part.j2" ignore missing %}') == 3


# Text that would change a rule if it were taken for code. It holds no line end, and ends nothing.
DECOYS = st.lists(
    st.sampled_from(
        ["p -= 64;", "scalar z = 1;", "sum(g", "orthogonalize(g)", " { ", " } ", ")", ",", "'"]
    ),
    max_size=3,
).map(" ".join)
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])


def _gap(decoy, end, form):
    return form.replace("DECOY", decoy).replace("END", end)


# All of these mean one space.
GAPS = st.builds(
    _gap,
    DECOYS,
    LINE_ENDS,
    st.sampled_from(
        [
            " ",
            "\t\f",
            "END",
            " \\END",
            ' /* DECOY " // END DECOY */',
            ' // DECOY /* "END',
            " // DECOY \\END DECOY END",
            " {% if on %} // DECOY {% endif %}END",
            " {% if not on %} DECOY {% endif %}END",
            " // DECOY {# DECOY #}END",
            " {% if on %} // DECOY {% else %}END DECOY END{% endif %}",
        ]
    ),
)
FAULTS = ["\u00a0", "\u201c", "@", '"', "<%", "return;"]


@st.composite
def rules(draw):
    """The tokens of a rule, and the move that they mean. Each variable adds its own power of 2."""
    tokens, move, names = [], 0, []
    for level in ("tensor", "element"):
        tokens.append(f"{{% per {level} %}}")
        for _ in range(draw(st.integers(1, 2))):
            tokens += draw(st.sampled_from([["scalar"], ["const", "scalar"], ["scalar", "const"]]))
            for _ in range(draw(st.integers(1, 3))):
                value, size = 2 ** len(names), len(text := draw(DECOYS)) + 1
                forms = [[f"{value}.0"], ["maximum", "(", "lr", ",", f"{value}e0", ")"]]
                forms.append(["sizeof", "(", f'"{text}"', ")", "/", f"{size}", "*", f"{value}"])
                if level == "tensor":
                    forms.append(["mean", "(", "g", "*", f"{value}", ")"])
                names.append(f"v{len(names)}")
                tokens += [names[-1], "=", *draw(st.sampled_from(forms)), ","]
                move += value
            tokens[-1] = ";"
    return [*tokens, "p", "-=", *" + ".join(names).split(), ";"], move


@settings(max_examples=12, phases=[Phase.generate])  # To shrink would take minutes of compiling.
@given(rules(), st.data())
def test_any_spelling_of_a_rule(tmp_path_factory, rule, data):
    (tokens, move), path = rule, tmp_path_factory.mktemp("rule") / "own.cl.j2"
    assert move_of(path, "".join(token + data.draw(GAPS) for token in tokens)) == move


@settings(max_examples=150)
@given(rules(), st.data(), st.sampled_from(FAULTS))
def test_a_fault_anywhere_is_found_on_its_line(tmp_path_factory, rule, data, fault):
    pieces = [token + data.draw(GAPS) for token in rule[0]]
    cut = data.draw(st.integers(0, len(pieces)))
    before = "".join(pieces[:cut])
    line = len((before + "x").encode().splitlines())
    with pytest.raises(clopt.BuildError, match=rf"own\.cl\.j2:{line}: "):
        path = tmp_path_factory.mktemp("rule") / "own.cl.j2"
        move_of(path, f"{before}{fault}\n{''.join(pieces[cut:])}")
