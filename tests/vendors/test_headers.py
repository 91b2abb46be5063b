"""Each signature and constant, against the vendor's own header and library."""

import ctypes
import inspect

import pytest
from hip_library import HipLibrary
from machines import HIP, INSTALLED, comgr_library
from support import run
from tinygrad.runtime.autogen import comgr_3

from clopt._devices.cards import comgr, cuda, driver_card, hip, sycl

BACKENDS = INSTALLED / "triton/backends"  # Triton's wheel has AMD's and NVIDIA's headers.
PROGRAM = """
#include <cstdio>
#include <type_traits>
#include <typeinfo>

template <class T> void show() {{
    if constexpr (std::is_void_v<T>) printf("0:v ");
    else printf("%zu:%s ", sizeof(T), typeid(T).name());
}}
template <class Result, class... Arguments> void show(Result (*)(Arguments...)) {{
    show<Result>(), (show<Arguments>(), ...), puts("");
}}
int main() {{ {} }}
"""


@pytest.fixture
def declared(tmp_path):
    """Each function's result and arguments, as bytes and a type's name, and each constant."""

    def declared(options, functions, constants):
        lines = [f"show(decltype(&{name}){{}});" for name in functions]
        lines += [f'printf("%ld\\n", (long){name});' for name in constants]
        (tmp_path / "main.cpp").write_text(PROGRAM.format("\n".join(lines)))
        run("g++", "-std=c++17", "-w", *options, "main.cpp", cwd=tmp_path)
        out = run(tmp_path / "a.out").stdout.splitlines()
        types = [
            [(int(w.split(":")[0]), w.split(":")[1]) for w in x.split()]
            for x in out[: len(functions)]
        ]
        values = map(int, out[len(functions) :])
        return dict(zip(functions, types, strict=True)), dict(zip(constants, values, strict=True))

    return declared


def sizes(types):
    return [ctypes.sizeof(each) if each else 0 for each in types]


def assert_table_fits(vendor, functions):
    for name, symbol in vendor.SYMBOLS.items():
        assert sizes([ctypes.c_int, *vendor.ARGUMENTS[name]]) == [
            n for n, _ in functions[symbol]
        ], name


