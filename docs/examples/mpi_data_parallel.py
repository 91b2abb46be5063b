"""Data-parallel training of the demo's model: mpiexec -n 2 python mpi_data_parallel.py"""

import argparse
import hashlib

import corpus
import numpy as np
from byte_model import CONTEXT, ByteModel
from mpi4py.MPI import COMM_WORLD as comm

import clopt
import clopt.mpi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
steps = parser.parse_args().steps

training, held_out = corpus.split(corpus.read(), CONTEXT + 1)
model, rng = ByteModel(), np.random.default_rng(comm.rank)  # the same weights, other batches
optimizer = clopt.AdamW(model.params, 1e-2, max_grad_norm=1.0)
for _ in range(steps):
    windows = corpus.batch(training, 128, rng)
    logits = model.forward(windows[:, :-1])
    clopt.cross_entropy(logits, windows[:, -1].astype(np.int32), grad=logits)
    model.backward(logits)
    clopt.mpi.average_grads(model.grads, comm)
    optimizer.step(model.grads, zero_grads=True)

weights = b"".join(weight.get().tobytes() for weight in model.params.values())
digests = comm.gather(hashlib.sha256(weights).digest())
if comm.rank == 0:
    print(f"held-out loss {model.loss(corpus.batch(held_out, 4096, rng)):.3f}")
    print(f"{comm.size} ranks hold {len(set(digests))} version of the weights")
