"""Queues, events, threads, forks, interruptions and memory."""

import gc
import os
import signal
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from pyopencl import tools
from pyopencl.array import Array
from support import device, frozen, host, joined, python

import clopt
from clopt._devices import opencl


@contextmanager
def gate(context):
    """An event that stays unfinished inside the block. A call that waits for it fails the test."""
    event, opened = cl.UserEvent(context), threading.Lock()

    def open_once():
        if first := opened.acquire(blocking=False):
            event.set_status(cl.command_execution_status.COMPLETE)
        return first

    rescue = threading.Timer(20, open_once)
    rescue.start()
    try:
        yield event
    finally:
        rescue.cancel()
        in_time = open_once()
    assert in_time, "the host waited for the device"


def test_a_training_step_does_not_wait_for_the_device():
    queue = clopt.default_queue()
    p, g, targets = device([[0, 0]]), device([[0, 0]]), device([1], "int64")
    scaler = clopt.LossScaler()
    optimizer = clopt.AdamW([p], max_grad_norm=1, scaler=scaler)

    def iteration(step):
        loss = clopt.cross_entropy(p, targets, grad=g, scaler=scaler)
        clopt.clip_grad_norm(g, 1e9)
        optimizer.lr = 0.01 / step
        return loss, optimizer.step([g], zero_grads=True)

    loss, result = iteration(1)
    with gate(queue.context) as event:
        cl.enqueue_barrier(queue, wait_for=[event])
        later = [iteration(step) for step in range(2, 22)]
        assert (float(loss), result.skipped) == (pytest.approx(np.log(2)), False)
    assert float(later[-1][0]) < float(later[0][0]) < float(loss)


def test_a_schedule_waits_for_the_last_verdict_and_nothing_later():
    queue, grads = clopt.default_queue(), [device([1])]
    optimizer = clopt.SGD([p := device([0])], lambda k: k + 1, skip_nonfinite=True)
    optimizer.step(grads)
    with gate(queue.context) as event:
        cl.enqueue_barrier(queue, wait_for=[event])
        optimizer.step(grads)
    assert host(p) == -3


def test_events_of_other_queues_are_honoured_both_ways():
    other = cl.CommandQueue(clopt.default_queue().context)
    p, g, ones = device(np.ones(1000)), device(np.zeros(1000)), device(np.ones(1000))
    optimizer, copy = clopt.SGD([p], 0.5), clopt.zeros_like(p)
    optimizer.step([g])
    p.finish()
    with gate(other.context) as event:
        g.add_event(cl.enqueue_copy(other, g.data, ones.data, wait_for=[event]))
        optimizer.step([g])
        copy.add_event(cl.enqueue_copy(other, copy.data, p.data, wait_for=p.events))
    assert (copy.get() == 0.5).all()
    assert len(p.events) == len(g.events) == 1


@pytest.mark.core
def test_an_out_of_order_queue(impose):
    mode = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if not clopt.default_queue().device.queue_properties & mode:
        pytest.skip("the device has no out-of-order queues")

    def run(properties):
        impose(properties=properties)
        params, grads = (clopt.to_device([np.ones(17_000, "f")] * 2) for _ in range(2))
        optimizer = clopt.LAMB(params, clopt.schedules.linear(0.1, 20), max_grad_norm=1)
        for _ in range(4):
            clopt.accumulate(grads, params)
            optimizer.step(grads, zero_grads=True)
        return [p.get().tobytes() for p in params], frozen(optimizer.state_dict())

    assert run(mode) == run(0)


@pytest.mark.core
def test_a_wait_includes_commands_that_were_flushed_before_it():
    queue = clopt.default_queue()
    source, target = (cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 2**20) for _ in range(2))
    waiter, copy = opencl.device_of(queue), cl.enqueue_copy(queue, target, source)
    queue.flush()
    waiter.wait()
    assert copy.command_execution_status == cl.command_execution_status.COMPLETE


def test_pooled_arrays_work():
    queue = clopt.default_queue()
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    p = cl.array.to_device(queue, np.zeros(1000, np.float32), allocator=pool)
    optimizer = clopt.SGD([p], 1.0)
    for k in range(20):
        optimizer.step([cl.array.to_device(queue, np.full(1000, k, np.float32), allocator=pool)])
    assert (p.get() == -190).all()
    assert pool.active_blocks == 1


def test_shared_virtual_memory_is_refused():
    queue = clopt.default_queue()
    try:
        array = Array(
            queue, 4, np.float32, allocator=tools.SVMAllocator(queue.context, queue=queue)
        )
    except (cl.Error, RuntimeError):
        pytest.skip("the device has no shared virtual memory")
    with pytest.raises(TypeError, match=r"params\[0\].*SVM"):
        clopt.SGD([array])


def test_threads():
    shared = clopt.SGD([total := device(np.zeros(100))], 1.0)

    def work(k):
        p, g = np.zeros(100, np.float32), device(np.full(100, k))
        optimizer = clopt.SGD([p], 1.0, max_grad_norm=1e6)
        for _ in range(50):
            assert optimizer.step([g]).grad_norm == float(clopt.grad_norm(g)) == 10 * k
            shared.step([g])
        return p[0]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [-50 * k for k in range(6)]
    assert (host(total) == -50 * 15).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_and_one_forked_early_works():
    script = """
import os, signal, sys, numpy as np, clopt

def in_child(call):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            call()
            print("worked", flush=True)
        except clopt.DeviceError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

p, g = np.ones(3, np.float32), np.ones(3, np.float32)
in_child(lambda: clopt.SGD([p]).step([g]))
optimizer = clopt.SGD([p], max_grad_norm=1)
result = optimizer.step([g])
for call in (lambda: optimizer.step([g]), lambda: clopt.grad_norm(g), lambda: result.skipped):
    in_child(call)
"""
    early, *late = python("-c", script).stdout.splitlines()
    assert early == "worked"
    assert ["spawn" in line for line in late] == [True] * 3


