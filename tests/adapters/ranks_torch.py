"""Run by test_many_machines.py on each rank. Each way of sharing out work matches one process."""

import copy
import os
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from streams import OnTheCpu
from support import can_offload
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import clopt.torch
from clopt.torch._sharding.groups import Group

FOLDER, DEVICE, BACKEND, *WAYS = sys.argv[1:]
if DEVICE == "cuda":
    torch.cuda.set_device(0)
dist.init_process_group(BACKEND)
RANK, RANKS = dist.get_rank(), dist.get_world_size()
MESH = init_device_mesh(DEVICE, (RANKS,))
OPTIONS = {"lr": clopt.schedules.cosine(0.05, 10), "max_grad_norm": 0.5}


def make(way, kind=clopt.torch.AdamW, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))  # One shard is empty.
    model.to(DEVICE)
    if way == "fsdp":
        fully_shard(model, mesh=MESH)
    elif way == "fsdp-own-groups":  # As with no mesh, on a card, when the default group is gloo's.
        for module in (model[0], model):
            # Without a name it would equal MESH, and torch's caches would put that in its place.
            own = DeviceMesh.from_group(dist.new_group(), DEVICE, mesh_dim_names=("own",))
            fully_shard(module, mesh=own)
    elif way.startswith("fsdp1"):
        original = way == "fsdp1-original"
        model = FullyShardedDataParallel(
            model, device_id=torch.device(DEVICE), use_orig_params=original
        )
        options = {"process_group": model.process_group} | options
    elif way != "alone":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=way == "ddp")
    if way.startswith("zero"):
        options["parameters_as_bucket_view"] = way == "zero-views"
        return model, ZeroRedundancyOptimizer(model.parameters(), kind, **OPTIONS | options)
    return model, kind(model.parameters(), **OPTIONS | options)


def gathered(tensor):
    """By way of the host: with gloo, `full_tensor` crashes on a CUDA tensor."""
    if not hasattr(tensor, "to_local"):
        return tensor.detach().cpu().clone()
    dist.all_gather_object(shards := [None] * RANKS, tensor.detach().to_local().cpu())
    return torch.cat(shards)


def whole(model):
    fsdp1 = isinstance(model, FullyShardedDataParallel)
    with model.summon_full_params(model) if fsdp1 else nullcontext():
        return list(map(gathered, model.parameters()))


def train(way, model, optimizer, steps):
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).to(DEVICE)
        optimizer.zero_grad()
        (model(x if way == "alone" else x[RANK::RANKS]) - 3).square().mean().backward()
        if step == 1 and (RANK == 0 or not way.startswith("fsdp")):  # Only one shard has this.
            grad = next(model.parameters()).grad
            (grad.to_local() if way == "fsdp" else grad).view(-1)[0] = torch.inf
        optimizer.step()
    return whole(model)


