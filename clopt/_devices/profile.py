"""What a device allows and how to launch on it, as plain data that tests can replace."""

from dataclasses import dataclass, replace

import pyopencl as cl

POCL, INTEL_CPU = "Portable Computing Language", "Intel(R) OpenCL"  # platforms' names

# Windows resets a GPU that is busy for 2 s. The bound also keeps kernels' indices in 32 bits.
_MAX_ELEMENTS_PER_LAUNCH = 2**28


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
class Limits:
    """What a device can do. The defaults are the minimum of the OpenCL specification."""

    fp64: bool = False
    exact_divide: bool = False  # float32 division and square root can be correctly rounded
    uses_host_memory: bool = False  # Kernels work on it in place, so nothing is copied.
    max_buffer: int = 2**27  # bytes
    max_arguments: int = 128
    max_group: int = 256
    local_memory: int = 2**15  # bytes
    tensor_cores: bool = False  # NVIDIA's, and its instructions for bfloat16
    ptx: bool = False  # The compiler's PTX is for CUDA's launch, which sets fewer registers.


@dataclass(frozen=True)
class Tuning:
    """Choices that affect only speed. The defaults suit AMD's and Intel's GPU compilers."""

    serial: bool = False  # the CPU shape: groups of one, each walking a chunk in wide vectors
    slots: int = 16  # distinct buffers of one operand in a launch; AMD's compiler spills on more
    # A `switch` finds a slot in one jump, but AMD's compiler spills 1,400 registers on it.
    switch_slots: bool = False
    group: int = 256  # work-items
    lanes: int = 4  # of a vector, at most. On AMD each lane of a comparison takes scalar registers.
    turns: int = 2  # tiles for each work-item
    reducing_turns: int = 16  # more than `turns`, to pay for the barriers
    unrolls: bool = False  # long loops. AMD's compiler then runs out of registers.
    serial_chunk: int = 2**14  # elements
    compute_units: int = 128  # for kernels whose amount of work is not known when they are planned
    register_lanes: int = 8  # float32s in a CPU's vector register


@dataclass(frozen=True)
class Profile(Limits, Tuning):
    """A device's limits and its tuning, and the launch shapes that follow from the two."""

    @property
    def piece(self) -> int:
        """The most elements in a launch. So many of any type fit in one buffer."""
        return min(power_of_two_within(self.max_buffer // 8), _MAX_ELEMENTS_PER_LAUNCH)

    def group_of(self, wanted: int) -> int:
        return 1 if self.serial else power_of_two_within(min(wanted, self.max_group))

    def shape(self, itemsize: int, block: int = 1, sums: int = 0, in_stages: bool = False) -> Shape:
        """The shape for elements of at most `itemsize` bytes, `block` of which go together.

        Blocks are always worked `in_stages`: first computed, and then rounded and stored.
        """
        if self.serial:
            # Each stage waits for the one before, so many vectors take it together.
            vectors = 16 if block > 1 or in_stages else 1
            return Shape(1, 16, self.serial_chunk // (16 * vectors), vectors)
        if block > 1:
            # Neighbours share a block. For one work-item it is more code than a GPU's cache holds.
            group, width = self.group_of(self.group), 2 * self.lanes
            return Shape(group, width, 1, max(1, block // (width * group)))
        turns = self.reducing_turns if sums else self.turns
        lanes = self.lanes if sums < 2 or self.unrolls else 2
        return Shape(self.group_of(self.group), min(16 // itemsize, lanes), turns)


def power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def is_cpu(device: cl.Device) -> bool:
    # A simulator such as Oclgrind claims every type at once.
    return bool(device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU)


def is_nvidia(device: cl.Device) -> bool:
    return device.platform.name.startswith("NVIDIA")


CPU = Profile(serial=True, slots=64, switch_slots=True)

# What each vendor's GPUs commonly report, and the choices that suit its compiler.
VENDORS = {
    "amd": Profile(fp64=True, exact_divide=True, max_buffer=2**33, local_memory=2**16),
    "intel": Profile(exact_divide=True, max_buffer=2**32, max_arguments=256, local_memory=2**16),
    # It reports room for 512 arguments, but Metal, which lies beneath, binds 31 buffers.
    "apple": Profile(exact_divide=True, max_buffer=2**31, max_arguments=31),
    # Only this compiler is known to fit any kernel to a group of more than 256.
    "nvidia": Profile(
        fp64=True,
        exact_divide=True,
        max_buffer=2**33,
        max_arguments=544,
        max_group=1024,
        local_memory=49152,
        slots=64,  # More cost more than another launch.
        switch_slots=True,
        group=128,
        lanes=8,
        unrolls=True,
        tensor_cores=True,
    ),
}


def profile_of(device: cl.Device) -> Profile:
    platform = device.platform.name
    tuned = VENDORS["nvidia"] if is_nvidia(device) else Profile()
    # Mesa's CPU device runs work-items in the lanes of its vectors, as a GPU does.
    if is_cpu(device) and platform != "rusticl":
        tuned = replace(CPU, register_lanes=16 if device.native_vector_width_float >= 16 else 8)
    arguments = device.max_parameter_size // 8
    return replace(
        tuned,
        fp64="cl_khr_fp64" in device.extensions.split(),
        exact_divide=bool(
            device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        ),
        # The specification lets any driver keep a copy of host memory. These are known not to.
        uses_host_memory=is_cpu(device) and platform in (POCL, INTEL_CPU),
        max_buffer=device.max_mem_alloc_size,
        max_arguments=VENDORS["apple"].max_arguments if platform == "Apple" else arguments,
        max_group=min(tuned.max_group, device.max_work_group_size, device.max_work_item_sizes[0]),
        local_memory=device.local_mem_size,
        compute_units=device.max_compute_units,
        tensor_cores=tuned.tensor_cores and device.compute_capability_major_nv >= 8,
    )


def fits(kernel: cl.Kernel, device: cl.Device, group: int) -> bool:
    """Whether a built kernel can run in groups of this size. Its registers may forbid it."""
    ask, info = kernel.get_work_group_info, cl.kernel_work_group_info
    # NVIDIA answers 256 for every kernel, and has in fact fitted each to the size that it requires.
    most = group if is_nvidia(device) else ask(info.WORK_GROUP_SIZE, device)
    return bool(group <= most and ask(info.LOCAL_MEM_SIZE, device) <= device.local_mem_size)
