"""Muon, and the products beneath it in every tile."""

import inspect
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import papers
import pytest
import torch
from support import bits, counted, device, frozen, host, normal, own_rule

import clopt
from clopt import Hyper, State
from clopt._devices import arrays, opencl
from clopt._devices.profile import POCL, VENDORS, profile_of
from clopt._dtypes import BFLOAT16, FLOAT16, FLOAT32
from clopt._ops import iteration, orthogonalize, products
from clopt._optim.matrices import rounds_of
from clopt._programs import source

ONLY_DIRECTION = {"lr": 1.0, "weight_decay": 0, "momentum": 0}
ODD = [(1, 1), (1, 9), (9, 1), (7, 7), (33, 130), (257, 129), (136, 136), (5, 3, 2, 2), (0, 4)]
LONG = [(3, 9001), (4097, 10)]
USUAL = (3.4445, -4.775, 2.0315)
POLAR_EXPRESS = [  # Amsel et al., 2025, with their margin of 1%
    (8.2052, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.525),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
]
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def without_unrolling(join, lines):
    """Else PoCL takes minutes to compile the imitation."""
    return re.sub(r"#pragma unroll.*", "#pragma nounroll", join(lines))


@pytest.fixture(params=["vector", "vector-16", "portable", "portable-small", "tensor-cores"])
def tile(request, impose, monkeypatch):
    """Makes the default queue use it, and gives the error that its precision allows."""
    if request.param != "tensor-cores":
        changes = {"vector-16": {"register_lanes": 16}, "portable-small": {"max_group": 8}}
        serial = request.param.startswith("vector")
        impose(serial=serial, tensor_cores=False, **changes.get(request.param, {}))
        yield 1e-4
        return
    default = clopt.default_queue()
    if not profile_of(default.device).tensor_cores:
        if default.device.platform.name != POCL:
            pytest.skip("the tensor cores are imitated only on PoCL")
        emulated = Path(__file__).with_name("emulated_cores.cl.j2")
        monkeypatch.setattr("clopt._launch.kernel._INSTRUCTIONS", str(emulated))
        monkeypatch.setattr(source, "_join", partial(without_unrolling, source._join))
        default = opencl.another_queue(default, replace(VENDORS["nvidia"], fp64=False))
        monkeypatch.setattr(arrays, "default_queue", lambda: default)
    yield 0.04
    # A tile that does not fit would have made the device fall back to smaller groups.
    assert products.Products().dtype(opencl.device_of(default).profile, FLOAT32) == BFLOAT16


def directions(grads, like=None, **options):
    """What one step orthogonalizes these to."""
    params = like or clopt.to_device([np.zeros(g.shape, g.dtype) for g in grads])
    clopt.Muon(params, **ONLY_DIRECTION | options, stacked=False).step(grads)
    return [-host(p) / np.sqrt(max(1, len(p) ** 2 / max(p.size, 1))) for p in params]


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def require_orthogonalized(grads, got, tolerance):
    for grad, direction in zip(grads, got, strict=True):
        if grad.size:
            wanted = papers.orthogonalize(grad.astype(float))
            assert distance(direction, wanted) < tolerance, grad.shape


def test_every_tile_on_odd_and_long_shapes(tile):
    grads = normal([*ODD, *LONG, (33, 130), (130, 33), (3, 9001)])
    require_orthogonalized(grads, directions(grads), tile)


@pytest.fixture
def runs_for_small_matrices(monkeypatch):
    monkeypatch.setattr(iteration, "_LEAST_SAVED", 0)


def test_every_tile_iterates_on_the_gram_matrix(tile, runs_for_small_matrices):
    grads = normal([(1, 16), (33, 130), (272, 136), (130, 33), (7, 7), *LONG])
    require_orthogonalized(grads, directions(grads), tile)