def resume(way, model, optimizer):
    twin, resumed = make(way)
    if way.startswith("zero"):
        optimizer.consolidate_state_dict()
        saved = [copy.deepcopy(optimizer.state_dict()) if RANK == 0 else None]
        assert RANK or '"steps": 3' in saved[0]["param_groups"][0]["clopt"]
        dist.broadcast_object_list(saved)
        twin.load_state_dict(model.state_dict())
        resumed.load_state_dict(saved[0])
    elif way.startswith("fsdp1"):
        saved = copy.deepcopy(model.optim_state_dict(model, optimizer))
        dist.broadcast_object_list(saved := [saved])
        twin.load_state_dict(model.state_dict())
        resumed.load_state_dict(twin.optim_state_dict_to_load(twin, resumed, saved[0]))
    else:
        keys, folder = ("model_state_dict", "optim_state_dict"), f"{FOLDER}/{way}"
        dcp.save(
            dict(zip(keys, get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
        )
        state = dict(zip(keys, get_state_dict(twin, resumed), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(twin, resumed, **state)
    return twin, resumed


def own_shares():
    """Each rank has weights of its own, and only `process_group` says so."""
    p = torch.zeros(1, device=DEVICE)
    optimizer = clopt.torch.SGD([p], 1.0, max_grad_norm=1, process_group=dist.group.WORLD)
    copied, optimizer = copy.deepcopy((p, optimizer))
    copied.grad = all_reduce(torch.full_like(p, 3), "max", dist.group.WORLD)
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(3 * RANKS**0.5)
    assert copied.item() == pytest.approx(-(RANKS**-0.5), rel=1e-5)
    if BACKEND == "nccl":
        torch.cuda._sleep(2**32)
        (earlier := torch.cuda.Event()).record()
        optimizer.step()
        assert not earlier.query()


def whole_tensors_in_zero():
    lamb = [train(way, *make(way, clopt.torch.LAMB), range(4)) for way in ("alone", "zero")]
    torch.testing.assert_close(*lamb)


def sums_and_matrices():
    """Prodigy's sums are over all ranks. Muon needs whole tensors."""
    for kind, ways, options in (
        (clopt.torch.Prodigy, WAYS, {"lr": 1.0, "d0": 1e-2}),
        (clopt.torch.Prodigy, WAYS, {"lr": 1.0, "d0": 1e-2, "max_grad_norm": None}),
        (clopt.torch.Muon, ["ddp", "zero"], {}),
    ):
        steps = range(0 if "max_grad_norm" not in options else 2, 7)
        alone = train("alone", *make("alone", kind, **options), steps)
        for way in ways:
            got = train(way, *make(way, kind, **options), steps)
            torch.testing.assert_close(got, alone, rtol=0, atol=1e-4 if options else 0.01)


def limits_of_shards():
    for way in ("fsdp1", "fsdp1-original"):
        with pytest.raises(ValueError, match=r"flattened by FSDP.*each matrix whole"):
            make(way, clopt.torch.Muon)
        with pytest.raises(ValueError, match="whole tensor"):
            make(way, clopt.torch.LAMB)
        with pytest.raises(ValueError, match="block scales"):
            make(way, state_dtype="int8")
    mixed = [*make("fsdp")[0].parameters(), torch.ones(1, device=DEVICE, requires_grad=True)]
    with pytest.raises(ValueError, match="sharded alike"):
        clopt.torch.SGD(mixed, **OPTIONS, process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="process_group=model"):
        make("fsdp1", process_group=None)
    if RANKS > 1:
        copies = init_device_mesh(DEVICE, (RANKS, 1), mesh_dim_names=("copies", "shards"))
        for model in (
            fully_shard(nn.Linear(2, 2).to(DEVICE), mesh=copies),
            *(
                FullyShardedDataParallel(
                    nn.Linear(2, 2),
                    sharding_strategy=ShardingStrategy.NO_SHARD,
                    device_id=torch.device(DEVICE),
                    use_orig_params=original,
                )
                for original in (False, True)
            ),
        ):
            with pytest.raises(ValueError, match="hold copies"):
                clopt.torch.SGD(model.parameters(), **OPTIONS, process_group=dist.group.WORLD)
    named = train("fsdp", *make("fsdp", process_group=dist.group.WORLD), range(8))
    torch.testing.assert_close(named, wanted)
    for kind in (clopt.torch.AdamW, clopt.torch.Muon):
        own, one = (train("fsdp", *make(w, kind), range(4)) for w in ("fsdp-own-groups", "fsdp"))
        torch.testing.assert_close(own, one)
        assert roll_calls("fsdp-own-groups", kind) == roll_calls("fsdp", kind)


def roll_calls(way, kind):
    with mock.patch.object(Group, "greatest", autospec=True, side_effect=Group.greatest) as asked:
        train("fsdp", *make(way, kind), range(2))
    assert asked.called == (RANKS > 1)
    return asked.call_count


def sharded_residuals():
    narrow = fully_shard(nn.Linear(4, 7).to(DEVICE, torch.bfloat16), mesh=MESH)
    optimizer = clopt.torch.AdamW(narrow.parameters())
    narrow(torch.ones(4).to(DEVICE, torch.bfloat16)).sum().backward()
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    gather = gathered if (DEVICE, BACKEND) == ("cuda", "gloo") else DTensor.full_tensor
    before = gather(saved["state"][0]["p_residual"]).view(torch.int16)
    optimizer.load_state_dict(saved)
    assert before.any()
    assert gather(optimizer.state[narrow.weight]["p_residual"]).view(torch.int16).equal(before)


def check(way):
    train(way, *(first := make(way)), range(4))
    second = resume(way, *first)
    got = train(way, *first, range(4, 8))
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(train(way, *second, range(4, 8)), got, rtol=0, atol=0)
    print(way, "matches", flush=True)


wanted = train("alone", *make("alone"), range(8))
for way in WAYS:
    check(way)
with pytest.MonkeyPatch.context() as patch:
    if DEVICE == "cpu" and can_offload():
        OnTheCpu(patch, "cpu-shape")  # so that the state is pinned
    patch.setitem(OPTIONS, "offload", DEVICE == "cuda" or can_offload())
    check("fsdp")
if RANKS > 1:
    with pytest.raises(ValueError, match="before they are averaged"):
        make("ddp", max_grad_norm=None, gradient_release=True)
own_shares()
whole_tensors_in_zero()
sums_and_matrices()
if "fsdp" in WAYS:
    limits_of_shards()
    sharded_residuals()
dist.barrier()
os._exit(0)  # gloo's threads may abort the process if they free a tensor while Python shuts down.
