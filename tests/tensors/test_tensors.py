"""Wherever and however tensors lie in memory, a step gives the same answer."""

import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import Array
from support import DTYPES, bits, device, host, joined, normal, queue_in_another_context

import clopt


@pytest.mark.core
@pytest.mark.parametrize("dtype", DTYPES)
def test_vector_body_and_tail(shape, dtype):
    sizes = [7, 8, 9, 16, 17, 33, 64, 65, 2048, 16384 + 5]
    params, grads = ([device(np.ones(n), dtype) for n in sizes] for _ in range(2))
    clopt.SGD(params, 0.5).step(grads)
    assert (joined(params) == 0.5).all()


@pytest.mark.core
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("count", [33, 5000])
def test_offsets_leave_neighbours_alone(shape, dtype, count):
    weights, grads = device(np.ones(count + 31), dtype), device(np.ones(count + 31), dtype)
    clopt.SGD([weights[1 : count + 1]], 0.5).step([grads[3 : count + 3]])
    np.testing.assert_array_equal(host(weights), np.r_[1, np.full(count, 0.5), np.ones(30)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_are_converted_as_they_are_read(shape, dtype):
    (p,), (g,) = normal([3000]), normal([3000], 1, dtype)
    clopt.SGD([weight := device(p)], 0.5).step([device(g, dtype)])
    np.testing.assert_array_equal(weight.get(), p - np.float32(0.5) * g.astype(np.float32))


@pytest.mark.core
@pytest.mark.parametrize("place", [device, np.float32])
def test_empty_and_zero_dimensional_tensors(place):
    shapes = [1, 1, 0, (), (3, 0)]
    params = [np.ones(s, np.float32) if place is np.float32 else device(np.ones(s)) for s in shapes]
    optimizer = clopt.Adam(params, 0.1)
    optimizer.step([place(np.ones(s)) for s in shapes])
    np.testing.assert_allclose(joined(params), [0.9] * 3, rtol=1e-6)
    only_empty = clopt.Adafactor(params[2::2], max_grad_norm=1)
    assert only_empty.step([place(np.ones(s)) for s in shapes[2::2]]).grad_norm == 0


VIEWS = {
    "transposed": lambda g: np.ascontiguousarray(g.T).T,
    "gaps": lambda g: np.repeat(g, 2, axis=1)[:, ::2],
    "reversed": lambda g: np.ascontiguousarray(g[::-1])[::-1],
    "broadcast": lambda g: np.broadcast_to(g[:1], g.shape),
}


def device_view(view):
    """A device array with the very strides of a NumPy view."""
    base = view if view.base is None else view.base
    while base.base is not None:
        base = base.base
    offset = view.ctypes.data - base.ctypes.data
    whole = clopt.to_device(base.ravel("K"))
    return Array(
        whole.queue, view.shape, view.dtype, data=whole.data, offset=offset, strides=view.strides
    )


@pytest.mark.core
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("place", [device_view, lambda view: view], ids=["device", "host"])
def test_a_gradient_may_have_any_layout(shape, view, place):
    p, g = normal([(70, 33)] * 2)
    g = VIEWS[view](g)
    clopt.SGD([weight := place(p.copy())], 1.0).step([place(g)])
    np.testing.assert_array_equal(host(weight), p - g)


@pytest.mark.parametrize("view", ["transposed", "reversed"])
@pytest.mark.parametrize("place", [device_view, lambda view: view], ids=["device", "host"])
def test_a_weight_may_have_any_dense_layout(view, place):
    p, g = normal([(70, 33)] * 2)
    optimizer = clopt.SGD([weight := place(VIEWS[view](p.copy()))], 1.0, momentum=0.5)
    optimizer.step([place(g)])
    np.testing.assert_array_equal(host(weight), p - g)
    np.testing.assert_array_equal(optimizer.state_dict()["state"][0]["momentum_buffer"], g)


@pytest.mark.core
def test_numpy_arrays_are_current_before_and_after(host_memory):
    flat = np.ones(40001, np.float32)
    params, grads = [flat[1:20000], flat[20000:]], [np.ones(19999, "f"), np.ones(20001, "f")]
    optimizer = clopt.SGD(params, 0.5)
    optimizer.step(grads)
    np.testing.assert_array_equal(flat, np.r_[1, np.full(40000, 0.5)])
    flat[:], grads[0][:], grads[1][:] = 4, 2, 2
    optimizer.step(grads, zero_grads=True)
    np.testing.assert_array_equal(flat, np.r_[4, np.full(40000, 3)])
    assert not joined(grads).any()


def test_numpy_gradients_may_overlap_or_be_unaligned(host_memory):
    flat = np.arange(12, dtype=np.float32)
    unaligned = np.frombuffer(b"\0" + flat[:8].tobytes(), np.float32, offset=1)
    params = [np.zeros(8, np.float32) for _ in range(4)]
    clopt.SGD(params, 1.0).step(grads := [flat[:8], flat[4:], flat[:8], unaligned])
    np.testing.assert_array_equal(joined(params), -joined(grads))


def test_host_and_device_arrays_mix(host_memory):
    params = [device([1, 1]), np.ones(2, np.float32)]
    clopt.SGD(params, 0.5).step([np.ones(2, np.float32), device([1, 1])])
    assert (joined(params) == 0.5).all()


def test_a_users_own_context_and_sub_buffers():
    queue = queue_in_another_context()
    whole = cl.array.to_device(queue, np.ones(4096, np.float32))
    halves = [Array(queue, 2048, "float32", data=whole.data[k : k + 8192]) for k in (0, 8192)]
    clopt.SGD(halves[1:], 0.5).step(halves[:1])
    np.testing.assert_array_equal(whole.get(), np.repeat([1, 0.5], 2048))
    with pytest.raises(ValueError, match="overlap"):
        clopt.SGD([whole, halves[1]])


def test_fresh_gradients_and_changed_sharing():
    params = [device([0, 0]) for _ in range(3)]
    optimizer, total = clopt.SGD(params, 1.0), np.zeros(3)
    for step in range(12):
        values = [step, step, 2 * step] if step % 3 else [step, 2 * step, 2 * step]
        distinct = {value: device([value, value]) for value in values}
        optimizer.step([distinct[value] for value in values])
        total -= values
    np.testing.assert_array_equal(joined(params), np.repeat(total, 2))


def test_to_device_keeps_the_structure_and_packs():
    arrays = {
        "a": np.arange(6).reshape(2, 3).T,
        "b": None,
        "c": np.ones(3, "bfloat16"),
        "d": np.ones(0),
    }
    copies = clopt.to_device(arrays)
    assert list(copies) == list(arrays)
    assert copies["b"] is None
    assert copies["a"].base_data == copies["c"].base_data
    assert copies["c"].offset % 128 == 0
    for name in "acd":
        np.testing.assert_array_equal(copies[name].get(), arrays[name], strict=True)
    zeros = clopt.zeros_like((copies["a"], copies["c"]), np.float16)
    assert [(z.shape, z.dtype, z.get().any()) for z in zeros] == [
        ((3, 2), "f2", 0),
        ((3,), "f2", 0),
    ]
    assert zeros[0].flags.f_contiguous
    assert bits(clopt.to_device(copies["a"][1:])) == bits(arrays["a"][1:])


@pytest.mark.slow
def test_more_elements_than_32_bits_can_count():
    count, queue = 2**31 + 1, clopt.default_queue()
    if queue.device.max_mem_alloc_size < 2 * count or queue.device.global_mem_size < 8 * count:
        pytest.skip("the device is too small")
    p, g = clopt.zeros_like([np.broadcast_to(np.float16(0), count)] * 2)
    for array in (p, g):  # NVIDIA's driver faults when asked to fill this much with float16.
        clopt.accumulate(
            array, Array(queue, count, "f2", data=device([1], "f2").data, strides=(0,))
        )
    clopt.SGD([p], 0.5, master_bits=16).step([g])
    assert [p[k : k + 1].get() for k in (0, count // 2, count - 1)] == [0.5] * 3
    assert float(clopt.grad_norm(p, 1)) == pytest.approx(count / 2, rel=1e-6)
    assert float(clopt.grad_norm(g)) == pytest.approx(46340.95, rel=1e-6)


@pytest.mark.parametrize("place", [device, np.float32], ids=["device", "host"])
def test_fresh_gradients_that_only_look_alike_are_still_checked(place):
    flat = place(np.zeros(8))
    optimizer = clopt.SGD([flat[:4], flat[4:]], 1.0)
    for k in (1, 2, 3):
        optimizer.step([place(np.full(4, k)), place(np.full(4, -k))])
    np.testing.assert_array_equal(host(flat), np.repeat([-6, 6], 4))
    with pytest.raises(ValueError, match="overlap"):
        optimizer.step([place(np.ones(4)), flat[:4]])
    clopt.scale_grads([place(np.ones(4)), place(np.ones(4))], 2)
    with pytest.raises(ValueError, match="overlap"):
        clopt.scale_grads([twice := place(np.ones(4)), twice], 2)


def test_a_numpy_array_that_is_changed_in_place_is_checked_again():
    grad = np.ones(4, np.float32)
    clopt.scale_grads(grad, 2)
    grad.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        clopt.scale_grads(grad, 2)


class Foreign:
    """Another library's array. Each view of it is a new copy, which nobody else keeps."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, np.float32 if isinstance(self.values[0], float) else np.int32)


def test_nested_mappings_and_another_librarys_arrays():
    params = clopt.to_device({"params": {"dense": {"w": Foreign([0.0] * 2), "b": np.ones(1)[:0]}}})
    optimizer, grad = clopt.SGD(params, 1.0), Foreign([1.0, 2.0])
    for _ in range(2):
        optimizer.step({"params": {"dense": {"w": grad}}})
        grad.values = [10.0, 20.0]
    optimizer.step({"params": None})
    optimizer.step({"params.dense.w": memoryview(np.float32(grad.values))})
    weight = params["params"]["dense"]["w"]
    assert optimizer.param_groups[0]["param_names"] == ["params.dense.w", "params.dense.b"]
    assert weight.get().tolist() == [-21, -42]
    clopt.accumulate(totals := clopt.zeros_like(params), {"params": {"dense": {"w": grad}}})
    assert clopt.grad_norm(totals, 1) == clopt.grad_norm(Foreign([30.0])) == 30
    assert clopt.cross_entropy(weight.reshape(1, 2), Foreign([1])) == pytest.approx(21)
    assert clopt.l1_loss(weight, Foreign([-21.0, -40.0])) == 1
    with pytest.raises(ValueError, match=r"two tensors are named 'a\.b'"):
        clopt.SGD({"a.b": weight, "a": {"b": weight}})
    with pytest.raises(TypeError, match="is a Foreign"):
        clopt.SGD([grad])
