"""The adapters' state dicts of version 1 load for ever, and go on as a run made today does."""

import pickle

import numpy as np
import pytest
import released
import safetensors.numpy
import torch
from support import frozen
from tinygrad import Context, Tensor, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

import clopt
from clopt._tinygrad import drivers


def tolerance(name):
    """Random rounding may differ between releases, and a last bit between devices."""
    return {"float32": 1e-5, "schedule-free": 1e-5, "bfloat16-16": 0.08}.get(name, 0.04)


def assert_goes_on_as_today(name, model, optimizer):
    twin, straight = released.torch_run(name)
    released.torch_steps(twin, straight, range(8))
    if name == "schedule-free":
        with pytest.raises(clopt.Error, match="train"):
            released.torch_steps(model, optimizer, [5])
        optimizer.train()
    released.torch_steps(model, optimizer, range(5, 8))
    torch.testing.assert_close(list(model), list(twin), atol=tolerance(name), rtol=0)
    assert optimizer.param_groups[0]["clopt"] == straight.param_groups[0]["clopt"]


@pytest.mark.parametrize("name", released.TORCH)
def test_torch(name):
    saved = torch.load(released.FIXTURES / f"v1-torch-{name}.pt")
    model, optimizer = released.torch_run(name, seed=99)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    for key, portable in (("optimizer", False), ("portable", True)):
        state = optimizer.state_dict(portable)["state"]
        torch.testing.assert_close(state, saved[key]["state"], rtol=1e-6 * portable, atol=0)
    # torch's distributed checkpoints load only if today's dict has no key that the file lacks.
    today, released_groups = (
        optimizer.state_dict()["param_groups"],
        saved["optimizer"]["param_groups"],
    )
    assert [group.keys() for group in today] == [group.keys() for group in released_groups]
    assert_goes_on_as_today(name, model, optimizer)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("flat", [False, True])
def test_a_distributed_checkpoint(flat, tmp_path):
    folder = released.FIXTURES / f"v1-torch-distributed{'-flat' * flat}"
    for source in (folder, tmp_path):  # the second as it is written today
        model, optimizer = released.torch_run("bfloat16-24", seed=99)
        saved, options = released.distributed_state(model, optimizer, flat)
        checkpoint.load(saved, checkpoint_id=source)
        set_optimizer_state_dict(model, optimizer, saved["optimizer"], options=options)
        checkpoint.save(
            released.distributed_state(model, optimizer, flat)[0], checkpoint_id=tmp_path
        )
        assert optimizer.param_groups[0]["fused"] is None
        assert_goes_on_as_today("bfloat16-24", model, optimizer)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("distributed", [False, True])
def test_state_that_is_wider_today(distributed):
    released_dict = torch.load(released.FIXTURES / f"v1-torch-{released.WIDENED}.pt")
    model, optimizer = released.torch_run(released.WIDENED, seed=99)
    if distributed:
        saved, _ = released.distributed_state(model, optimizer, False)
        checkpoint.load(saved, checkpoint_id=released.FIXTURES / "v1-torch-distributed-slow-int8")
        set_optimizer_state_dict(model, optimizer, saved["optimizer"])
    else:
        model.load_state_dict(released_dict["model"])
        optimizer.load_state_dict(released_dict["optimizer"])
    state = optimizer.state_dict(portable=True)["state"]
    torch.testing.assert_close(state, released_dict["portable"]["state"], rtol=1e-6, atol=0)
    assert optimizer.state[model[1]]["exp_avg_slow"].dtype == torch.int16
    assert_goes_on_as_today(released.WIDENED, model, optimizer)


def test_a_pickled_torch_optimizer():
    model, optimizer = pickle.loads(
        (released.FIXTURES / "v1-torch-bfloat16-24.pickle").read_bytes()
    )
    assert optimizer.steps == 5
    assert_goes_on_as_today("bfloat16-24", model, optimizer)


@pytest.mark.parametrize("name", [*released.TINYGRAD, released.WIDENED])
def test_tinygrad(name):
    saved = safetensors.numpy.load_file(released.FIXTURES / f"v1-tinygrad-{name}.safetensors")
    drivers.offer(clopt.default_queue())
    with Context(DEV="CL", TRAINING=1):
        optimizer, straight = released.tinygrad_run(name, seed=99), released.tinygrad_run(name)
        own = nn.state.get_state_dict(optimizer)
        assert own.keys() == {key for key in saved if not key.startswith("decoded")}
        tensors = {key: Tensor(saved[key]) for key in own}
        tensors |= {k: tensors[k].cast(own[k].dtype) for k in own if k.startswith("params")}
        nn.state.load_state_dict(optimizer, tensors, verbose=False)
        for index, entry in optimizer.state_dict(portable=True)["state"].items():
            for key, value in entry.items():
                np.testing.assert_allclose(value, saved[f"decoded.{index}.{key}"].squeeze(), 1e-6)
        released.tinygrad_steps(optimizer, range(5, 8))
        released.tinygrad_steps(straight, range(8))
        for got, wanted in zip(optimizer.params, straight.params, strict=True):
            np.testing.assert_allclose(
                got.float().numpy(), wanted.float().numpy(), 0, tolerance(name)
            )
        assert frozen(optimizer.state_dict()["clopt"]) == frozen(straight.state_dict()["clopt"])


@pytest.mark.parametrize(("state_dtype", "error"), [("int8", 0.05), ("int4", 0.3)])
def test_narrow_state_of_three_ranks_loads_in_one_process(state_dtype, error):
    """The first matrix's rows are whole blocks, so it alone is not rounded again."""
    fixture = torch.load(released.FIXTURES / "v2-torch-three-ranks.pt")[state_dtype]
    model = torch.nn.Sequential(torch.nn.Linear(32, 5), torch.nn.Linear(5, 14))
    optimizer = clopt.torch.AdamW(model.parameters(), state_dtype=state_dtype)
    optimizer.load_state_dict(saved := fixture["saved"])
    for index, entry in optimizer.state_dict(portable=True)["state"].items():
        for key, wanted in fixture["decoded"][index].items():
            assert (entry[key] - wanted).norm() <= (error if index else 1e-6) * wanted.norm()
    saved["state"][2]["exp_avg_scale"] = saved["state"][2]["exp_avg_scale"][:-1]
    with pytest.raises(clopt.CheckpointError, match=r"exp_avg_scale of params\[2\].*\(13, 5\)"):
        optimizer.load_state_dict(saved)
