"""The declaration of a kernel that walks tensors. Its signature and table derive from this."""

import re
from dataclasses import dataclass
from functools import lru_cache

from clopt._devices.profile import Profile, Shape
from clopt._dtypes import C_TYPES, DType
from clopt._errors import DeviceError
from clopt._programs.render import render
from clopt._programs.source import Source

SLOT_BITS = 24  # A table holds each operand as (offset in bytes << SLOT_BITS) | slot.

_INSTRUCTIONS = "lib/ptx.cl.j2"  # for a profile with tensor cores. Tests bring an imitation.
_LOCAL_ARRAY = re.compile(r"\blocal (\w+) \w+\[GROUP\]")


@dataclass(frozen=True)
class Operand:
    """Memory that differs from tensor to tensor. The kernel sees it as `<name>_at`."""

    name: str
    ctype: str
    writes: bool = False
    # It holds `itemsize` bytes for every `per` units of work. With 0 bytes, `<name>_at` is its
    # start in every piece of a tensor.
    itemsize: int = 0
    per: int = 1
    scattered: bool = False  # users' tensors, which may each be in a buffer of their own
    strided: bool = False  # its views have dims


@dataclass(frozen=True)
class Argument:
    """A number, or a buffer of `ctype`, that each call sets for all tensors."""

    name: str
    ctype: str = "scalar"
    buffer: bool = False


@dataclass(frozen=True)
class Kernel:
    template: str
    name: str
    arithmetic: DType
    shape: Shape
    chunk: int  # units of work for each work-group
    operands: tuple[Operand, ...]
    fields: tuple[str, ...] = ()  # integers that differ from tensor to tensor
    arguments: tuple[Argument, ...] = ()
    context: tuple[tuple[str, object], ...] = ()  # what else the template needs
    # Its results owe their error to narrow storage or to exp, not to the last bit of a division.
    # NVIDIA spends a third of its instructions on that.
    rough: bool = False
    flushes: bool = False  # Numbers below 1e-38 may be 0. In a rule, they may be divisors.
    tile_bytes: int = 0  # of local memory, beside arrays with an entry for each work-item
    limit: str = ""  # names an argument. A job's units beyond that number are left alone.
    own_groups: bool = False  # Each piece has as many work-groups as its job's field "groups" says.
    by_address: frozenset[str] = frozenset()  # operands whose slot is in the array `addresses`

    def flags(self, profile: Profile) -> tuple[str, ...]:
        exact = profile.exact_divide and not self.rough
        flags = ("-cl-fp32-correctly-rounded-divide-sqrt",) * exact
        return flags + ("-cl-denorms-are-zero",) * self.flushes

    def slots(self, profile: Profile) -> tuple[int, ...]:
        """How many buffers each operand has among the kernel's arguments."""
        in_buffers = [o for o in self.operands if o.name not in self.by_address]
        scattered = sum(operand.scattered for operand in in_buffers)
        fixed = 1 + len(self.arguments) + len(in_buffers) - scattered
        if fixed + scattered > profile.max_arguments:
            raise DeviceError(
                f"the kernel {self.name} needs {fixed + scattered} arguments, and the device "
                f"allows {profile.max_arguments}; keep less state, or keep it in a plain format"
            )
        share = min(profile.slots, (profile.max_arguments - fixed) // max(scattered, 1))
        return tuple((o in in_buffers) * (share if o.scattered else 1) for o in self.operands)


@lru_cache(512)
def source_of(kernel: Kernel, profile: Profile) -> Source:
    own, slots = dict(kernel.context), kernel.slots(profile)
    ctypes = {operand.ctype for operand in kernel.operands} | {own.get("also_moves")}
    context = {
        "kernel": kernel,
        "profile": profile,
        "shape": kernel.shape,
        "serial": profile.serial,
        "scalar": C_TYPES[kernel.arithmetic],
        "doubles": "double" in (*ctypes, C_TYPES[kernel.arithmetic], own.get("verdict_type")),
        "slots": dict(zip(kernel.operands, slots, strict=True)),
        "most_slots": max(slots, default=0),
        "slot_bits": SLOT_BITS,
        "instructions": _INSTRUCTIONS,
        "c_types": C_TYPES,
        "stored_types": {c: dtype.itemsize for dtype, c in C_TYPES.items() if c in ctypes},
        "arguments": {argument.name for argument in kernel.arguments},
    }
    return render(kernel.template, context | own, kernel.shape.width)


@lru_cache(512)
def local_bytes(kernel: Kernel, source: Source) -> int:
    """The bytes of local memory that one work-group of this kernel needs."""
    scalar = kernel.arithmetic.itemsize
    sizes = {"float": 4, "uint": 4, "scalar": scalar, "scalar4": 4 * scalar}
    each = sum(map(sizes.__getitem__, _LOCAL_ARRAY.findall(source.text)))
    return kernel.shape.group * each + kernel.tile_bytes
