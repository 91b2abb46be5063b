"""Distil a small GPT into one of half its width, which never sees a label."""

import argparse

import torch
from torch_gpt import GPT, batches, pretrained

import clopt.torch


@torch.no_grad()
def report(name, model):
    loss = model(next(batches(model.context, 256, held_out=True)))
    print(f"{name:18} held-out loss {loss:.3f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400)
steps = parser.parse_args().steps

teacher, student = pretrained(steps).requires_grad_(False), GPT(width=32, layers=1)
optimizer = clopt.torch.AdamW(student.parameters(), 1e-2)
data = batches(student.context, 16, seed=1)
report("student, before", student)
for _ in range(steps):
    windows = next(data)
    loss = clopt.torch.linear_distillation_loss(
        student.features(windows),
        student.head.weight,
        teacher.features(windows),
        teacher.head.weight,
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
report("student, after", student)
report("teacher", teacher)