@pytest.mark.parametrize("coefficients", [USUAL, POLAR_EXPRESS])
def test_the_gram_matrix_costs_no_accuracy_on_steep_spectra(tile, coefficients, monkeypatch):
    left, right = (np.linalg.qr(x)[0] for x in normal([(64, 64), (256, 64)], dtype=float))
    grads = [
        (left * np.arange(1, 65.0) ** -power @ right.T).astype("f") for power in (0.5, 1, 2, 4)
    ]
    wanted = [papers.orthogonalize(g.astype(float), 5, coefficients) for g in grads]

    def errors(least_saved):
        monkeypatch.setattr(iteration, "_LEAST_SAVED", least_saved)
        return np.array([*map(distance, directions(grads, ns_coefficients=coefficients), wanted)])

    by_runs, singly = errors(0), errors(np.inf)
    assert (by_runs != singly).all()
    assert (by_runs < singly + 1e-5).all()  # That margin is float32's own error on these.


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32, None])
@pytest.mark.parametrize("steps", range(8))
def test_runs_of_any_length_are_the_same_iteration(steps, dtype):
    triples = [*POLAR_EXPRESS, (1.875, -1.25, 0.375), (1.5, -0.5, 0)][-steps:][:steps]
    (x,) = normal([(9, 4)], dtype=float)
    at = {"source": x / np.linalg.norm(x)}
    for run in iteration.runs(triples, dtype):
        for kind, left, right, out, abc in iteration.products_of(run):
            assert out not in (left, right) and not (kind == "apply" and "spare" in right)
            at[out] = (at[left] if kind == "apply" else at[left].T) @ at[right]
            if abc:
                at[out] = abc[0] * np.eye(4) + abc[1] * at[left] + abc[2] * at[out]
        at = {"source": at["target"]}
    assert (
        distance(at["source"], papers.orthogonalize(x, steps, np.reshape(triples, (-1, 3)))) < 1e-9
    )


@pytest.mark.parametrize("form", [None, "tinygrad"])
def test_each_iteration_takes_its_own_triple(impose, form, tmp_path):
    impose(tensor_cores=False)
    grads = normal([(6, 9), (512, 256), (7,) if form else (7, 7)])
    params = [np.zeros_like(grad) for grad in grads]
    options = {**ONLY_DIRECTION, "adjust_lr_fn": form}
    clopt.Muon(params, ns_coefficients=np.array(POLAR_EXPRESS), **options).save(tmp_path / "a")
    (optimizer := clopt.Muon(params)).load(tmp_path / "a")
    optimizer.step(grads)
    for p, g in zip(params, grads, strict=True):
        scale = 1 if form else max(1, len(g) / g.shape[1]) ** 0.5
        assert distance(-p, scale * papers.orthogonalize(g, 5, POLAR_EXPRESS)) < 1e-4


@pytest.mark.core
def test_in_each_shape(shape, runs_for_small_matrices):
    if shape.device.platform.name == "rusticl" and opencl.device_of(shape).profile.serial:
        pytest.skip("rusticl counts local memory twice, and is never given a CPU's tile")
    grads = normal([(9, 20), (17, 2, 3)])
    require_orthogonalized(grads, directions(grads), 1e-4)


@pytest.mark.parametrize("dtype", ["float64"])
def test_float64_keeps_its_precision_and_range(shape, dtype):
    grads = normal([(70, 33), (2, 4100)], dtype=dtype)
    require_orthogonalized(grads, directions([1e200 * g for g in grads]), 1e-11)


def test_extreme_gradients_stay_finite_and_apart(tile):
    (grad,) = normal([(20, 28)])
    rank_one = np.outer(grad[:, 0], grad[0])
    cases = [grad * 1e37, grad * 0, grad * 1e-30, grad * 1e-42, rank_one, grad * np.nan, grad]
    huge, zero, tiny, denormal, flat, spoilt, plain = directions(cases)
    require_orthogonalized([grad, grad, grad * 1e-30], [huge, plain, tiny], tile)
    assert not zero.any() and np.abs(denormal).max() < 1e-30 and np.isnan(spoilt).all()
    assert np.linalg.norm(flat, 2) < 1.3  # In bfloat16, its rounding errors grow into directions.
    assert np.sum(flat * rank_one) / np.linalg.norm(rank_one) == pytest.approx(0.6964, abs=2 * tile)
    zero, tiny = directions([grad * 0, grad * 1e-30], eps=0)
    assert not zero.any() and distance(tiny, plain) < tile


