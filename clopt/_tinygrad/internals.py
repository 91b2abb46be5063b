"""All that touches tinygrad's private parts: its handles, and a way into its schedule.

TinyJit replays kernels and nothing else. So a step or a loss is scheduled as a stub kernel that
claims its tensors, and the device is taught to call us in that kernel's place.
"""

import ctypes
import itertools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, dtypes
from tinygrad.engine.realize import capturing
from tinygrad.runtime.autogen import opencl
from tinygrad.tensor import all_tensors
from tinygrad.uop.ops import KernelInfo, UOp

from clopt._devices.arrays import DeviceArray
from clopt._devices.borrowed import buffer_at, queue_at
from clopt._devices.opencl import Queue, device_of
from clopt._dtypes import BFLOAT16
from clopt._errors import Error

Handle = Any  # tinygrad's ctypes pointer to a cl_mem

# For each result of a kernel, tinygrad's scheduler lists all of that kernel's arguments. Beyond so
# many, a stub has one result and fences stand for the rest, at the price of a slower replay.
_MOST_RESULTS, _FENCED_AT_ONCE = 512, 64

_PREFIX = "clopt_step_"
_numbers = itertools.count()
_stubs: weakref.WeakValueDictionary[str, "Stub"] = weakref.WeakValueDictionary()


def is_capturing() -> bool:
    return bool(capturing)


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


@cache
def queue_of(name: str) -> Queue:
    """The queue of a tinygrad device, which from now on also runs stubs."""
    device: Any = Device[name]
    compile_kernel = device.runtime

    def runtime(program: Any) -> Any:
        if not program.name.startswith(_PREFIX):
            return compile_kernel(program)
        return lambda *handles, **_: _run(program.name, handles)

    device.runtime = runtime
    return queue_at(_address(device.queue))


def _run(name: str, handles: Sequence[Handle]) -> None:
    if name not in _stubs:
        raise Error("a step was scheduled by an optimizer that no longer exists; keep a reference")
    _stubs[name].run(handles)


def handle_of(tensor: Tensor) -> Handle:
    """The handle of a realized tensor's own buffer. It can change, so ask each time."""
    buffer: Any = tensor.uop.buffer
    return buffer.ensure_allocated()._buf


def has_buffer(tensor: Tensor) -> bool:
    return bool(tensor.uop.has_buffer_identity() and tensor.uop.is_realized)


def give_buffers(tensors: Sequence[Tensor], device: str, check_sharing: bool = False) -> None:
    """See that each has a buffer to itself, to be written in place.

    Views and constants have none, and equal expressions share one. The others keep theirs,
    since views of them, or a captured TinyJit, may rely on it.
    """
    if lacking := [tensor for tensor in tensors if not has_buffer(tensor)]:
        Tensor.realize(*lacking)
    everyone = [ref() for ref in list(all_tensors)] if check_sharing else []
    users = Counter(tensor.uop for tensor in everyone if tensor is not None)
    taken = set()
    for tensor in tensors if check_sharing else lacking:
        if not has_buffer(tensor) or users[tensor.uop] > 1 or tensor.uop.base in taken:
            tensor.replace(tensor.detach().clone(device).realize())
        taken.add(tensor.uop.base)


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return BFLOAT16 if dtype == dtypes.bfloat16 else np.dtype(dtype.fmt or "V1")


def array_of(queue: Queue, handle: Handle, shape: Any, dtype: np.dtype[Any]) -> DeviceArray:
    array: DeviceArray = device_of(queue).array(buffer_at(_address(handle)), shape, dtype)
    return array


def tensor_over(array: DeviceArray, device: str) -> Tensor:
    """A float32 number at the start of its buffer, as a tensor whose kernels read it there."""
    memory: Any = array.base_data
    opencl.clRetainMemObject(handle := ctypes.cast(memory.int_ptr, opencl.cl_mem))  # It releases.
    tensor = Tensor.empty(1, dtype=dtypes.float32, device=device).is_param_(False)
    buffer: Any = tensor.uop.buffer
    buffer.allocate(handle, external_ptr=memory.int_ptr)
    return tensor


