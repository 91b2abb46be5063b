"""Fitting a saved group to torch's distributed checkpoints.

Those use one state dict in two ways. To save, they write each of its values. To load, they fill
each of its values from the file, and fail if the file lacks one. An empty dict counts as no value.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from clopt._checkpoint.matching import is_placeholder
from clopt._checkpoint.save import guarded_decay
from clopt.torch._callers import called_from

_PACKAGE = "torch.distributed.checkpoint"


class SavedGroup(dict[str, Any]):
    """A group that shows more options to the writer of a distributed checkpoint.

    torch's optimizers need `foreach` and the like in the file. They cannot be ordinary keys, as
    clopt could then not load the files of its earlier releases, which lack them.
    """

    peer: type[torch.optim.Optimizer] | None = None
    has_codes = False

    def items(self) -> Any:
        if not (self.peer and called_from(f"{_PACKAGE}.state_dict_saver")):
            return super().items()
        defaults = self.peer([torch.empty(1, 1)]).defaults  # type: ignore[call-arg]
        given = {name: value for name, value in super().items() if not is_placeholder(value)}
        return (defaults | given | self._guard()).items()

    def _guard(self) -> dict[str, Any]:
        """Makes torch's optimizers fail, which would take narrow state's codes for moments."""
        if not (self.peer and self.has_codes) or isinstance(self["weight_decay"], tuple):
            return {}
        return {"weight_decay": guarded_decay(self["weight_decay"])}

    def __deepcopy__(self, memo: dict[int, Any]) -> "SavedGroup":
        twin = SavedGroup(copy.deepcopy(dict(self), memo))
        twin.peer, twin.has_codes = self.peer, self.has_codes
        return twin

    def __reduce__(self) -> Any:
        """As a kind of dict that `torch.load` opens without being told to trust the file."""
        return OrderedDict, (), None, None, iter(self.items())


def saved_group(
    group: Mapping[str, Any],
    unsaved: Iterable[str],
    optional: Iterable[str],
    peer: type[torch.optim.Optimizer] | None,
    has_codes: bool,
) -> SavedGroup:
    """The group without its `unsaved` keys. A distributed checkpoint also loses the `optional`.

    `peer` is torch's optimizer of the same name, if it has one.
    """
    saved = SavedGroup(group)
    saved.peer, saved.has_codes = peer, has_codes
    if called_from(f"{_PACKAGE}.state_dict"):
        # When torch unflattens a dict, it looks up every key of the live groups.
        saved |= {name: {} for name in saved.keys() & {*unsaved, *optional}} | saved._guard()
    else:
        for name in saved.keys() & unsaved:
            del saved[name]
    return saved