def test_a_nan_in_one_step_does_not_stay_in_the_workspace():
    params, (grad,) = [device(np.zeros((5, 3))), device(np.zeros((3, 3)))], normal([(3, 3)])
    optimizer = clopt.Muon(params, **ONLY_DIRECTION)
    optimizer.step([np.full((5, 3), np.nan, np.float32), None])
    optimizer.step([None, grad])
    require_orthogonalized([grad], [-host(params[1])], 0.04)


@pytest.mark.parametrize("order", [(3, 2, 1, 0), (0, 2, 3, 1), (2, 0, 3, 1), (1, 3, 0, 2)])
def test_finds_the_matrix_in_any_layout(shape, order):
    grads = normal([(70, 3, 2, 5), (4, 3, 5, 7), (1, 2, 3, 4), (6, 1, 1, 1)])
    params = [np.zeros(g.transpose(order).shape, "f").transpose(np.argsort(order)) for g in grads]
    require_orthogonalized(grads, directions(grads, params), 1e-4)


def test_batches_and_launches_are_bounded_and_change_no_bit(shape, monkeypatch):
    shapes = [(64, 24)] * 9 + [(24, 24)] * 8 + [(300, 200), (8,)]

    def step():
        params = clopt.to_device(normal(shapes))
        (optimizer := clopt.Muon(params, 0.1)).step(normal(shapes, 1))
        (plan,) = optimizer._stepper._plans._plans.values()
        ((_, room),) = optimizer._stepper._updates.workspace._kept.values()
        return list(map(bits, params)), room, len(plan.commands)

    whole, _, few = step()
    monkeypatch.setattr(products, "_MAX_PER_LAUNCH", 2**20)
    cut, _, many = step()
    monkeypatch.setattr(orthogonalize, "_MAX_PER_BATCH", 5000)
    batched, room, _ = step()
    assert whole == cut == batched
    assert few < 30 < many and room == (304 * 200, 200 * 200)


def test_the_workspace_does_not_grow_with_the_model():
    def room(layers):
        layer = [
            orthogonalize.Matrices(orthogonalize.Matrix(768, n, n, n, 0), (0,))
            for n in (768, 2304, 3072, 3072)
        ]
        return orthogonalize._room(layer * layers, 2**31)

    assert max(room(1)) < max(room(12)) <= max(room(1000)) <= 2**25


def test_all_plans_and_a_load_share_one_workspace():
    params = clopt.to_device(normal([(8, 8), (9, 9)]))
    optimizer, grads = clopt.Muon(params), normal([(8, 8), (9, 9)], 1)
    optimizer.step([grads[0], None])
    before = dict(optimizer._stepper._updates.workspace._kept)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step(grads)
    assert optimizer._stepper._updates.workspace._kept == before


def test_refuses_a_matrix_beyond_one_buffer(impose):
    impose(max_buffer=2**16, uses_host_memory=False)
    params = {"small": np.ones((4, 4), "f"), "large": np.ones((300, 200), "f")}
    with pytest.raises(ValueError, match=r"params\['large'\] is too large.*use_muon=False"):
        clopt.Muon(params).step({name: np.ones_like(p) for name, p in params.items()})
    assert all((p == 1).all() for p in params.values())