class Stub:
    """A kernel in tinygrad's schedule that is really a call of `run`, with its tensors' handles."""

    def __init__(self, run: Callable[[Sequence[Handle]], None]) -> None:
        self.run = run
        self._name = f"{_PREFIX}{next(_numbers)}"
        _stubs[self._name] = self

    def schedule(self, written: Sequence[Tensor], read: Sequence[Tensor]) -> list[Tensor]:
        """The written tensors as they are after the call."""
        if len(written) <= _MOST_RESULTS:
            return self._call(written, read)
        # Whatever reads the old values comes before one fence, and the new ones after the other.
        others = _fenced(written[1:], after=read[0])
        first, *_ = self._call([written[0], *others], read)
        return [first, *_fenced(others, after=first)]

    def _call(self, written: Sequence[Tensor], read: Sequence[Tensor]) -> list[Tensor]:
        def kernel(*placeholders: UOp) -> Any:
            # Never compiled. tinygrad passes only the buffers that a kernel mentions.
            firsts = [placeholder.flatten()[0] for placeholder in placeholders]
            values = [first.cast(dtypes.float32) for first in firsts[len(written) :]]
            while len(values) > 1:  # In pairs: a long chain would exhaust the stack.
                values = [a + b for a, b in zip(values[::2], values[1::2], strict=False)] + values[
                    len(values) & ~1 :
                ]
            stores = [first.store(values[0].cast(first.dtype)) for first in firsts[: len(written)]]
            return UOp.sink(*stores, arg=KernelInfo(name=self._name, opts_to_apply=()))

        return Tensor.custom_kernel(*written, *read, fxn=kernel, grad_fxn=_refuse)[: len(written)]


_fence = Stub(lambda handles: None)


def _fenced(tensors: Sequence[Tensor], after: Tensor) -> list[Tensor]:
    """The same memory, as if kernels had written it that read `after`."""
    batches = (tensors[k : k + _FENCED_AT_ONCE] for k in range(0, len(tensors), _FENCED_AT_ONCE))
    return [tensor for batch in batches for tensor in _fence._call(batch, [after])]


def _refuse(*_: object, **__: object) -> None:
    raise RuntimeError("clopt's kernels have no second derivative; use tinygrad's own there")


def _refuse_gradient(_: object) -> None:
    raise RuntimeError(
        "clopt's cross_entropy has no gradient for its targets or class weights, and a tensor "
        "that they depend on is being trained; detach them"
    )


_no_gradient = Stub(_refuse_gradient)


def _missing_gradient(tensor: Tensor, after: Tensor) -> UOp | None:
    if not tensor.is_floating_point():
        return None
    missing = Tensor.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return _no_gradient.schedule([missing], [after])[0].uop


def with_gradient(
    value: Tensor, source: Tensor, saved: Sequence[Tensor], gradient: Callable[..., Tensor]
) -> Tensor:
    """The value. `gradient` takes its gradient and the saved tensors, and returns the source's.

    A stub's own result would lose its graph as soon as someone read it.
    """

    def backward(upstream: UOp, call: UOp) -> tuple[UOp | None, ...]:
        grad = gradient(Tensor(upstream), *map(Tensor, call.src[3:]))
        # saved[0] is the source. tinygrad runs the others' stubs only if their results are used.
        others = (_missing_gradient(each, grad) for each in saved[1:])
        return None, grad.uop, None, *others

    return value.call(source, *saved, fxn=value.uop.param_like(0), grad_fxn=backward)


class Arrays:
    """tinygrad's buffers as arrays: the same list for the same handles, so that plans replay."""

    def __init__(self, queue: Queue, params: Sequence[Tensor]) -> None:
        self._queue = queue
        self._shapes = [param.shape for param in params]
        self.dtypes = [param.dtype for param in params]
        self._key: object = None
        self._handles: Sequence[Handle] = ()
        self.arrays: list[Any] = []

    def of(
        self, handles: Sequence[Handle], present: Sequence[int] | None = None, dtypes: Any = None
    ) -> list[Any]:
        if (present, dtypes) == self._key and all(map(operator.is_, handles, self._handles)):
            return self.arrays
        arrays: list[Any] = [None] * len(self._shapes)
        indices = range(len(arrays)) if present is None else present
        for index, handle, dtype in zip(indices, handles, dtypes or self.dtypes, strict=False):
            shape = self._shapes[index]
            arrays[index] = array_of(self._queue, handle, shape, numpy_dtype(dtype))
        self._key, self._handles, self.arrays = (present, dtypes), handles, arrays
        return arrays
