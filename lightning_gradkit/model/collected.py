"""What a step collects in its module's own attributes: lists that it appends to, and running totals."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_gradkit.model.buffers import LARGEST_COPIED
from lightning_gradkit.ops.foreach import is_plain

# A larger dict is taken for a table that steps only read.
MOST_ENTRIES = 1024
DEEPEST = 3
_TORCHS_OWN = frozenset(vars(nn.Module()))


class Collected:
    """A snapshot of the numbers, small tensors and lists among a module's attributes, also inside plain dicts."""

    def __init__(self, module: nn.Module) -> None:
        self._undo: list[Callable[[], object]] = []
        attributes = vars(module)
        for name, value in attributes.items():
            if name not in _TORCHS_OWN and isinstance(value, (int, float, Tensor, list, dict, type(None))):
                self._undo.append(partial(attributes.__setitem__, name, value))
                self._keep(value, DEEPEST)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, value: Any, depth: int) -> None:
        if type(value) is list:
            self._undo.append(partial(value.__delitem__, slice(len(value), None)))
            members = [item for item in value[:MOST_ENTRIES] if type(item) is list] if _holds_lists(value) else []
        elif type(value) in (dict, defaultdict) and len(value) <= MOST_ENTRIES:
            self._undo += [value.clear, partial(value.update, dict(value))]
            members = list(value.values())
        else:
            if _is_total(value):
                self._undo.append(partial(_put_back, value, value.clone()))
            return
        for member in members if depth else ():
            self._keep(member, depth - 1)


def _holds_lists(items: list[Any]) -> bool:
    """As one list for each loader does. A list of outputs is not searched, since it grows with every step."""
    return bool(items) and type(items[0]) is list


def _is_total(value: object) -> bool:
    return isinstance(value, Tensor) and is_plain(value) and value.numel() <= LARGEST_COPIED and not value.requires_grad


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape == saved.shape and not tensor.equal(saved):
        tensor.copy_(saved)
