"""Fine-tune distilgpt2, from huggingface.co, in float32 or in a few bytes a parameter."""

import argparse
import resource
import statistics
import time

import corpus
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch_gpt import OPTIMIZERS
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, LENGTH = "distilbert/distilgpt2", 64


class Float32Products(TorchDispatchMode):
    """Multiplies 16-bit matrices in float32, and rounds the result, as 16-bit hardware does.

    On a CPU without such hardware, torch's own products take minutes for a step.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            return function(*(x.float() for x in args), **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})


def finetune(kind, dtype, steps, seed=0):
    """The held-out loss before and after, and the seconds of each `step()`."""
    text = corpus.read()[:100_000].decode(errors="ignore")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    torch.manual_seed(seed)
    held_out, training = rows[torch.randperm(len(rows))].tensor_split([16])
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)  # in eval mode: no dropout
    optimizer = kind(model.parameters(), 5e-5)

    @torch.no_grad()
    def evaluate():
        return statistics.mean(model(pair, labels=pair).loss.item() for pair in held_out.split(2))

    before, times = evaluate(), []
    for batch in training.split(2)[:steps]:
        loss = model(batch, labels=batch).loss
        (optimizer.scale_loss(loss) if dtype == torch.float16 else loss).backward()
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
        optimizer.zero_grad()
    return before, evaluate(), times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizer", choices=OPTIMIZERS)
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    dtype = torch.bfloat16 if arguments.optimizer.endswith("-byte") else torch.float32
    before, after, times = finetune(OPTIMIZERS[arguments.optimizer], dtype, arguments.steps)
    print(
        f"held-out loss {before:.3f} to {after:.3f};",
        f"{1e3 * statistics.median(times):.0f} ms a step;",
        f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB",
    )


if __name__ == "__main__":
    main()
