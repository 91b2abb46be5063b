"""Text as bytes, for the examples to learn from."""

import codecs
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read(path=None, encoding=None):
    """A file's text as UTF-8, or without one, the language reference that ships with Python."""
    if path is None:
        # Topics overlap, and a paragraph that was trained on should not also be held out.
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        return " ".join(" ".join(paragraphs).split()).encode()
    data = Path(path).read_bytes()
    if encoding:
        return data.decode(encoding).encode()
    marked = [name for mark, name in MARKS.items() if data.startswith(mark)]
    if not marked and data.count(0) > len(data) / 4:
        marked = ["utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"]
    try:
        return data.decode(marked[0] if marked else "utf-8").encode()
    except UnicodeDecodeError:
        # Each byte stays distinct, so any encoding is learned. Only the sample may look wrong.
        return data.decode("latin-1").encode()


def split(text, length):
    """Every run of `length` bytes: those to train on, and those of each tenth stretch held out."""
    if len(text) < 40 * length:
        raise ValueError(f"the text has {len(text)} bytes, and needs at least {40 * length}")
    stretches = np.array_split(
        np.frombuffer(text, np.uint8), min(len(text) // length // 40, 20) * 10
    )
    held_out = stretches[9::10]
    del stretches[9::10]
    windows = np.lib.stride_tricks.sliding_window_view
    return windows(np.concatenate(stretches), length), windows(np.concatenate(held_out), length)


def batch(windows, size, rng):
    return windows[rng.integers(len(windows), size=size)]
