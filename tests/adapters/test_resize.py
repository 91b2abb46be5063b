"""Keeping, dropping and adding rows of a weight, together with its state."""

import copy

import numpy as np
import pytest
import torch
from streams import stream  # noqa: F401
from support import EVERY_FORMAT, bits, device, frozen, host, normal
from torch import nn
from torch.testing import assert_close

import clopt
import clopt.torch

# ruff: noqa: F811

KEEP = [4, 0, 4, 2]


def stepped(kind, shape, dtype="float32", **options):
    weights = clopt.to_device({"w": normal([shape], dtype=dtype)[0], "b": np.ones(3, dtype)})
    optimizer = kind(weights, 0.1, **options)
    for step in range(3):
        optimizer.step(normal([shape, (3,)], step + 1))
    return weights["w"], optimizer


@pytest.mark.parametrize("width", [64, 3])
@pytest.mark.parametrize("format_name", sorted(EVERY_FORMAT.keys() - {"float64"}))
def test_state_follows_the_rows_in_every_format(format_name, width):
    dtype, storage = EVERY_FORMAT[format_name]
    old, optimizer = stepped(clopt.AdamW, (5, width), dtype, ema_decay=0.5, **storage)
    before, stored = (optimizer.state_dict(portable=each)["state"] for each in (True, False))
    new = device(np.concatenate([old.get()[KEEP], np.full((3, width), 7, dtype)]), dtype)
    optimizer.resize(old, new, KEEP)
    after, now = (optimizer.state_dict(portable=each)["state"] for each in (True, False))
    blocks_differ = width % 32 and "exp_avg_scale" in stored[0]
    # Rounding again moves a value to a neighbouring code, and int8's are up to an eighth apart.
    errors = {"float16": 2e-3, "int8": 1 / 8, "int4": 0.4}
    error = errors[storage["state_dtype"]] if blocks_differ else 0
    for key in ("exp_avg", "exp_avg_sq", "ema"):
        kept = before[0][key][KEEP]
        assert np.linalg.norm(after[0][key][:4] - kept) <= error * np.linalg.norm(kept)
        assert (after[0][key][4:] == (7 if key == "ema" else 0)).all()
    if "p_residual" in stored[0]:
        assert bits(now[0]["p_residual"][:4]) == bits(stored[0]["p_residual"][KEEP])
    assert frozen(now[1]) == frozen(stored[1]) and after[0]["step"] == 3
    assert optimizer.param_groups[0]["params"][0] is new
    optimizer.step({"w": np.ones((7, width), "f")})
    assert (host(new)[4:] < 7).all()


@pytest.mark.parametrize("size", [(5, 3), (5, 2, 3)])
def test_state_for_rows_and_columns_and_initial_values(size):
    old, optimizer = stepped(clopt.Adafactor, size)
    before = optimizer.state_dict()["state"][0]
    optimizer.resize(old, device(old.get()[1:4]), np.array([0, 1, 1, 1, 0], bool))
    after = optimizer.state_dict()["state"][0]
    assert bits(after["row_var"]) == bits(before["row_var"][1:4])
    assert bits(after["col_var"]) == bits(before["col_var"][1:4] if size[2:] else before["col_var"])
    old, optimizer = stepped(clopt.Rprop, size)
    optimizer.resize(old, np.zeros((6, *size[1:]), "f", order="F"))
    assert (optimizer.state_dict()["state"][0]["step_size"][5] == np.float32(0.1)).all()


@pytest.mark.parametrize(
    ("size", "keep", "message"),
    [
        ((4, 2), KEEP, "only the length of the first axis"),
        ((4, 3), None, "5 rows of params.*has 4"),
        ((4, 3), [5], "from 0 to 4"),
        ((4, 3), [-1], "from 0 to 4"),
        ((4, 3), [True, False], "a mask of 5"),
        ((4, 3), [0.5], "signed indices"),
        ((4, 3), np.array([1, 0, 1, 1], np.uint8), "signed indices"),
    ],
)
def test_a_refusal_changes_nothing(size, keep, message):
    old, optimizer = stepped(clopt.Adam, (5, 3))
    before = frozen(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.resize(old, device(np.zeros(size)), keep)
    with pytest.raises(ValueError, match="old is not a weight"):
        optimizer.resize(old.copy(), old)
    assert frozen(optimizer.state_dict()) == before


def train(weights, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        sum((w * (step + 1)).sin().abs().sum() for w in weights).backward()
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"gradient_release": True}, {"offload": True}])
def test_splats_are_pruned_and_cloned_as_by_hand_in_torch(stream, options):
    def run(module, **options):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(size).to(stream.device)) for size in [(5, 3), (5,)]]
        optimizer = module.Adam([{"params": [w]} for w in weights], 0.1, **options)
        train(weights, optimizer, range(3))
        for k, old in enumerate(list(weights)):
            optimizer.state[old]["note"] = k
            weights[k] = new = nn.Parameter(torch.cat([old[KEEP], old[:2] + 1]))
            if module is clopt.torch:
                optimizer.resize(old, new, torch.tensor(KEEP, device=stream.device))
                continue
            optimizer.param_groups[k]["params"][0] = new
            entry = optimizer.state[new] = optimizer.state.pop(old)
            for key in ("exp_avg", "exp_avg_sq"):
                entry[key] = torch.cat([entry[key][KEEP], 0 * entry[key][:2]])
        train(weights, optimizer, range(3, 6))
        assert [entry["note"] for entry in optimizer.state.values()] == [0, 1]
        return weights

    assert_close(run(clopt.torch, **options), run(torch.optim), rtol=1e-4, atol=1e-4)


