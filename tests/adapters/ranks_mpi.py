"""Run by test_many_machines.py on three ranks."""

import numpy as np
import pytest
from mpi4py.MPI import COMM_WORLD as comm
from support import bits, host, normal

import clopt
import clopt.mpi

clopt._mpi._BUCKET = 1000
SHAPES = {"float32": (40, 50), "bfloat16": (300,), "float16": (), "float64": (3, 2)}


def gradients(rank):
    return {dtype: normal([shape], rank, dtype)[0] for dtype, shape in SHAPES.items()}


own = gradients(comm.rank)
if comm.rank == 1:  # Neither order nor layout has to agree.
    own = {name: np.asarray(g, order="F") for name, g in reversed(own.items())}
for grads in (clopt.to_device(own), own):
    clopt.mpi.average_grads(grads | {"absent": None, "empty": np.zeros(0, "f")}, comm)
    for dtype, tolerance in zip(SHAPES, (1e-6, 8e-3, 1e-3, 1e-14), strict=True):
        mean = np.mean([host(gradients(rank)[dtype]) for rank in range(comm.size)], axis=0)
        np.testing.assert_allclose(host(grads[dtype]), mean, tolerance, tolerance)
        assert len(set(comm.allgather(bits(grads[dtype])))) == 1

grad = np.full(2, comm.rank, np.float32)
with pytest.raises(ValueError, match="differ"):
    clopt.mpi.average_grads([grad, None if comm.rank else grad.copy()], comm)
with pytest.raises((TypeError, ValueError)):
    clopt.mpi.average_grads([grad if comm.rank else grad.astype(int)], comm)
assert (grad == comm.rank).all()
print("averaged")
