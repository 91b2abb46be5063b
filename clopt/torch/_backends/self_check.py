"""A few known answers through the real path, before a card of an untried kind gets any weight."""

import math
import platform
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import clopt
from clopt._devices.cards.card import Card
from clopt._devices.cards.unavailable import UnavailableError
from clopt._devices.device import Device
from clopt._known_answers import Pairs, fault_in
from clopt._params.backend import Backend
from clopt._programs import disk
from clopt.torch._backends.array import TensorArray
from clopt.torch._backends.base import TorchBackend
from clopt.torch._backends.vendors import VENDORS

Families = Mapping[str, Callable[[Device, torch.device], Pairs]]

_SIZE = 9001  # several work-groups, and a ragged end
_CLASSES = 1501
_BALLAST = 2**22, 32  # elements and passes: they keep torch's stream busy for a while


def report(card: Card) -> dict[str, str]:
    """What a bug report needs."""
    versions = {"torch": str(torch.__version__), "clopt": clopt.__version__}
    return card.facts | versions | {"system": platform.platform()}


def require_pass(card: Card, stream: Device, where: torch.device, families: Families) -> None:
    """Raises UnavailableError if an answer is wrong. A pass is remembered on disk."""
    if card.compiler.is_proven or disk.read(key := disk.key_of(*families, report(card))):
        return
    if stream.capturing():
        raise UnavailableError(
            "clopt checks a card at its first use, which a graph cannot capture; run the same "
            "call once before the capture"
        )
    if fault := first_fault(stream, where, families):
        facts = "".join(f"  {name}: {value}\n" for name, value in report(card).items())
        raise UnavailableError(
            "the card failed clopt's self-check, and no weight was touched. Please report this:\n"
            f"  fault: {fault}\n{facts}Until that is mended, clopt's kernels cannot run there"
        )
    disk.write(key, b"passed")


def first_fault(stream: Device, where: torch.device, families: Families) -> str | None:
    # On a stream of its own, so that a launch on the default one would be out of order.
    module = VENDORS[where.type].module
    with torch.inference_mode(False), torch.no_grad(), module.stream(module.Stream(where)):
        for name, family in families.items():
            if fault := fault_in(family(stream, where)):
                return f"{name}: {fault}"
    return None


def steps(stream: Device, where: torch.device, backend: TorchBackend | None = None) -> Pairs:
    """With equal gradients at each step, Adam moves each weight by the rate, in any format.

    With a `backend`, the first two steps are taken as buckets of gradient release.
    """
    start, signs = 8 + np.arange(_SIZE) % 7, np.where(np.arange(_SIZE) % 3, 1, -1)
    weight, direction = (_placed(x, torch.bfloat16, where) for x in (start, signs))
    grad = 2 * direction
    options = {"lr": 0.25, "master_bits": 24, "state_dtype": "int8", "max_grad_norm": 1}
    optimizer = clopt.Adam.__new__(clopt.Adam)
    optimizer._set_up(_arrays(stream, weight), options, lambda device: backend or Backend(device))

    def step(grad: torch.Tensor) -> clopt.StepResult:
        if backend is None:
            return optimizer.step(_arrays(stream, grad))
        backend.start_bucket(grad)
        result = optimizer._stepper.step(_arrays(stream, grad), ends=False)
        backend.join_buckets()
        return result

    yield step(grad).grad_norm, 2 * math.sqrt(_SIZE)
    yield _on_host(weight), start - 0.25 * signs

    # Nothing is left to compile, so this step is enqueued at once. Its gradient's new address has
    # to be uploaded. Without that, or out of turn, it would meet a gradient of 0.
    grad.zero_()
    later, ballast = (
        torch.zeros_like(grad),
        torch.zeros(_BALLAST[0], dtype=torch.float32, device=where),
    )
    for _ in range(_BALLAST[1]):
        ballast += 1
    torch.add(direction, direction, out=later)
    step(later)
    # A step on another stream must wait for that one, and torch's copy for both.
    module = VENDORS[where.type].module
    with module.stream(module.Stream(where)):
        optimizer.step(_arrays(stream, later))
        moved = _on_host(weight.clone())
    yield moved, start - 0.75 * signs


def _loss(stream: Device, where: torch.device) -> Pairs:
    """The exponentials of these logits are 1 to n, so their sum is n (n + 1) / 2."""
    exps = np.arange(1.0, _CLASSES + 1)
    logits = _placed(np.log([exps] * 3), torch.float32, where)
    targets = torch.tensor([0, -100, _CLASSES - 1], device=where)
    scores, labels = _arrays(stream, logits, targets)
    losses = clopt.cross_entropy(scores, labels, grad=scores, reduction="none")
    chances = exps / exps.sum()
    yield losses, -np.log(chances[[0, 1, -1]]) * [1, 0, 1]
    yield _on_host(logits), (chances - np.eye(_CLASSES)[[0, 1, -1]]) * [[1], [0], [1]]


def _placed(values: NDArray[Any], dtype: torch.dtype, where: torch.device) -> torch.Tensor:
    return torch.from_numpy(values).to(dtype).to(where)  # The card may have no float64.


def _arrays(stream: Device, *tensors: torch.Tensor) -> list[Any]:
    return [TensorArray(stream, tensor) for tensor in tensors]


def _on_host(tensor: torch.Tensor) -> object:
    return tensor.float().cpu().numpy()


FAMILIES: Families = {"steps": steps, "loss": _loss}