def test_a_vocabulary_grows_in_place_and_other_state_stays_where_it_is():
    weights = [nn.Parameter(torch.randn(5, 32)) for _ in range(3)]
    weights.append(frozen_one := nn.Parameter(torch.ones(2), requires_grad=False))
    optimizer = clopt.torch.AdamW(weights, state_dtype="int8", ema_decay=0.9)
    train(weights, optimizer, range(2))
    before, other = optimizer.state_dict(portable=True), optimizer.state[weights[2]]["exp_avg"]
    optimizer.zero_grad()
    for weight in weights[:2]:
        weight.data = torch.cat([weight.data, torch.zeros(2, 32)])
    with pytest.raises(ValueError, match=r"params\[0\] has changed its shape.*optimizer.resize"):
        optimizer.step()
    for weight in weights[:2]:
        optimizer.resize(weight, weight)
    optimizer.resize(frozen_one, torch.ones(9))
    after = optimizer.state_dict(portable=True)
    assert after["state"][1]["exp_avg_sq"][:5].equal(before["state"][1]["exp_avg_sq"])
    train(weights, optimizer, [2])
    assert optimizer.state[weights[2]]["exp_avg"] is other
    assert optimizer.state[weights[0]]["step"] == 3
    copy.deepcopy(optimizer).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("options", [{"state_dtype": "int8"}, {"ema_decay": 0.9}])
def test_pruning_by_hand_names_the_way(options):
    optimizer = clopt.torch.Adam([old := nn.Parameter(torch.randn(50, 3))], **options)
    train([old], optimizer, [0])
    optimizer.param_groups[0]["params"][0] = new = nn.Parameter(old[:9].clone())
    entry = optimizer.state[new] = optimizer.state.pop(old)
    entry.update({key: entry[key][:9] for key in ("exp_avg", "exp_avg_sq")})
    with pytest.raises(clopt.CheckpointError, match=r"params\[0\].*optimizer.resize") as error:
        train([new], optimizer, [1])
    assert "saved" not in str(error.value)


def test_before_the_first_step_and_complex_and_refused():
    optimizer = clopt.torch.Adam(
        [old := nn.Parameter(torch.ones(2, dtype=torch.cfloat))], ema_decay=1
    )
    optimizer.resize(old, new := nn.Parameter(torch.ones(3, dtype=torch.cfloat)))
    train([new], optimizer, [0])
    with pytest.raises(ValueError, match=r"must be torch\.complex64"):
        optimizer.resize(new, torch.ones(4, 2))
    with pytest.raises(TypeError, match="leaf"):
        optimizer.resize(new, new[:2])
    with pytest.raises(ValueError, match="3 rows"):
        optimizer.resize(new, old)
    train([new], optimizer, [1])
    optimizer.resize(new, nn.Parameter(torch.tensor([0, 5j])), [1])
    assert optimizer.ema()[0].tolist() == [1, 5j]


def test_in_place_in_the_core_and_beside_an_edited_group():
    optimizer = clopt.Adam([weight := np.ones((2, 3), "f")])
    optimizer.step([weight.copy()])
    weight.resize((3, 3), refcheck=False)
    optimizer.resize(weight, weight, [1])
    assert optimizer.state_dict()["state"][0]["exp_avg"][:, 0].tolist() == [np.float32(0.1), 0, 0]

    optimizer = clopt.torch.Adam(weights := [nn.Parameter(torch.ones(2)) for _ in range(2)])
    train(weights, optimizer, [0])
    twin, copied = copy.deepcopy((weights[0], optimizer))
    optimizer.param_groups[0]["params"][1] = weights[1] = nn.Parameter(torch.ones(5))
    weights[0].data = twin.data = torch.ones(3)
    optimizer.resize(weights[0], weights[0])
    train(weights, optimizer, [1])
    assert [optimizer.state[weight]["step"] for weight in weights] == [2, 1]
    with pytest.raises(ValueError, match="has not seen the weight's old shape"):
        copied.resize(twin, twin)


def test_state_that_a_frozen_weight_was_given_follows_too():
    optimizer = clopt.torch.SGD([old := torch.ones(3)], momentum=0.9)
    optimizer.state[old] = {"momentum_buffer": torch.arange(3.0)}
    optimizer.resize(old, new := torch.ones(2), [2, 1])
    assert optimizer.state[new]["momentum_buffer"].tolist() == [2, 1]
