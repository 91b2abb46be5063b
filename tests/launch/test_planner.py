"""Whatever the tensors and the limits, every element is touched once, and no neighbour."""

from collections import Counter

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyopencl.array import Array
from support import device

import clopt
from clopt._devices.opencl import device_of
from clopt._devices.profile import Shape
from clopt._dtypes import FLOAT32
from clopt._launch import planner
from clopt._launch.kernel import SLOT_BITS, Kernel, Operand
from clopt._tensors import arena
from clopt._tensors.layout import dense_strides
from clopt._tensors.view import View


@given(
    tensors=st.lists(
        st.tuples(st.integers(0, 700), st.integers(0, 5), st.integers(0, 2)), max_size=30
    ),
    chunk=st.sampled_from([1, 16, 64]),
    piece=st.sampled_from([64, 256, 4096]),
    slots=st.integers(0, 4),  # With none, it goes by address.
    max_pieces=st.integers(1, 40),
    itemsize=st.sampled_from([1, 2, 8]),
)
def test_tables_cover_each_element_once_within_the_limits(
    tensors, chunk, piece, slots, max_pieces, itemsize
):
    operands = (Operand("a", "", itemsize=itemsize), Operand("b", "", itemsize=4))
    kernel = Kernel("", "", FLOAT32, Shape(1, 4), chunk, operands)
    jobs, wanted, touched = [], Counter(), Counter()
    for k, (count, a, b) in enumerate(tensors):
        base = 2**33 * k + 8
        jobs.append(planner.Job(count, {"a": View((a,), base), "b": View((b,), base)}, {}))
        wanted.update((a, base + i * itemsize, b, base + 4 * i) for i in range(count))
    for table in planner.tables(kernel, [slots, 1], jobs, piece, max_pieces):
        first, second = map(list, table.buffers)
        assert len(first) <= slots
        assert len(second) == 1
        words, before = table.words(), touched.total()
        starts = words.view(np.uint32)[: table.groups]
        for group, start in enumerate(starts):
            first_group, _, units, *places = words[start : start + 5].tolist()
            (a, a_slot), (b, b_slot) = (divmod(place, 2**SLOT_BITS) for place in places)
            own = (group - first_group) * chunk
            for i in range(own, min(own + chunk, units)):
                at_a = first[a_slot] if slots else a_slot, a + i * itemsize
                touched[*at_a, second[b_slot], b + 4 * i] += 1
        assert 0 < touched.total() - before <= piece
        assert len(set(starts)) <= max_pieces
    assert touched == wanted


@given(st.lists(st.integers(0, 3000)), st.sampled_from([1024, 4096]))
def test_arenas_are_aligned_apart_and_within_the_largest_buffer(sizes, limit):
    buffers = []

    def allocate(nbytes):
        buffers.append(np.zeros(nbytes, int))
        return len(buffers) - 1

    for size, view in zip(sizes, arena.pack(sizes, allocate, limit, span=512), strict=True):
        assert view.offset % 128 == 0
        for byte in range(size):
            buffer, offset = view.at(byte)
            buffers[buffer][offset] += 1
    assert all(buffer.size <= limit and buffer.max() == 1 for buffer in buffers)
    assert sum(buffer.sum() for buffer in buffers) == sum(sizes)


@st.composite
def views(draw, shape):
    """Which of three buffers a tensor is in, after what gap, and in what order its axes lie."""
    return (
        draw(st.integers(0, 2)),
        draw(st.integers(0, 9)),
        tuple(draw(st.permutations(range(len(shape))))),
    )


@st.composite
def models(draw):
    lengths = st.one_of(st.integers(0, 9), st.sampled_from([16, 33]))
    shapes = draw(st.lists(st.lists(lengths, max_size=3).map(tuple), min_size=1, max_size=7))
    return [(shape, draw(views(shape)), draw(views(shape))) for shape in shapes]


def lay_out(model, role, dtype, on_host, fill):
    """Views for the device to use, the buffers beneath them, and twins of both in NumPy."""
    ends, spots = [1, 1, 1], []
    for entry in model:
        buffer, gap, order = entry[role]
        spots.append(
            (buffer, ends[buffer] + gap, entry[0], dense_strides(entry[0], order, dtype.itemsize))
        )
        ends[buffer] += gap + int(np.prod(entry[0]))
    twins = [fill(end + 3).astype(dtype) for end in ends]
    buffers = [twin.copy() if on_host else device(twin, dtype) for twin in twins]

    def view(whole, start, shape, strides):
        if isinstance(whole, np.ndarray):
            return np.ndarray(shape, dtype, whole, start * dtype.itemsize, strides)
        return Array(
            whole.queue,
            shape,
            dtype,
            data=whole.data,
            offset=start * dtype.itemsize,
            strides=strides,
        )

    return (
        *([view(wholes[k], *rest) for k, *rest in spots] for wholes in (buffers, twins)),
        buffers,
        twins,
    )


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    model=models(),
    dtypes=st.sampled_from([("float32", "float16"), ("float16", "float32")]),
    on_host=st.booleans(),
)
def test_kernels_touch_each_element_once_and_no_neighbour(shape, impose, model, dtypes, on_host):
    serial = device_of(shape).profile.serial
    limits = {"max_buffer": 2048} if on_host else {}
    impose(serial=serial, slots=2, group=4, serial_chunk=64, uses_host_memory=False, **limits)
    params, wanted, buffers, twins = lay_out(model, 1, np.dtype(dtypes[0]), on_host, np.zeros)
    grads, values, _, _ = lay_out(
        model, 2, np.dtype(dtypes[1]), on_host, lambda n: np.arange(n) % 251 + 1
    )
    optimizer = clopt.SGD(params, 1.0, momentum=1.0)
    for _ in range(2):
        optimizer.step(grads)
    for twin, value in zip(wanted, values, strict=True):
        twin[...] = -3 * value
    for buffer, twin in zip(buffers, twins, strict=True):
        np.testing.assert_array_equal(buffer if on_host else buffer.get(), twin)