def test_out_of_memory_leaves_the_weights(monkeypatch):
    def no_memory(*_, **__):
        code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
        raise cl.MemoryError(cl._cl._ErrorRecord("clCreateBuffer", code, ""))

    params, grads = ([device([1, 1]), device([1], "float16")] for _ in range(2))
    optimizer, real, failures = clopt.SGD(params, 0.5, max_grad_norm=10), cl.Buffer, 0
    optimizer.param_groups[0]["momentum"] = 0.9
    while not optimizer.steps:  # Fail the first allocation of a step, then the second, and so on.
        calls = iter([real] * failures)
        monkeypatch.setattr(
            cl, "Buffer", lambda *a, calls=calls, **k: next(calls, no_memory)(*a, **k)
        )
        try:
            optimizer.step(grads)
        except clopt.DeviceError as error:
            assert "out of memory" in str(error)
            assert (joined(params) == 1).all()
            failures += 1
    assert failures > 3
    assert (joined(params) == 0.5).all()
    with pytest.raises(clopt.DeviceError, match="out of memory"):
        monkeypatch.setattr(cl, "Buffer", no_memory)
        clopt.Adam(params)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_never_leaves_half_a_step():
    script = """
import random, signal, numpy as np, clopt
params, grads = ([clopt.to_device(np.ones(4, "f")) for _ in range(300)] for _ in range(2))
optimizer = clopt.SGD(params, 1.0)
optimizer.step(grads)
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
for _ in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
        for _ in range(1000):
            optimizer.step(grads)
    except KeyboardInterrupt:
        pass
optimizer.step(grads)
assert {p.get()[0] for p in params} == {1 - optimizer.steps}, optimizer.steps
"""
    python("-c", script)


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("what", ["steps", "optimizers"])
def test_nothing_leaks(what):
    values = np.ones(16384, np.float32)
    optimizer = clopt.AdamW(
        [p := device(values)], clopt.schedules.cosine(0.1, 10**5), max_grad_norm=1
    )

    def work(count):
        for _ in range(count):
            if what == "steps":
                optimizer.step([device(values)])
            else:
                clopt.AdamW([p], max_grad_norm=1).step([values])

    count = 3000 if what == "steps" else 500
    work(count // 10)
    before = resident_bytes()
    tracemalloc.start()
    kept = []
    for _ in range(10):
        work(count // 10)
        gc.collect()
        kept.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    # A leak grows in every stretch. The interpreter's own tables grow in a rare jump.
    assert np.diff(kept).min() < 2000
    assert resident_bytes() - before < 16 * 2**20


@pytest.mark.parametrize("place", [device, np.float32], ids=["device", "host"])
def test_gradients_are_not_kept_alive(place):
    optimizer, grad = clopt.SGD([device([1, 1])]), place([1, 1])
    optimizer.step([grad])
    clopt.grad_norm(grad)
    watcher = weakref.ref(grad)
    del grad
    assert watcher() is None
    assert not optimizer._stepper._plans._same


@pytest.mark.parametrize("place", [clopt.to_device, lambda a, _: a], ids=["device", "host"])
def test_a_failed_command_never_passes_as_a_step(monkeypatch, place):
    """The failure is imitated, since drivers abort or hang on a real one as often as report it."""
    queue = cl.CommandQueue(clopt.default_queue().context)
    params, grads = (place([np.ones(4, "f")], queue) for _ in range(2))
    real, launches = cl.enqueue_nd_range_kernel, []

    def first_one_fails(*arguments):
        launches.append(event := real(*arguments))
        return SimpleNamespace(command_execution_status=-5) if len(launches) == 1 else event

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", first_one_fails)
    optimizer = clopt.Adam(params, max_grad_norm=1, queue=queue)
    with pytest.raises(clopt.DeviceError, match=r"failed.*-5"):
        result = optimizer.step(grads)
        assert place is clopt.to_device  # Only a step that does not wait may return.
        print(result.skipped)
    count = len(launches)
    for call in (lambda: optimizer.step(grads), optimizer.state_dict):
        with pytest.raises(clopt.DeviceError, match="cannot be trusted"):
            call()
    assert len(launches) == count


def test_the_host_runs_only_so_far_ahead(monkeypatch):
    monkeypatch.setattr(opencl, "_MOST_AHEAD", 16)
    params, grads = ([device(np.ones(2**20))] for _ in range(2))
    optimizer, events = clopt.Adam(params), []
    for _ in range(200):
        optimizer.step(grads)
        events.append(params[0].events[0])
        assert sum(event.command_execution_status > 0 for event in events) <= 9


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_with_steps_in_flight_exits():
    if "NVIDIA" in clopt.default_queue().device.platform.name:
        pytest.skip("with plain pyopencl too, the child can inherit a lock that the driver holds")
    script = """
import os, signal, sys, numpy as np, pyopencl as cl, clopt
params, grads = ([clopt.to_device(np.ones(4, "f"))] for _ in range(2))
optimizer = clopt.SGD(params, clopt.schedules.linear(1, 100))
optimizer.step(grads)
gate = cl.UserEvent(params[0].context)
cl.enqueue_barrier(params[0].queue, wait_for=[gate])
for _ in range(5):
    optimizer.step(grads)
if os.fork() == 0:
    signal.alarm(20)
    sys.exit(7)
status = os.wait()[1]
gate.set_status(cl.command_execution_status.COMPLETE)
params[0].queue.finish()
print(os.waitstatus_to_exitcode(status))
"""
    assert python("-c", script).stdout.strip() == "7"
