"""A small GPT, trained with autograd wholly on an OpenCL device: DEV=CL python tinygrad_gpt.py"""

import argparse
import statistics
import time
from functools import partial

import corpus
import numpy as np
from tinygrad import Context, Tensor, TinyJit, nn

import clopt.tinygrad


def muon(params, lr, **options):
    """The blocks' matrices are orthogonalized. With this scale, AdamW's rates suit them too."""
    ends = [*params[:2], *params[-2:]]  # the embeddings and the output layer
    groups = [{"params": ends, "use_muon": False}, {"params": params[2:-2]}]
    return clopt.tinygrad.Muon(
        groups, lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw", **options
    )


OPTIMIZERS = {
    "tinygrad": nn.optim.AdamW,
    "clopt": clopt.tinygrad.AdamW,
    "muon": muon,
    "muon-int8": partial(muon, state_dtype="int8"),
}


class Block:
    def __init__(self, width):
        self.norms = [nn.LayerNorm(width), nn.LayerNorm(width)]
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x):
        heads = self.qkv(self.norms[0](x)).reshape(*x.shape[:2], 3, -1, 32).permute(2, 0, 3, 1, 4)
        attended = heads[0].scaled_dot_product_attention(heads[1], heads[2], is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(x.shape))
        return x + self.down(self.up(self.norms[1](x)).gelu())


class GPT:
    def __init__(self, width, layers, context):
        self.tokens, self.positions = nn.Embedding(256, width), Tensor.randn(context, width) * 0.02
        self.layers = [
            *(Block(width) for _ in range(layers)),
            nn.LayerNorm(width),
            nn.Linear(width, 256),
        ]

    def __call__(self, windows):
        logits = (self.tokens(windows[:, :-1]) + self.positions).sequential(self.layers)
        return logits.sparse_categorical_crossentropy(windows[:, 1:])


def train(name, steps, lr, width, layers, context=32):
    Tensor.manual_seed(0)
    model = GPT(width, layers, context)
    params = nn.state.get_parameters(model)
    Tensor.realize(*params)
    optimizer = OPTIMIZERS[name](params, lr)

    @TinyJit
    @Context(TRAINING=1)
    def iteration(windows):
        optimizer.zero_grad()
        loss = model(windows).backward()
        return loss.realize(*optimizer.schedule_step())

    (training, held_out), rng = corpus.split(corpus.read(), context + 1), np.random.default_rng(0)
    losses, times = [], []
    for _ in range(steps):
        windows, start = (
            Tensor(corpus.batch(training, 8, rng).astype(np.int32)).realize(),
            time.perf_counter(),
        )
        losses.append(iteration(windows).item())
        times.append(time.perf_counter() - start)
    curve = " ".join(f"{loss:.3f}" for loss in losses[:: max(steps // 8, 1)])
    print(
        f"{name:8} loss {curve}; {1e3 * statistics.median(times):.1f} ms an iteration", flush=True
    )
    if arguments.held_out:
        windows = corpus.batch(held_out, 1024, np.random.default_rng(0)).astype(np.int32)
        print(f"{'':8} held out: {model(Tensor(windows)).item():.3f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "optimizers", nargs="*", default=["tinygrad", "clopt"], help=", ".join(OPTIMIZERS)
)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--held-out", action="store_true", help="evaluate at the end")
parser.add_argument("--width", type=int, default=64, help="a multiple of 32")
parser.add_argument("--layers", type=int, default=2)
arguments = parser.parse_args()
for name in arguments.optimizers:
    train(name, arguments.steps, arguments.lr, arguments.width, arguments.layers)
