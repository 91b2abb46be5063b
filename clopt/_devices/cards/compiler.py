"""Compiling OpenCL C to the binary that a card's driver loads. This needs no card."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from clopt._devices import compiler as opencl
from clopt._devices.cards.unavailable import UnavailableError
from clopt._devices.signals import handlers_kept
from clopt._programs import disk
from clopt._programs.source import Source


class CompileError(Exception):
    """Its argument is the compiler's log."""


class Compiler(ABC):
    description: str  # its name, version and target. It is part of each binary's key on disk.
    is_proven = False  # Its code has run on a real card, so first use needs no self-check.

    @abstractmethod
    def compile(self, source: Source, *flags: str) -> bytes: ...

    def session(self) -> AbstractContextManager[object]:
        """Compilations inside this block share whatever is costly to set up."""
        return nullcontext()


class OfflineCompiler(Compiler):
    """A compiler that is a library or a program, behind the disk cache."""

    remedy: str  # for when it can compile nothing
    header = ""  # It goes before each source.
    options: Sequence[str] = ()

    @abstractmethod
    def build(self, text: str, options: Sequence[str]) -> bytes:
        """Returns the binary, or raises CompileError."""

    def compile(self, source: Source, *flags: str) -> bytes:
        text, options = self.header + source.text, [*opencl.OPTIONS, *self.options, *flags]
        key = disk.key_of(text, options, self.description)
        with opencl.lock:
            if binary := disk.read(key):
                opencl.count("disk_hits")
                return binary
            with handlers_kept():
                try:
                    binary = self.build(text, options)
                except CompileError as error:
                    self._require_working(options)
                    raise opencl.build_error(source, str(error), self.description) from None
            opencl.count("builds")
            disk.write(key, binary)
            return binary

    def _require_working(self, options: Sequence[str]) -> None:
        try:
            self.build(self.header + opencl.probe().text, options)
        except CompileError as error:
            reason = str(error).strip().partition("\n")[0]
            raise UnavailableError(
                f"{self.description} can compile nothing ({reason}); {self.remedy}"
            ) from None