def test_edits_of_the_iteration_hold_and_compile_nothing(impose):
    impose(tensor_cores=False)
    (grad,), params = normal([(6, 9)]), [np.zeros((6, 9), "f") for _ in range(2)]
    optimizer = clopt.Muon([{"params": [p]} for p in params], **ONLY_DIRECTION)
    optimizer.step([grad, grad])
    builds, edit = clopt.cache_info()[:2], {"ns_steps": 2, "ns_coefficients": (2, -1.5, 0.5)}
    optimizer.param_groups[1].update(edit)
    optimizer.step([grad, grad])
    usual = papers.orthogonalize(grad)
    assert distance(-params[0], 2 * usual) < 1e-4
    assert distance(-params[1], usual + papers.orthogonalize(grad, **edit)) < 1e-4
    assert clopt.cache_info()[:2] == builds


@pytest.mark.parametrize(
    "options",
    [{"ns_steps": 100}, {"ns_steps": 2.5}, {"adjust_lr_fn": "rms"}]
    + [
        {"ns_coefficients": bad}
        for bad in [(1, 2), (), [USUAL], [USUAL] * 4 + [(1, 2)], [USUAL] * 4 + [(1, 2, np.nan)]]
    ],
)
def test_refuses_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        clopt.Muon([np.zeros((2, 2), "f")], **options)


@needs_torchs
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_agrees_with_torch_and_takes_its_state(options):
    ours, theirs = (inspect.signature(m.Muon).parameters for m in (clopt, torch.optim))
    assert all(ours[name].default == theirs[name].default for name in theirs)
    shapes = [(33, 70), (70, 33), (1, 40), (300, 5)]
    tensors = [torch.tensor(w) for w in normal(shapes)]
    peer = torch.optim.Muon(tensors, 0.02, **options)

    def step_torch(step):
        for tensor, grad in zip(tensors, normal(shapes, step), strict=True):
            tensor.grad = torch.tensor(grad)
        peer.step()

    for step in (1, 2, 3):
        step_torch(step)
    start, params = ([t.numpy().copy() for t in tensors] for _ in range(2))
    (optimizer := clopt.Muon(params)).load_state_dict(peer.state_dict())
    for step in (4, 5, 6):
        step_torch(step)
        optimizer.step(normal(shapes, step))
    state = optimizer.state_dict()["state"]
    for k, tensor in enumerate(tensors):
        assert distance(params[k] - start[k], tensor.numpy() - start[k]) < 0.03
        wanted = peer.state[tensor]["momentum_buffer"]
        np.testing.assert_allclose(state[k]["momentum_buffer"], wanted, atol=1e-6)


ADAMUON = """
{% if matrix %}
m = 0.5 * m + g;
real o = orthogonalize(signum(m), // of the signs
    rounds);
v = 0.9 * v + 0.1 * o * o;
real update = o / (sqrt(v) + 0.01);
{% per tensor %}
scalar fan_in = sqrt(fan_in() * fan_out()) / norm(update);
{% per element %}
p -= lr * fan_in * update;
{% else %}
p -= lr * g;
{% endif %}
"""


def test_a_users_variant_goes_on_after_the_iteration(impose, tmp_path, monkeypatch):
    impose(tensor_cores=False)
    monkeypatch.setattr(orthogonalize, "_MAX_PER_BATCH", 1000)
    states = {"m": State(moment=1), "v": State(moment=2)}
    kind = own_rule(tmp_path, ADAMUON, states=states, hyperparameters={"rounds": Hyper(3)})
    shapes = [(20, 31), (31, 20), (20, 31), (5,)]
    params, wanted, m, v = normal(shapes), normal(shapes, dtype=float), [0] * 3, [0] * 3
    optimizer = kind(params)
    for step in (1, 2):
        optimizer.step(grads := normal(shapes, step))
        wanted[3] -= 0.1 * grads[3]
        for k in range(3):
            m[k] = 0.5 * m[k] + grads[k]
            o = papers.orthogonalize(np.sign(m[k]).astype(float), 3)
            v[k] = 0.9 * v[k] + 0.1 * o**2
            update = o / (np.sqrt(v[k]) + 0.01)
            wanted[k] -= 0.1 * np.sqrt(620) * update / np.linalg.norm(update)
    assert max(map(distance, params, wanted)) < 1e-5
    before = frozen(optimizer.state_dict()["state"])
    optimizer.param_groups[0]["rounds"] = 1.5
    with pytest.raises(ValueError, match="rounds must be a whole number"):
        optimizer.step(grads)
    assert frozen(optimizer.state_dict()["state"]) == before


