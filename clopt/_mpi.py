"""Averaging gradients over ranks. MPI takes only flat host arrays of the usual floats."""

import hashlib
from collections.abc import Iterator, Mapping

from mpi4py import MPI

from clopt._devices.arrays import device_for
from clopt._devices.device import Device
from clopt._devices.driver import guard
from clopt._dtypes import arithmetic
from clopt._grads import over_pairs, scale_grads
from clopt._tensors.overlap import refuse_overlap
from clopt._tensors.tensor import Arrays, Tensor, describe, flatten, labels

_BUCKET = 2**23  # elements: large enough for a network's bandwidth, and small beside a model


def average_grads(grads: Arrays, comm: MPI.Intracomm) -> None:
    """Replace each gradient by its mean over the ranks of `comm`. All end on the same bits.

    Every rank passes the same structure, with None in the same places. If they differ, or one
    is bad, all raise, and nothing has changed. Sums are float32, or float64 for float64.
    """
    with guard:
        device, tensors = _agreed(grads, comm)
        for bucket in _buckets(tensors) if comm.size > 1 else ():
            _average(device, bucket, comm)


def _agreed(grads: Arrays, comm: MPI.Intracomm) -> tuple[Device, list[Tensor]]:
    keys, arrays = flatten(grads)
    entries = list(zip(labels("grads", keys), arrays, strict=True))
    if isinstance(grads, Mapping):
        entries.sort(key=lambda entry: entry[0])
    try:
        device = device_for(arrays)
        tensors = [describe(device, label, a, writes=True) for label, a in entries if a is not None]
        refuse_overlap(tensors, (), "list each gradient once")
    except (TypeError, ValueError):
        comm.allgather(None)  # The other ranks would wait for this one for ever.
        raise
    summary = repr([(t.label, t.layout.shape, t.layout.dtype.name) for t in tensors])
    digests = comm.allgather(hashlib.sha256(summary.encode()).digest())
    for rank, digest in enumerate(digests):
        if digest != digests[comm.rank]:
            raise ValueError(
                f"the gradients of rank {rank} differ from those of rank {comm.rank} in names, "
                "shapes or dtypes, or in which are None; pass zeros for one that a rank lacks"
            )
    return device, [tensor for tensor in tensors if tensor.layout.size]


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.layout.size > _BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.layout.size
    if bucket:
        yield bucket


def _average(device: Device, bucket: list[Tensor], comm: MPI.Intracomm) -> None:
    dtype = arithmetic(*(tensor.layout.dtype for tensor in bucket))
    flat = device.array(None, sum(tensor.layout.size for tensor in bucket), dtype)
    views, start = [], 0
    for tensor in bucket:  # In C order, whatever each rank's layout is.
        views.append(
            flat[start : (start := start + tensor.layout.size)].reshape(tensor.layout.shape)
        )
    grads, keys = [tensor.array for tensor in bucket], range(len(bucket))
    over_pairs("copy", keys, views, grads)
    scale_grads(flat, 1 / comm.size)  # First, since the sum could overflow.
    values = flat.get()
    # Allreduce may add in a different order on each rank.
    comm.Reduce(MPI.IN_PLACE if comm.rank == 0 else values, values if comm.rank == 0 else None)
    comm.Bcast(values)
    flat.set(values)
    over_pairs("copy", keys, grads, views)
