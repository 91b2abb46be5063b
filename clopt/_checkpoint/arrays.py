"""Reading and checking the arrays of a saved entry."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clopt._dtypes import BFLOAT16, INT16
from clopt._errors import CheckpointError, ShapeError
from clopt._ops import formats
from clopt._ops.formats import Format
from clopt._params.state import Entry
from clopt._tensors.layout import Order


def read(label: str, key: str, value: Any) -> NDArray[Any]:
    """A NumPy array from one, a number, or a torch tensor, without importing torch."""
    try:
        if not hasattr(value, "detach"):
            return np.asarray(value)
        tensor = value.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":
            return np.asarray(
                tensor.view(tensor.new_zeros(()).short().dtype).numpy().view(BFLOAT16)
            )
        return np.asarray(tensor.numpy())
    except (RuntimeError, TypeError, ValueError) as error:  # It may be sparse, or have no memory.
        raise CheckpointError(f"the saved {key} of {label} cannot be read: {error}") from error


def format_of(label: str, name: str, moment: int | None, entry: Entry) -> Format:
    """The declared format whose planes the entry has."""
    candidates = formats.for_saved_state(moment)
    suffixes = {p.suffix for each in candidates for p in each.planes if name + p.suffix in entry}
    scales = entry.get(f"{name}_scale", np.zeros(0))
    negative = scales.dtype == BFLOAT16 and bool((scales.view(INT16) < 0).any())
    for format in candidates:
        has_planes = suffixes == {plane.suffix for plane in format.planes}
        has_signs = not format.packed or format.negative_scales == negative
        if format.dtype == entry[name].dtype and has_planes and has_signs:
            return format
    if len(suffixes) > 1:
        raise CheckpointError(
            f"{name} of {label} has scales beside it, but is {entry[name].dtype}, and so not their "
            "codes. Codes that were cast are lost: give torch's optimizers a "
            "state_dict(portable=True). If you replaced them with numbers, remove the scales"
        )
    raise CheckpointError(
        f"{name} of {label} was saved as {entry[name].dtype}, in no format that it can have"
    )


def require(
    label: str, entry: Mapping[str, NDArray[Any]], key: str, shape: Order, dtypes: Sequence[Any]
) -> None:
    array = entry[key]
    if array.shape != shape:
        message = f"{key} of {label} was saved with shape {array.shape}, not {shape}"
        raise ShapeError(message, label)
    if array.dtype not in dtypes:
        raise CheckpointError(f"{key} of {label} was saved as {array.dtype}, not {dtypes[0]}")
