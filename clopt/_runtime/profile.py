"""What a device allows and how to launch on it, as plain data that tests can replace."""

from dataclasses import dataclass
from typing import Literal

import pyopencl as cl

HostMemory = Literal["direct", "mapped", "staged"]

# Windows resets a GPU that is busy for 2 s. The bound also keeps kernels' indices in 32 bits.
_MOST_ELEMENTS_A_LAUNCH = 2**28


@dataclass(frozen=True)
class Shape:
    """How a work-group covers its chunk of a tensor."""

    group: int  # work-items
    width: int  # lanes of a vector
    turns: int = 1  # how often a work-item takes a tile
    vectors: int = 1  # adjacent vectors in a tile

    @property
    def tile(self) -> int:
        return self.width * self.vectors

    @property
    def chunk(self) -> int:
        return self.group * self.tile * self.turns


@dataclass(frozen=True)
class Profile:
    """The defaults are a GPU at the minimum of the OpenCL specification."""

    serial: bool = False  # the CPU shape: groups of one, each walking a chunk in wide vectors
    fp64: bool = False
    exact_divide: bool = False  # float32 division and square root can be correctly rounded
    host_memory: HostMemory = "staged"
    max_buffer: int = 2**27  # bytes
    max_arguments: int = 128
    max_group: int = 256
    slots: int = 64  # distinct buffers of one operand in a launch; more cost more than a launch
    group: int = 128
    turns: int = 2
    reducing_turns: int = 16  # more than `turns`, to pay for the barriers
    serial_chunk: int = 2**14

    @property
    def piece(self) -> int:
        """The most elements in a launch. So many of any type fit in one buffer."""
        return min(_power_of_two_within(self.max_buffer // 8), _MOST_ELEMENTS_A_LAUNCH)

    def group_of(self, wanted: int) -> int:
        return 1 if self.serial else _power_of_two_within(min(wanted, self.max_group))

    def shape(self, itemsize: int, block: int = 1, reduces: bool = False) -> Shape:
        """The shape for elements of at most `itemsize` bytes, `block` of which go together."""
        if self.serial:
            vectors = max(1, block // 16)
            return Shape(1, 16, self.serial_chunk // (16 * vectors), vectors)
        if block > 1:
            # Neighbours share a block. For one work-item it is more code than a GPU's cache holds.
            group = self.group_of(self.group)
            return Shape(group, 16, 1, max(1, block // (16 * group)))
        turns = self.reducing_turns if reduces else self.turns
        return Shape(self.group_of(self.group), 16 // itemsize, turns)


def _power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def is_cpu(device: cl.Device) -> bool:
    # A simulator such as Oclgrind claims every type at once.
    return bool(device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU)


def shares_host_memory(device: cl.Device) -> bool:
    try:
        return is_cpu(device) or bool(device.host_unified_memory)
    except cl.Error:  # The query is deprecated since OpenCL 2.0.
        return False


def profile_of(device: cl.Device) -> Profile:
    platform = device.platform.name
    host_memory: HostMemory = "mapped" if shares_host_memory(device) else "staged"
    # The specification asks for a map around every use of host memory, at 8 µs a tensor.
    # These runtimes are known to work on the memory itself.
    if is_cpu(device) and platform.startswith(("Portable Computing Language", "Intel")):
        host_memory = "direct"
    # Only NVIDIA's compiler is known to fit any kernel to a group of more than 256.
    max_group = 1024 if platform.startswith("NVIDIA") else 256
    return Profile(
        serial=is_cpu(device),
        fp64="cl_khr_fp64" in device.extensions.split(),
        exact_divide=bool(
            device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        ),
        host_memory=host_memory,
        max_buffer=device.max_mem_alloc_size,
        # Apple reports room for 512, but Metal, which lies beneath, binds 31 buffers.
        max_arguments=31 if platform.startswith("Apple") else device.max_parameter_size // 8,
        max_group=min(max_group, device.max_work_group_size, device.max_work_item_sizes[0]),
    )
