"""Train a Llama of 8B parameters on a card of 22 GiB, with only its bfloat16 weights there.

It has random weights and tokens, and first takes some iterations with no optimizer, to compare.
"""

import argparse
import os
import resource
import time

import torch
import transformers

import clopt.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cap", type=float, default=22, help="GiB of the card, for the whole process")
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--steps", type=int, default=6, help="the first two are not timed")
arguments = parser.parse_args()
GIB = 2**30

# With so little room, the allocator's usual segments would leave too many gaps.
os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
free, total = torch.cuda.mem_get_info()
drivers = total - free + GIB // 4  # Libraries load more of their kernels later.
torch.cuda.set_per_process_memory_fraction(min((arguments.cap * GIB - drivers) / total, 1.0))

config = transformers.LlamaConfig(
    vocab_size=128256,
    intermediate_size=14336,
    num_hidden_layers=arguments.layers,
    num_key_value_heads=8,
    use_cache=False,
)
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (4, 2048))
model.gradient_checkpointing_enable({"use_reentrant": False})
clopt.torch.fuse_loss(model.train())


def train(title, step):
    losses = []
    for k in range(arguments.steps):
        if k == 2:
            torch.cuda.synchronize()
            start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        step()
        model.zero_grad()
        losses.append(loss.detach())
    torch.cuda.synchronize()
    speed = (arguments.steps - 2) * tokens.numel() / (time.perf_counter() - start)
    print(f"{title}: {speed:.0f} tokens a second; losses", *(f"{x:.3f}" for x in losses))
    print(f"  peak of tensors {torch.cuda.max_memory_allocated() / GIB:.2f} GiB", end="; ")
    print(f"the whole process now {(total - torch.cuda.mem_get_info()[0]) / GIB:.2f} GiB")


def drop_gradient(param):
    param.grad = None


hooks = [param.register_post_accumulate_grad_hook(drop_gradient) for param in model.parameters()]
train("no optimizer", lambda: None)
for hook in hooks:
    hook.remove()
torch.cuda.empty_cache()  # The compiler borrows some of the card.

optimizer = clopt.torch.AdamW(
    model.parameters(),
    1e-5,
    master_bits=24,
    state_dtype="int8",
    gradient_release=True,
    offload=True,
)
train("offloaded", optimizer.step)
host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(f"host: {optimizer.state_nbytes / GIB:.1f} GiB pinned; the process's peak {host:.1f} GiB")
