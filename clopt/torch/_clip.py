"""Clipping gradients outside a step."""

from array import ArrayType
from collections.abc import Callable, Iterable

import torch

from clopt._grads import clip_on
from clopt._tensors.overlap import Occupied, refuse_overlap
from clopt._tensors.tensor import Addresses, Tensor
from clopt.torch import _views as views
from clopt.torch._backends import table
from clopt.torch._release.stand_in import StandIn
from clopt.torch._sharding import tensors as sharding

_INSTEAD = "pass max_grad_norm to the optimizer, or use torch's own function"


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Clip gradients in place, as `torch.nn.utils.clip_grad_norm_` does, and return their norm.

    `norm_type` is 1, 2 or inf. The norm is float32 or wider, and if it is not finite, the gradients
    stay as they are. Raises ValueError for sharded gradients, or those on several devices.
    """
    params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if any(isinstance(param.grad, StandIn) for param in params):
        # torch's own function asks each stand-in for its norm, and is refused if it has to clip.
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite)
    clip = _untraced_clip if torch.compiler.is_compiling() else _clip
    norm = clip(params, max_norm, float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm is non-finite ({norm}), so they cannot be clipped")
    return norm


def _clip(params: list[torch.Tensor], max_norm: float, kind: float) -> torch.Tensor:
    grads = _gradients(params)
    if pairs := [label for label, grad in grads.items() if grad.is_complex() and kind != 2]:
        raise ValueError(f"{pairs[0]} is complex, so norm_type must be 2; or use torch's function")
    where = next((grad.device for grad in grads.values()), torch.device("cpu"))
    tensors = [_described(label, views.local(grad), where) for label, grad in grads.items()]
    starts, sizes = [t.start for t in tensors], [t.layout.high for t in tensors]
    if tensors and not Occupied().has_room(starts, sizes):
        refuse_overlap(tensors, (), "it would be scaled twice, so list it once")
    device = table.device_at(where, _INSTEAD)
    if table.on_host(where):
        arrays = [views.host_array(tensor.layout, tensor.start) for tensor in tensors]
        norm = clip_on(device, arrays, max_norm, kind, torch.from_numpy).prod()
    else:
        batch = Addresses(tuple(tensor.layout for tensor in tensors), ArrayType("Q", starts))
        norm = clip_on(device, batch, max_norm, kind, lambda pair: pair.tensor.prod())
    torch.autograd.graph.increment_version(list(grads.values()))
    return norm


_untraced_clip: Callable[..., torch.Tensor] = torch._disable_dynamo(_clip)  # type: ignore[attr-defined]


def _gradients(params: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
    grads = {}
    for index, param in enumerate(params):
        if sharding.is_sharded(param) or views.is_distributed(param):
            raise ValueError(f"params[{index}] is shared among ranks; {_INSTEAD}")
        if (grad := param.grad) is not None and grad.numel() and not grad._is_zerotensor():
            grads[f"grads[{index}]"] = grad.conj() if grad.is_conj() else grad  # the same memory
    return grads


def _described(label: str, grad: torch.Tensor, where: torch.device) -> Tensor:
    views.require_plain(label, grad, "pass max_grad_norm to the optimizer, which clips those too")
    views.require_memory(label, grad)
    if grad.device != where:
        raise ValueError(f"{label} is on {grad.device} and others on {where}; {_INSTEAD}")
    return Tensor(label, grad, views.layout(grad), None, grad.data_ptr())
