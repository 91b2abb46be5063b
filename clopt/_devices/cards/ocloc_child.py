"""A script that calls libocloc. Its arguments are the library's possible names, and ocloc's own.

It runs in a process of its own, because the library loads an LLVM. Where a driver has loaded that
before, LLVM finds its options registered twice, and aborts.
"""

import ctypes
import os
import sys


def main(names: str, *words: str) -> int | str:
    faults = []
    for name in names.split(os.pathsep):
        try:
            library = ctypes.CDLL(name, winmode=None if os.path.isabs(name) else 0)  # noqa: PTH117
        except OSError as error:
            faults.append(str(error))
        else:
            line = (ctypes.c_char_p * (len(words) + 1))(b"ocloc", *map(os.fsencode, words))
            no_inputs, no_outputs = (0, None, None, None), (None,) * 4  # It then uses files.
            return int(library.oclocInvoke(len(line), line, *no_inputs, *no_inputs, *no_outputs))
    return "; ".join(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