@pytest.mark.parametrize(
    "template",
    [
        "real orthogonalize = g, fan_out = 2;\np -= fan_out * orthogonalize;",
        "#define orthogonalize(x) (2 * (x))\np -= orthogonalize(g);",
        "// orthogonalize(g)\np -= 2 * g;",
    ],
)
def test_the_new_words_stop_if_shared_to_a_rules_own_rule(tmp_path, template):
    own_rule(tmp_path, template)([p := np.zeros(2, "f")]).step([np.ones(2, "f")])
    assert p.tolist() == [-2, -2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("if (lr > 0) { p -= orthogonalize(g); }", "outside any braces"),
        ("for (int j = 0; j < 2; j++) g = orthogonalize(g);", "outside any braces or loop"),
        ("g = 2 * g, p -= orthogonalize(g);", "a statement of its own"),
        ("p -= orthogonalize(g *= 2);", "cannot assign"),
        ("p -= orthogonalize(g) + orthogonalize(p);", "only once"),
        ("p -= orthogonalize(orthogonalize(g));", "only once"),
        ("p -= orthogonalize();", "takes the elements"),
        ("p -= orthogonalize(g, 2 + 3);", "not '2 \\+ 3'"),
        ("p -= orthogonalize(g, 5, lr);", "other than lr"),
        ("p -= orthogonalize(g / norm(g));", "norm\\(\\) belongs in a section"),
        ("p -= orthogonalize(h);", "'h'|\"h\""),
        ("{% per tensor %}scalar x = orthogonalize(g);", "belongs in a section per element"),
        ("g = orthogonalize(g);{% per optimizer %}scalar x = sum(g);", "before orthogonalize"),
    ],
)
def test_a_mistake_is_named_at_its_line(tmp_path, line, message):
    with pytest.raises(clopt.BuildError, match=rf"own.cl.j2:2: .*({message})"):
        own_rule(tmp_path, f"p += 0;\n{line}\n")([np.zeros((2, 2), "f")]).step(
            [np.ones((2, 2), "f")]
        )


def test_a_vector_cannot_be_orthogonalized(tmp_path):
    with pytest.raises(clopt.BuildError, match=r"own.cl.j2:1: .*\{% if matrix %\}"):
        own_rule(tmp_path, "p -= orthogonalize(g);")([np.zeros(2, "f")])


@pytest.mark.parametrize("first", [False, True])
def test_a_checkpoint_opens_just_after_a_group_changed_its_rule(first):
    params, grads = normal([(8, 5)]), normal([(8, 5)], 1)
    (optimizer := clopt.Muon(params, use_muon=first)).step(grads)
    optimizer.param_groups[0]["use_muon"] = not first
    (resumed := clopt.Muon(copies := [params[0].copy()])).load_state_dict(optimizer.state_dict())
    optimizer.step(grads)
    resumed.step(grads)
    assert bits(copies[0]) == bits(params[0])


def by_expert(grad):
    matrices = grad.astype(float).reshape(-1, *grad.shape[-2:])
    scale = np.sqrt(max(1, grad.shape[-2] / grad.shape[-1]))
    return scale * np.reshape([papers.orthogonalize(each) for each in matrices], grad.shape)


