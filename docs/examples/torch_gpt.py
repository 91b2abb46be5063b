"""Train a small GPT with torch's AdamW, and again with one line changed."""

import argparse
import statistics
import time
from functools import partial

import corpus
import numpy as np
import torch
from torch import nn

import clopt.torch


def muon(params, lr, **options):
    """The blocks' matrices are orthogonalized. With this scale, AdamW's rates suit them too."""
    positions, tokens, *rest = params
    groups = [{"params": [positions, tokens], "use_muon": False}, {"params": rest}]
    return clopt.torch.Muon(groups, lr, 0.01, adjust_lr_fn="match_rms_adamw", **options)


FIVE_BYTES = {"master_bits": 16, "stochastic_rounding": True, "state_dtype": "int4"}
OPTIMIZERS = {
    "torch": partial(torch.optim.AdamW, fused=True),
    "clopt": clopt.torch.AdamW,
    "offload": partial(clopt.torch.AdamW, offload=True),
    "7-byte": partial(clopt.torch.AdamW, master_bits=24, state_dtype="int8"),
    "3-byte": partial(clopt.torch.AdamW, **FIVE_BYTES, gradient_release=True),
    "muon": muon,
    "muon-int8": partial(muon, state_dtype="int8"),
}


class GPT(nn.Module):
    def __init__(self, width=64, layers=2, context=32, vocabulary=256):
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width,
                max(width // 64, 1),
                4 * width,
                0.0,
                "gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = nn.init.normal_(self.tokens.weight, std=0.02)

    def features(self, windows):
        """The output layer's input, for each position that has a next token."""
        x = self.tokens(windows[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(self.context, x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.norm(x)

    def forward(self, windows):
        logits = self.head(self.features(windows))
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def batches(context, size, seed=0, held_out=False):
    windows, rng = corpus.split(corpus.read(), context + 1)[held_out], np.random.default_rng(seed)
    while True:
        yield torch.from_numpy(corpus.batch(windows, size, rng)).long()


def iteration(model, optimizer, windows):
    windows = windows.to(next(model.parameters()).device)
    with torch.autocast(windows.device.type, torch.bfloat16, enabled=windows.is_cuda):
        loss = model(windows)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def pretrained(steps, **size):
    """A small GPT that has learned the text, for other examples to start from."""
    torch.manual_seed(0)
    model = GPT(**size)
    optimizer, data = clopt.torch.AdamW(model.parameters(), 3e-3), batches(model.context, 16)
    for _ in range(steps):
        iteration(model, optimizer, next(data))
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "optimizers", nargs="*", default=["torch", "clopt"], help=", ".join(OPTIMIZERS)
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--gpt2", action="store_true", help="GPT-2's size, with 1024 tokens of context"
    )
    arguments = parser.parse_args()
    for name in arguments.optimizers:
        torch.manual_seed(0)
        with torch.device(arguments.device):
            model = GPT(768, 12, 1024, 50304) if arguments.gpt2 else GPT()
        model = model.bfloat16() if name.endswith("-byte") else model
        optimizer = OPTIMIZERS[name](model.parameters(), arguments.lr)
        data, losses, times = batches(model.context, 8), [], []
        for _ in range(arguments.steps):
            windows, start = next(data), time.perf_counter()
            losses.append(iteration(model, optimizer, windows))
            times.append(time.perf_counter() - start)
        curve = " ".join(f"{loss:.3f}" for loss in losses[:: max(arguments.steps // 8, 1)])
        print(f"{name:8} loss {curve}; {1e3 * statistics.median(times):.1f} ms an iteration")
        if arguments.device == "cuda":  # torch keeps what it needed at its peak.
            free, total = torch.cuda.mem_get_info()
            print(f"{'':8} {(total - free) / 2**20:.0f} MiB of the card in use")
        if not arguments.gpt2:
            with torch.no_grad():
                windows = next(batches(model.context, 1024, held_out=True)).to(arguments.device)
                print(f"{'':8} held out: {model(windows):.3f}")


if __name__ == "__main__":
    main()
