"""A small network that predicts a byte from the eight before it, wholly on the device."""

import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl
from pyopencl.array import empty

import clopt

CONTEXT, HIDDEN = 8, 256


def initial_weights(seed=0):
    rng = np.random.default_rng(seed)
    return {
        "embeddings": rng.normal(0, 0.3, (CONTEXT * 256, HIDDEN)).astype(np.float32),
        "output": rng.normal(0, 0.02, (HIDDEN, 256)).astype(np.float32),
    }


class ByteModel:
    def __init__(self):
        self.queue = clopt.default_queue()
        # A buffer each, so that the kernels here need no offsets.
        self.params = {name: clopt.to_device(w) for name, w in initial_weights().items()}
        self.grads = {name: clopt.zeros_like(w) for name, w in self.params.items()}
        program = cl.Program(self.queue.context, Path(__file__).with_suffix(".cl").read_text())
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build(["-w", f"-DCONTEXT={CONTEXT}", f"-DHIDDEN={HIDDEN}"])
        self.kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}

    def forward(self, contexts):
        """The logits of the byte that follows each context."""
        rows = len(contexts)
        self.bytes = clopt.to_device(np.ascontiguousarray(contexts))
        self.hidden = empty(self.queue, (rows, HIDDEN), np.float32)
        self.launch(
            "embed", (HIDDEN // 16, rows), self.hidden, self.params["embeddings"], self.bytes
        )
        return self.multiply(self.hidden, self.params["output"])

    def backward(self, d_logits):
        """Fill `grads`, which must be zero, from the gradient of the last logits."""
        self.multiply(self.hidden.T, d_logits, into=self.grads["output"])
        transposed = empty(self.queue, (256, HIDDEN), np.float32)
        self.launch("transpose", (HIDDEN, 256), transposed, self.params["output"])
        d_hidden = self.multiply(d_logits, transposed)
        arguments = self.grads["embeddings"], d_hidden, self.hidden, self.bytes, len(d_logits)
        self.launch("embed_backward", (HIDDEN // 16, CONTEXT), *arguments)

    def loss(self, windows):
        return clopt.cross_entropy(self.forward(windows[:, :-1]), windows[:, -1].astype(np.int32))

    def sample(self, context, length, rng, temperature=0.7):
        text = list(context)
        for _ in range(length):
            logits = self.forward(np.uint8([text[-CONTEXT:]])).get()[0]
            text.append(np.argmax(logits / temperature + rng.gumbel(size=256)))
        return bytes(text)

    def multiply(self, a, b, into=None):
        c = empty(self.queue, (a.shape[0], b.shape[1]), np.float32) if into is None else into
        strides = (stride // 4 for stride in a.strides)
        self.launch("multiply", (c.shape[1] // 16, c.shape[0]), c, a, b, *strides, len(b))
        return c

    def launch(self, name, size, *arguments):
        values = (np.int32(a) if isinstance(a, int) else a.data for a in arguments)
        self.kernels[name](self.queue, size, (16, 1), *values)