def test_each_expert_of_a_stack_is_orthogonalized_by_itself(tile):
    grads = normal([(8, 128, 64), (3, 9, 21), (2, 3, 7, 5), (1, 6, 4), (4, 1, 9), (21, 9)])
    grads[0] *= np.logspace(-4, 3, 8, dtype="f")[:, None, None]
    params = clopt.to_device([np.zeros_like(grad) for grad in grads])
    clopt.Muon(params, **ONLY_DIRECTION, stacked=True).step(grads)
    for param, grad in zip(params, grads, strict=True):
        assert distance(-host(param), by_expert(grad)) < tile, grad.shape


@pytest.mark.core
@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (2, 1, 0)])
def test_finds_the_experts_in_any_layout(order, impose):
    impose(tensor_cores=False)
    grads = normal([(3, 9, 5), (2, 1, 6), (2, 6, 1)])
    params = [np.zeros(g.transpose(order).shape, "f").transpose(np.argsort(order)) for g in grads]
    clopt.Muon(params, **ONLY_DIRECTION, stacked=True).step(grads)
    assert max(distance(-p, by_expert(g)) for p, g in zip(params, grads, strict=True)) < 1e-4


def test_experts_take_no_more_launches_than_one_matrix(monkeypatch):
    def launches(experts):
        grads = normal([(experts, 16, 8)])
        optimizer = clopt.Muon([np.zeros_like(grads[0])], stacked=True)
        calls = counted(monkeypatch, opencl.OpenCLDevice, "launch")
        optimizer.step(grads)
        return len(calls)

    assert launches(64) == launches(2) <= launches(1) + 1


def test_three_axes_are_refused_until_a_group_says_what_they_are(tmp_path):
    params, grads = {"experts": np.zeros((3, 9, 5), "f")}, normal([(3, 9, 5)])
    with pytest.raises(ValueError, match=r"params\['experts'\].*stacked=True.*stacked=False"):
        clopt.Muon(params)
    with pytest.raises(ValueError, match=r'"stacked": Hyper\(False\)'):
        own_rule(tmp_path, "p -= orthogonalize(g);")(params)
    with pytest.raises(TypeError, match="stacked must be True or False"):
        clopt.Muon(params, stacked="yes")
    optimizer = clopt.Muon(params, **ONLY_DIRECTION, use_muon=False)
    optimizer.param_groups[0]["use_muon"] = True
    with pytest.raises(ValueError, match="stacked=True"):
        optimizer.step(grads)
    assert not params["experts"].any()
    optimizer.param_groups[0]["stacked"] = True
    (resumed := clopt.Muon(params, stacked=False)).load_state_dict(optimizer.state_dict())
    resumed.step(grads)
    assert distance(-params["experts"], by_expert(grads[0])) < 0.04


def test_a_users_rule_takes_stacks_too(tmp_path):
    rule = "p -= sqrt(fan_out() / fan_in()) * orthogonalize(g);"
    kind, grads = own_rule(tmp_path, rule, {"stacked": Hyper(False)}), normal([(3, 9, 5)])
    kind([p := np.zeros((3, 9, 5), "f")], stacked=True).step(grads)
    assert distance(-p, by_expert(grads[0])) < 0.04


@pytest.mark.parametrize("ranks", [1, 3, 8, 64])
def test_ranks_share_the_matrices_evenly(ranks):
    """Those of a Llama of 8B parameters."""
    sides = [(14336, 4096)] * 3 + [(4096, 4096), (4096, 1024)] * 2
    weights = [orthogonalize.Matrices(orthogonalize.Matrix(m, n, n, n, 0), (0,)) for m, n in sides]
    weights, settings = weights * 32, orthogonalize.Settings((USUAL,) * 5, 0)
    work = [weight.work(products.Products(), BFLOAT16, settings) for weight in weights]
    rounds = rounds_of(weights, work, ranks, orthogonalize._room(weights, 2**31))
    owned = [[k for batches in rounds for k in batches[rank].members] for rank in range(ranks)]
    assert sorted(k for own in owned for k in own) == list(range(len(weights)))
    loads = [sum(work[k] for k in own) for own in owned]
    assert max(loads) - min(loads) <= max(work)
