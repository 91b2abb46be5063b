"""Keeping torch's optimizers from taking the codes of narrow state for moments."""

from typing import Any

import torch

from clopt._checkpoint.save import codes_in

_OF_CODES = torch.float16, torch.int8, torch.uint8, torch.int16, torch.int32


class Codes(torch.Tensor):
    """In a state dict, numbers that mean nothing without their scales.

    Pickled, or cast as torch's loader casts, they gain an axis, on which torch's step then fails.
    Until then they keep their shape, which a distributed checkpoint compares with its file's.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def to(self, *arguments: Any, **options: Any) -> torch.Tensor:
        moved = super().to(*arguments, **options)
        return moved.unsqueeze(-1) if "dtype" in options else moved.as_subclass(Codes)

    def cpu(self, *arguments: Any, **options: Any) -> torch.Tensor:
        return super().cpu(*arguments, **options).as_subclass(Codes)

    def __deepcopy__(self, _: object) -> torch.Tensor:
        return self.clone().as_subclass(Codes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unsqueeze(-1).__reduce_ex__(protocol)


def mark_codes(entry: dict[Any, Any]) -> None:
    for key in codes_in(entry):
        if type(value := entry[key]) is torch.Tensor and value.dtype in _OF_CODES:
            entry[key] = value.as_subclass(Codes)
