"""Data-parallel training: torchrun --nproc-per-node 2 torch_ddp.py"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from torch_gpt import GPT, batches, iteration

import clopt.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
steps = parser.parse_args().steps

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(GPT())
optimizer = clopt.torch.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)
data = batches(model.module.context, 8, seed=dist.get_rank())
for step in range(steps):
    loss = iteration(model, optimizer, next(data))
    if dist.get_rank() == 0 and step % max(steps // 5, 1) == 0:
        print(f"step {step}: loss {loss:.3f}, gradient norm {optimizer.last_step.grad_norm:.3f}")
dist.destroy_process_group()
sys.stdout.flush()
os._exit(0)  # gloo's threads may abort the process if they free a tensor while Python shuts down.
