"""Small output layers and their targets, for the tests of the losses under autograd."""

import pytest
import torch
from streams import stream_named
from torch.utils._python_dispatch import TorchDispatchMode

from clopt.torch._loss import autograd, chunks, kernels

TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
ROWS, FEATURES, CLASSES = 21, 8, 37


@pytest.fixture(params=["host", "cpu-shape", "cuda"])
def where(request, monkeypatch):
    """Chunks are of a few rows, and on a stream the classes are split and padded."""
    monkeypatch.setattr(chunks, "HOST", chunks.HOST._replace(nbytes=1, rows=8))
    monkeypatch.setattr(chunks, "CARD", chunks.Tuning(1, 8, 16))
    return "cpu" if request.param == "host" else stream_named(request.param, monkeypatch).device


def random(where, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(where, dtype).requires_grad_()


def labels(where, *shape, ignored=-100):
    target = torch.randint(CLASSES, shape, generator=torch.Generator().manual_seed(0))
    target.view(-1)[1::4], target.view(-1)[:1] = ignored, CLASSES - 1
    return target.to(where)


def layer(where, dtype=torch.float32, rows=(ROWS,)):
    shapes = (*rows, FEATURES), (CLASSES, FEATURES), (CLASSES,)
    return [random(where, *shape, dtype=dtype) for shape in shapes]


def assert_near(got, wanted, tolerance):
    largest = wanted.abs().max().item() if wanted.numel() else 0
    torch.testing.assert_close(got.double(), wanted, rtol=0, atol=tolerance * largest)


class Work(TorchDispatchMode):
    """Counts multiplications in products, and notes the largest tensor."""

    def __init__(self):
        super().__init__()
        self.multiplications = self.largest = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.clopt.loss.default:
            with self:  # to look inside
                return autograd._evaluate(*arguments[:4], kernels.Settings(*arguments[4:]))
        result = function(*arguments, **options or {})
        if "mm" in function.__name__:
            a, b = [each for each in arguments if isinstance(each, torch.Tensor)][-2:]
            self.multiplications += a.numel() * b.shape[1]
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result
