"""What commit cde6b84 saved loads for ever, and goes on as it did there."""

import pickle

import numpy as np
import pytest
import released
import safetensors.numpy
import second_release as runs
import torch
from support import joined
from tinygrad import Context, Tensor, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

import clopt
from clopt._tinygrad import drivers

pytestmark = pytest.mark.parametrize("name", runs.RUNS)


def upgraded(name, **for_muon):
    """The keywords that docs/changelog.md asks for, and a seed that the load must replace."""
    changes = {"muon": {"stacked": False, **for_muon}, "adamax-int4": {"state_dtype": "int8"}}
    return {"seed": 99} | changes.get(name, {})


def assert_near(name, got, wanted):
    """Random rounding may differ between devices, and Muon's products may be in bfloat16."""
    tolerance = {"int4": 0.08, "adamax-int4": 0.04, "muon": 0.015}.get(name, 1e-5)
    np.testing.assert_allclose(joined(got), joined(wanted), rtol=0, atol=tolerance)


def assert_same_moments(name, got, wanted):
    """int4 state is converted, and so rounded once more."""
    if "int4" not in name:
        torch.testing.assert_close(got, wanted, rtol=1e-6, atol=0)
    assert got.keys() == wanted.keys()
    for index, entry in wanted.items():
        for key, value in entry.items():
            assert (got[index][key] - value).norm() <= 0.25 * value.norm()


@pytest.mark.parametrize("way", ["file", "dict"])
def test_the_core(name, way):
    saved = pickle.loads((runs.FIXTURES / f"{name}-core.pickle").read_bytes())
    params, optimizer = runs.core_run(name, saved["weights"], **upgraded(name))
    if way == "file":
        optimizer.load(runs.FIXTURES / f"{name}.safetensors")
    else:
        optimizer.load_state_dict(saved["optimizer"])
    stored = {
        f"state.{index}.{key}": array.tobytes()
        for index, entry in optimizer.state_dict()["state"].items()
        for key, array in entry.items()
    }
    file = safetensors.numpy.load_file(runs.FIXTURES / f"{name}.safetensors")
    if "int4" in name:
        assert stored.keys() >= {key for key in file if not key.endswith("_layout")}
    else:
        assert stored == {key: array.tobytes() for key, array in file.items()}
    runs.core_steps(optimizer, range(5, 8))
    assert_near(name, params, saved["later"])
    assert (optimizer.steps, optimizer.state_dict()["clopt"]["seed"]) == (8, 7)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["dict", "distributed", "distributed, after training"])
def test_torch(name, way, tmp_path):
    saved = torch.load(runs.FIXTURES / f"{name}.pt")
    model, optimizer = runs.torch_run(name, **upgraded(name))
    runs.torch_steps(model, optimizer, range(2 if "training" in way else 0))
    if way == "dict":
        optimizer.load_state_dict(saved["optimizer"])
    elif name == "adamax-int4":  # No optimizer has tensors of the saved shapes any more.
        dcp_to_torch_save(runs.FIXTURES / f"{name}-distributed", tmp_path / "whole.pt")
        optimizer.load_state_dict(torch.load(tmp_path / "whole.pt")["optimizer"])
    else:
        target, _ = released.distributed_state(model, optimizer, flat=False)
        checkpoint.load(target, checkpoint_id=runs.FIXTURES / f"{name}-distributed")
        set_optimizer_state_dict(model, optimizer, target["optimizer"])
    model.load_state_dict(saved["model"])
    state = optimizer.state_dict(portable=True)["state"]
    assert_same_moments(name, state, saved["portable"]["state"])
    runs.torch_steps(model, optimizer, range(5, 8))
    assert_near(name, *([p.detach().float().numpy() for p in ps] for ps in (model, saved["later"])))
    assert optimizer.steps == 8


def test_tinygrad(name):
    saved = safetensors.numpy.load_file(runs.FIXTURES / f"{name}-tinygrad.safetensors")
    later = [saved.pop(f"later.{k}") for k in range(len(runs.SHAPES))]
    drivers.offer(clopt.default_queue())
    with Context(DEV="CL", TRAINING=1):
        optimizer = runs.tinygrad_run(name, **upgraded(name, adjust_lr_fn="original"))
        own = nn.state.get_state_dict(optimizer)
        assert own.keys() == saved.keys()
        tensors = {key: Tensor(saved[key]).cast(own[key].dtype) for key in own}
        if name == "adamax-int4":
            optimizer.lr = 1.0
            optimizer.load_state_dict(tensors)
            for k, param in enumerate(optimizer.params):
                param.replace(tensors[f"params.{k}"])
        else:
            nn.state.load_state_dict(optimizer, tensors, verbose=False)
        runs.tinygrad_steps(optimizer, range(5, 8))
        assert_near(name, [p.float().numpy() for p in optimizer.params], later)
        assert optimizer.steps == 8


def test_a_file_brings_its_own_options_to_tinygrad(name):
    saved = pickle.loads((runs.FIXTURES / f"{name}-core.pickle").read_bytes())
    drivers.offer(clopt.default_queue())
    with Context(DEV="CL", TRAINING=1):
        optimizer = runs.tinygrad_run(name, **upgraded(name))
        for param, weight in zip(optimizer.params, saved["weights"], strict=True):
            param.replace(Tensor(weight).cast(param.dtype))
        optimizer.load(runs.FIXTURES / f"{name}.safetensors")
        runs.tinygrad_steps(optimizer, range(5, 8))
        assert_near(name, [p.float().numpy() for p in optimizer.params], saved["later"])
