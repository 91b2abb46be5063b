"""OpenCL C to an AMD code object, with `libamd_comgr`, which comes with ROCm and with torch."""

import ctypes
import math
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_bool, c_char_p, c_size_t, c_uint64

from clopt._devices.cards.compiler import CompileError, OfflineCompiler
from clopt._devices.cards.unavailable import UnavailableError
from clopt._programs.render import render_text

Handle = c_uint64  # Each of comgr's is a struct that holds one.

OPENCL_1_2 = 1
SOURCE, LOG, EXECUTABLE = 1, 5, 8  # kinds of data
# By comgr's major version: source to bitcode with the device libraries, to an object, and linking.
ACTIONS = {2: (15, 6, 9), 3: (12, 4, 7)}

_CONSTANTS = {
    "E": math.e,
    "LOG2E": math.log2(math.e),
    "LOG10E": math.log10(math.e),
    "LN2": math.log(2),
    "LN10": math.log(10),
    "PI": math.pi,
    "PI_2": math.pi / 2,
    "PI_4": math.pi / 4,
    "1_PI": 1 / math.pi,
    "2_PI": 2 / math.pi,
    "2_SQRTPI": 2 / math.sqrt(math.pi),
    "SQRT2": math.sqrt(2),
    "SQRT1_2": math.sqrt(0.5),
}


class Comgr(OfflineCompiler):
    """The kernels share nothing within a wave, so each architecture keeps its own, of 32 or 64."""

    remedy = "install a build of torch for a ROCm that supports this card"
    options = ("-O3", "-Xclang", "-fdeclare-opencl-builtins")

    def __init__(self, library: ctypes.CDLL, architecture: str, rocm: str) -> None:
        """`architecture` is as HIP gives it, such as "gfx942:sramecc+:xnack-"."""
        self._library, self._target = library, f"amdgcn-amd-amdhsa--{architecture}".encode()
        library["amd_comgr_get_version"](byref(major := c_size_t()), byref(minor := c_size_t()))
        name = f"comgr {major.value}.{minor.value} of ROCm {rocm}"
        if major.value not in ACTIONS:
            raise UnavailableError(f"clopt knows comgr 2 and 3, and this is {name}; upgrade clopt")
        self._actions, self.description = ACTIONS[major.value], f"{name} for {architecture}"
        self.header = render_text("lib/opencl_base.cl.j2", {"constants": _CONSTANTS})
        with ExitStack() as handles:
            try:
                self._settings(handles)
            except CompileError:
                reason = f"{name} does not know the architecture {architecture}; {self.remedy}"
                raise UnavailableError(reason) from None

    def build(self, text: str, options: Sequence[str]) -> bytes:
        with ExitStack() as handles:
            settings, inputs = self._settings(handles), self._new_set(handles)
            source = self._new(handles, "create_data", "release_data", SOURCE)
            self._call("set_data", source, c_size_t(len(encoded := text.encode())), encoded)
            self._call("set_data_name", source, b"kernel.cl")
            self._call("data_set_add", inputs, source)
            for action, its_options in zip(self._actions, (options, ["-O3"], []), strict=True):
                words = (c_char_p * len(its_options))(*map(str.encode, its_options))
                self._call("action_info_set_option_list", settings, words, c_size_t(len(words)))
                outputs = self._new_set(handles)
                if self._library["amd_comgr_do_action"](action, settings, inputs, outputs):
                    raise CompileError(self._first(handles, outputs, LOG).decode(errors="replace"))
                inputs = outputs
            return self._first(handles, outputs, EXECUTABLE)

    def _settings(self, handles: ExitStack) -> Handle:
        settings = self._new(handles, "create_action_info", "destroy_action_info")
        self._call("action_info_set_isa_name", settings, self._target)
        self._call("action_info_set_language", settings, OPENCL_1_2)
        self._call("action_info_set_logging", settings, c_bool(True))
        return settings

    def _first(self, handles: ExitStack, among: Handle, kind: int) -> bytes:
        data = self._new(handles, "action_data_get_data", "release_data", among, kind, c_size_t(0))
        self._call("get_data", data, byref(size := c_size_t()), None)
        self._call("get_data", data, byref(size), out := ctypes.create_string_buffer(size.value))
        return out.raw

    def _new_set(self, handles: ExitStack) -> Handle:
        return self._new(handles, "create_data_set", "destroy_data_set")

    def _new(self, handles: ExitStack, make: str, free: str, *arguments: object) -> Handle:
        self._call(make, *arguments, byref(handle := Handle()))
        handles.callback(self._call, free, handle)
        return handle

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._library[f"amd_comgr_{name}"](*arguments):
            raise CompileError(f"amd_comgr_{name} failed with status {status}")
