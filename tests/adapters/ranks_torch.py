"""Run by test_many_machines.py on two ranks. Each way of sharing out work matches one process."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import clopt.torch

dist.init_process_group("gloo")
RANK, FOLDER, MESH = dist.get_rank(), sys.argv[1], init_device_mesh("cpu", (2,))
OPTIONS = {"lr": clopt.schedules.cosine(0.05, 10), "max_grad_norm": 0.5}


def make(way, kind=clopt.torch.AdamW, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))  # One shard is empty.
    if way == "fsdp":
        fully_shard(model, mesh=MESH)
    elif way != "alone":
        model = nn.parallel.DistributedDataParallel(model)
    if way == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), kind, **OPTIONS | options)
    return model, kind(model.parameters(), **OPTIONS | options)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(way, model, optimizer, steps):
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(x if way == "alone" else x[RANK::2]) - 3).square().mean().backward()
        if step == 1:  # When sharded, only one rank sees this.
            grad = next(model.parameters()).grad
            if way != "fsdp" or RANK == 0:
                (grad.to_local() if way == "fsdp" else grad)[0, 0] = torch.inf
        optimizer.step()
    return [whole(p).detach().clone() for p in model.parameters()]


def resume(way, model, optimizer):
    twin, resumed = make(way)
    if way == "zero":
        optimizer.consolidate_state_dict()
        saved = [copy.deepcopy(optimizer.state_dict()) if RANK == 0 else None]
        dist.broadcast_object_list(saved)
        twin.load_state_dict(model.state_dict())
        resumed.load_state_dict(saved[0])
    else:
        keys, folder = ("model_state_dict", "optim_state_dict"), f"{FOLDER}/{way}"
        dcp.save(
            dict(zip(keys, get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
        )
        state = dict(zip(keys, get_state_dict(twin, resumed), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(twin, resumed, **state)
    return twin, resumed


wanted = train("alone", *make("alone"), range(8))
for way in ("ddp", "zero", "fsdp"):
    train(way, *(first := make(way)), range(4))
    second = resume(way, *first)
    got = train(way, *first, range(4, 8))
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(train(way, *second, range(4, 8)), got, rtol=0, atol=0)
    print(way, "matches")

lamb = [train(way, *make(way, clopt.torch.LAMB), range(4)) for way in ("alone", "zero")]
torch.testing.assert_close(*lamb)
with pytest.raises(ValueError, match="whole tensor"):
    make("fsdp", clopt.torch.LAMB)
with pytest.raises(ValueError, match="block scales"):
    make("fsdp", state_dtype="int8")
with pytest.raises(ValueError, match="sharded alike"):
    clopt.torch.SGD([*make("fsdp")[0].parameters(), torch.ones(1, requires_grad=True)], **OPTIONS)

narrow = fully_shard(nn.Linear(4, 7).bfloat16(), mesh=MESH)
optimizer = clopt.torch.AdamW(narrow.parameters())
narrow(torch.ones(4).bfloat16()).sum().backward()
optimizer.step()
saved = copy.deepcopy(optimizer.state_dict())
gathered = saved["state"][0]["p_residual"].full_tensor().view(torch.int16)
optimizer.load_state_dict(saved)
assert gathered.any()
assert optimizer.state[narrow.weight]["p_residual"].full_tensor().view(torch.int16).equal(gathered)
dist.destroy_process_group()
