"""Lists in which a pass gathers tensors that have no graph, as hooks do with a teacher's features."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_gradkit.model.attributes import MOST_SEARCHED, TORCHS_OWN


class FeatureLists:
    """A module's empty lists before a pass, which a step that had run to its end would have emptied again.

    A cache is filled in the same way. It comes with a key, such as a length or a shape, and without its entries it
    would never be built again. So the lists are left alone if the pass has set anything else but tensors.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, entries = module, list(_entries(module))
        self._lists = [value for _, value in entries if type(value) in (list, deque) and not value]
        self._keys = _keys(entries)

    def empty(self) -> None:
        for name, (value, length) in _keys(_entries(self._module)).items():
            if name not in self._keys or self._keys[name][0] is not value or self._keys[name][1] != length:
                return
        for each in filter(_ends_in_tensors, self._lists):
            each.clear()


def _entries(module: nn.Module) -> Iterator[tuple[object, Any]]:
    """The module's own attributes, with the entries of a small dict in its place."""
    for name in vars(module).keys() - TORCHS_OWN - {"_current_fx_name"}:
        value = vars(module)[name]
        if isinstance(value, dict) and len(value) <= MOST_SEARCHED:
            yield from (((name, key), each) for key, each in value.items())
        else:
            yield name, value


def _keys(entries: Iterable[tuple[object, Any]]) -> dict[object, tuple[object, int]]:
    """Whatever could say what a cache is for, with its length."""
    return {
        name: (value, len(value) if type(value) in (list, deque, dict, set) else 0)
        for name, value in entries
        if not (isinstance(value, Tensor) or callable(value) or _ends_in_tensors(value))
    }


def _ends_in_tensors(value: Any) -> bool:
    is_sequence = type(value) in (list, tuple, deque) and bool(value)
    return is_sequence and any(isinstance(each, Tensor) for each in tree_leaves(value[-1]))