def test_hip(declared):
    constants = {
        "hipStreamNonBlocking": driver_card.NON_BLOCKING,
        "hipStreamCaptureModeRelaxed": driver_card.RELAXED_CAPTURE,
        "hipEventDisableTiming": driver_card.NO_TIMING,
        "HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK": driver_card.MAX_GROUP_ATTRIBUTE,
        **dict.fromkeys(["hipSuccess", "hipStreamCaptureStatusNone", "hipHostMallocDefault"], 0),
    }
    options = ["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
    options += ["-I", BACKENDS / "amd/include", "-include", "hip/hip_runtime_api.h"]
    functions, values = declared(options, list(hip.SYMBOLS.values()), constants)
    assert values == constants
    assert_table_fits(hip, functions)
    # Handles are all of one size. The stand-in checks their order, so its own must be right.
    handles = {
        "stream": "Stream_t",
        "event": "Event_t",
        "module": "Module_t",
        "function": "Symbol_t",
    }
    for symbol, (_, *arguments) in functions.items():
        _, *own = inspect.signature(getattr(HipLibrary, symbol)).parameters.values()
        for parameter, (size, name) in zip(own, arguments, strict=True):
            assert size == ctypes.sizeof(parameter.annotation), symbol
            assert name.endswith(handles.get(parameter.name, "")), symbol


def test_hips_real_library_has_every_call():
    driver = driver_card.functions_in(ctypes.CDLL(HIP), hip.SYMBOLS, hip.ARGUMENTS)
    driver["error_name"](719, name := (ctypes.c_char_p * 1)())
    assert (name[0], driver.keys() >= driver_card.CALLS.keys()) == (b"hipErrorLaunchFailure", True)


def test_cuda(declared):
    attributes = {
        "COMPUTE_CAPABILITY_MAJOR": cuda.MAJOR,
        "COMPUTE_CAPABILITY_MINOR": cuda.MINOR,
        "PCI_DOMAIN_ID": cuda.PCI_DOMAIN,
        "PCI_BUS_ID": cuda.PCI_BUS,
        "COMPUTE_MODE": cuda.COMPUTE_MODE,
    }
    constants = {f"CU_DEVICE_ATTRIBUTE_{name}": value for name, value in attributes.items()} | {
        "CU_COMPUTEMODE_EXCLUSIVE_PROCESS": cuda.EXCLUSIVE,
        "CU_STREAM_NON_BLOCKING": driver_card.NON_BLOCKING,
        "CU_STREAM_CAPTURE_MODE_RELAXED": driver_card.RELAXED_CAPTURE,
        "CU_EVENT_DISABLE_TIMING": driver_card.NO_TIMING,
        "CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK": driver_card.MAX_GROUP_ATTRIBUTE,
    }
    options = ["-include", BACKENDS / "nvidia/include/cuda.h"]
    functions, values = declared(options, list(cuda.SYMBOLS.values()), constants)
    assert values == constants
    assert_table_fits(cuda, functions)


def comgr_constants(version):
    actions = ["COMPILE_SOURCE_WITH_DEVICE_LIBS_TO_BC", "CODEGEN_BC_TO_RELOCATABLE"]
    actions += ["LINK_RELOCATABLE_TO_EXECUTABLE"]
    pairs = zip(actions, comgr.ACTIONS[version], strict=True)
    return {
        **{f"AMD_COMGR_ACTION_{name}": number for name, number in pairs},
        **{f"AMD_COMGR_DATA_KIND_{n}": getattr(comgr, n) for n in ("SOURCE", "LOG", "EXECUTABLE")},
        "AMD_COMGR_LANGUAGE_OPENCL_1_2": comgr.OPENCL_1_2,
    }


def test_comgr_2(declared):
    options = ["-include", INSTALLED / "rocm/include/amd_comgr/amd_comgr.h"]
    assert declared(options, [], comgr_constants(2))[1] == comgr_constants(2)


def test_comgr_3():
    """No package has its library. tinygrad has its header, as Python."""
    constants = comgr_constants(3)
    assert {name: getattr(comgr_3, name) for name in constants} == constants
    to_2 = {getattr(comgr_3, n): k for n, k in comgr_constants(2).items() if "_ACTION_" in n}

    class Renumbered(dict):
        def __missing__(self, symbol):
            return comgr_library()[symbol]

    library = Renumbered(
        amd_comgr_get_version=lambda major, _: setattr(major._obj, "value", 3),
        amd_comgr_do_action=lambda k, *rest: comgr_library().amd_comgr_do_action(to_2[k], *rest),
    )
    compiler = comgr.Comgr(library, "gfx1100", "7.0")
    assert compiler.build("kernel void nothing() {}", []).startswith(b"\x7fELF")


def test_sycl(declared):
    constants = {"DPCTL_IN_ORDER": sycl.IN_ORDER, "fp64": sycl.FP64_ASPECT}
    constants |= {"DPCTL_COMPLETE": sycl.COMPLETE, "DPCTL_VOID_PTR": sycl.POINTER}
    constants |= {f"DPCTL_{kind.__name__.upper()}_T": k for kind, k in sycl.NUMBERS.items()}
    folder = next(INSTALLED.glob("sycl/lib/python*/site-packages/dpctl/include/syclinterface"))
    options = ["-I", folder]
    for part in ("device", "event", "kernel", "kernel_bundle", "queue", "usm"):
        options += ["-include", f"dpctl_sycl_{part}_interface.h"]
    functions, values = declared(options, [f"DPCTL{name}" for name in sycl.FUNCTIONS], constants)
    assert values == constants
    for name, types in sycl.FUNCTIONS.items():
        assert sizes(types) == [size for size, _ in functions[f"DPCTL{name}"]], name
