"""What HIP's loader reads in a code object, and its instructions as text."""

import ctypes
import io
import struct
from ctypes import CFUNCTYPE, byref, c_char_p, c_uint64, c_void_p

import msgpack
from elftools.elf.elffile import ELFFile

_READ = CFUNCTYPE(c_uint64, c_uint64, c_void_p, c_uint64, c_void_p)
_PRINT, _ANNOTATE = CFUNCTYPE(None, c_char_p, c_void_p), CFUNCTYPE(None, c_uint64, c_void_p)


def elf_at(address):
    """HIP is given no size. An ELF file ends with its table of sections."""
    table, each, count = struct.unpack_from("<40xQ10xHH", ctypes.string_at(address, 64))
    return ctypes.string_at(address, table + each * count)


class CodeObject:
    """It has one kernel."""

    def __init__(self, data):
        elf = ELFFile(io.BytesIO(data))
        note = next(elf.get_section_by_name(".note").iter_notes())
        metadata = msgpack.unpackb(note["n_descdata"])
        self.target, (self.kernel,) = metadata["amdhsa.target"], metadata["amdhsa.kernels"]
        symbols = list(elf.get_section_by_name(".dynsym").iter_symbols())[1:]
        self.undefined = [each.name for each in symbols if each["st_shndx"] == "SHN_UNDEF"]
        self.image = bytearray()
        for segment in elf.iter_segments("PT_LOAD"):
            self.image = self.image.ljust(segment["p_vaddr"], b"\0") + segment.data()
        at = next(each["st_value"] for each in symbols if each.name == self.kernel[".symbol"])
        to_entry, resources, self.inputs = struct.unpack_from("<16xq28xIH", self.image, at)
        self.entry = at + to_entry
        self.group_id_register = resources >> 1 & 31  # It follows those for the `inputs`.


class Disassembler:
    """comgr's own, so that it knows whatever the compiler emits."""

    def __init__(self, comgr, code):
        def read(start, target, size, _):
            ctypes.memmove(target, data := bytes(code.image[start : start + size]), len(data))
            return len(data)

        self._comgr, self._handle, self._texts = comgr, c_uint64(), []
        printed = _PRINT(lambda text, _: self._texts.append(text.decode()))
        self._callbacks = _READ(read), printed, _ANNOTATE(lambda *_: None)
        create = comgr.amd_comgr_create_disassembly_info
        assert not create(code.target.encode(), *self._callbacks, byref(self._handle))

    def instruction_at(self, address):
        """Its text and its bytes."""
        disassemble, size = self._comgr.amd_comgr_disassemble_instruction, c_uint64()
        assert not disassemble(self._handle, c_uint64(address), None, byref(size))
        return self._texts.pop().strip(), size.value
