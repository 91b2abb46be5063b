"""OpenCL C to SPIR-V, with `libocloc`, which comes with Intel's GPU driver."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from clopt._devices.cards import ocloc_child
from clopt._devices.cards.compiler import CompileError, OfflineCompiler
from clopt._devices.cards.unavailable import UnavailableError


class Ocloc(OfflineCompiler):
    remedy = "install Intel's offline compiler (intel-ocloc, or on Debian intel-opencl-icd)"

    def __init__(self) -> None:
        try:
            version = _run(["query", "OCL_DRIVER_VERSION"], "OCL_DRIVER_VERSION")
        except CompileError as error:
            raise UnavailableError(f"libocloc did not run ({error}); {self.remedy}") from None
        self.description = f"ocloc {version.decode().strip(chr(0))} for SPIR-V"

    def build(self, text: str, options: Sequence[str]) -> bytes:
        # SPIR-V runs on any of Intel's cards. The one that is named only decides whether the
        # compiler has float64. Without that, a constant such as 0.5 cannot bring it in.
        card = "pvc" if "cl_khr_fp64" in text else "dg2"
        words = ["compile", "-file", "kernel.cl", "-device", card, "-spv_only"]
        return _run([*words, "-options", " ".join(options)], "*.spv", text)


def library_names() -> list[str]:
    if sys.platform == "win32":
        oneapi = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Intel/oneAPI/ocloc/latest")
        return ["ocloc64.dll", str(oneapi / "bin/ocloc64.dll"), str(oneapi / "ocloc64.dll")]
    return ["libocloc.so"]


def _run(words: Sequence[str], output: str, text: str = "") -> bytes:
    """Run ocloc's command line on kernel.cl, and return the file that matches `output`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_bytes(text.encode())
        child = [sys.executable, "-I", "-S", ocloc_child.__file__, os.pathsep.join(library_names())]
        done = subprocess.run([*child, *words], cwd=folder, capture_output=True)
        made = next(Path(folder).glob(output), None)
        if done.returncode or not made:
            raise CompileError((done.stdout + done.stderr).decode(errors="replace").strip())
        return made.read_bytes()
