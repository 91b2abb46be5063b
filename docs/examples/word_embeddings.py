"""Train skip-gram word embeddings with torch's SparseAdam, and again with clopt's."""

import argparse
import re
import statistics
import time
from functools import partial

import corpus
import numpy as np
import torch
from torch import nn

import clopt.torch

OPTIMIZERS = {
    "torch": torch.optim.SparseAdam,
    "clopt": clopt.torch.SparseAdam,
    "clopt, int8": partial(clopt.torch.SparseAdam, state_dtype="int8"),
    "clopt, int4": partial(clopt.torch.SparseAdam, state_dtype="int4"),
}
WIDTH, WINDOW, NEGATIVES, BATCH = 64, 4, 5, 2048


class SkipGram(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.centres = nn.Embedding(words, WIDTH, sparse=True)
        self.contexts = nn.Embedding(words, WIDTH, sparse=True)
        nn.init.normal_(self.centres.weight, std=0.01)
        nn.init.zeros_(self.contexts.weight)

    def forward(self, centres, others):
        """The first of the others stood near the centre word, and the rest were drawn at random."""
        scores = (self.contexts(others) @ self.centres(centres)[..., None])[..., 0]
        signs = torch.where(torch.arange(1 + NEGATIVES, device=scores.device) == 0, 1, -1)
        return -nn.functional.logsigmoid(signs * scores).sum(1).mean()


def batches(tokens, size, device, held_out=False):
    """Every tenth stretch of 100 words is held out."""
    rng, places = np.random.default_rng(0), np.arange(WINDOW, len(tokens) - WINDOW)
    places = places[(places // 100 % 10 == 9) == held_out]
    chances = np.bincount(tokens) ** 0.75
    while True:
        at = rng.choice(places, size)
        near = at + rng.integers(1, WINDOW + 1, size) * rng.choice([-1, 1], size)
        noise = rng.choice(len(chances), (size, NEGATIVES), p=chances / chances.sum())
        others = np.column_stack([tokens[near], noise])
        yield torch.from_numpy(tokens[at]).to(device), torch.from_numpy(others).to(device)


def timed_step(optimizer, device):
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    optimizer.step()
    wait()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="default: the language reference of Python")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    text = corpus.read(arguments.file).decode().lower()
    words, tokens = np.unique(re.findall(r"\w+", text), return_inverse=True)
    print(f"{len(tokens)} words, of which {len(words)} differ")
    torch.sparse.check_sparse_tensor_invariants.disable()  # Otherwise torch's optimizer warns.
    for name, make in OPTIMIZERS.items():
        torch.manual_seed(0)
        model = SkipGram(len(words)).to(arguments.device)
        optimizer, times = make(model.parameters(), lr=3e-3), []
        data = batches(tokens, BATCH, arguments.device)
        for _ in range(arguments.steps):
            optimizer.zero_grad()
            model(*next(data)).backward()
            times.append(timed_step(optimizer, arguments.device))
        with torch.no_grad():
            loss = model(*next(batches(tokens, 50_000, arguments.device, held_out=True)))
        state = [value for entry in optimizer.state.values() for value in entry.values()]
        size = sum(value.nbytes for value in state if isinstance(value, torch.Tensor))
        print(
            f"{name:12} held-out loss {loss:.4f}, {1e3 * statistics.median(times):.2f} ms a step, "
            f"{size / 2**20:.2f} MiB of state"
        )


if __name__ == "__main__":
    main()
