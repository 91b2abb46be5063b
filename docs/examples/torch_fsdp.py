"""Train a small GPT with FSDP2 and Muon. A later run resumes, on any number of ranks:

torchrun --nproc-per-node 2 torch_fsdp.py checkpoint
torchrun --nproc-per-node 3 torch_fsdp.py checkpoint
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_gpt import GPT, batches, iteration

import clopt.torch

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path, help="for the checkpoints")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
arguments = parser.parse_args()

if arguments.device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
# With gloo beside NCCL, the ranks can agree to take a step without waiting for their cards.
dist.init_process_group("cpu:gloo,cuda:nccl" if arguments.device == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh(arguments.device, (ranks,))

torch.manual_seed(0)
model = GPT()
for module in [*model.blocks, model]:
    fully_shard(module, mesh=mesh)
optimizer = clopt.torch.Muon(
    clopt.torch.muon_groups(model, model.head),
    lr=3e-3,
    adjust_lr_fn="match_rms_adamw",
    state_dtype="int8",
    max_grad_norm=1.0,
)


def checkpoint():
    weights, state = get_state_dict(model, optimizer)
    return {"model_state_dict": weights, "optim_state_dict": state}


# A checkpoint is complete once it has its metadata.
if complete := sorted(arguments.folder.glob("step-*/.metadata")):
    dcp.load(saved := checkpoint(), checkpoint_id=complete[-1].parent)
    set_state_dict(model, optimizer, **saved)

first = optimizer.steps
data = batches(model.context, 24 // ranks or 1, seed=(first, rank))
for step in range(first, first + arguments.steps):
    loss = iteration(model, optimizer, next(data))
    if rank == 0 and (step - first) % max(arguments.steps // 5, 1) == 0:
        print(f"step {step} on {ranks} ranks: loss {loss:.3f}")
dcp.save(checkpoint(), checkpoint_id=arguments.folder / f"step-{optimizer.steps:08}")
dist.destroy_process_group()
sys.stdout.flush()
os._exit(0)  # gloo's threads may abort the process if they free a tensor while Python shuts down.
