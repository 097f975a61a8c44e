"""Modules' plain attributes, in which steps keep counters, running totals and lists of outputs."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from numbers import Number
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric
from typing_extensions import override

from lightning_gradkit.ops.foreach import is_plain

# These bound a snapshot's cost, however much a module has collected. A longer list is only cut back to its length.
MOST_ENTRIES = 4096
MOST_OBJECTS = 512
MOST_VALUES = 1 << 22
# A longer list is taken for one of finished outputs, and its entries are not looked into.
MOST_SEARCHED = 16

TORCHS_OWN = frozenset(vars(nn.Module()))
_MUTABLE = (Tensor, np.ndarray, list, dict, set, deque)
_DATA = (*_MUTABLE, Number, str, type(None))


class _Kept(NamedTuple):
    """An object in the attribute of this name, and how to put its contents back."""

    name: str
    is_same: Callable[[], bool]
    restore: Callable[[], object]


class AttributeSnapshot:
    """What each attribute is bound to, and the contents of the containers, tensors and arrays among them.

    Forward hooks that are added later go too, since the attribute that says that they are there is put back.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._bindings = [(vars(module), dict(vars(module))) for module in modules]
        self._hooks = [(table, set(table)) for m in modules for table in (m._forward_hooks, m._forward_pre_hooks)]
        self._kept: list[_Kept] = []
        self._values_left = MOST_VALUES
        attributes = (item for module in modules if not isinstance(module, Metric) for item in vars(module).items())
        own = ((name, self._contents(value)) for name, value in attributes if name not in TORCHS_OWN)
        found = [(name, value) for name, value in own if isinstance(value, _MUTABLE)]
        for name, value in found:  # it grows, so that the outer objects come first
            members = self._keep(name, value)
            if (room := MOST_OBJECTS - len(found)) > 0:
                found += islice(
                    ((name, each) for each in map(self._contents, members) if isinstance(each, _MUTABLE)), room
                )

    def restore(self) -> None:
        for live, saved in self._bindings:
            _refill(live, saved)
        for table, earlier in self._hooks:
            for key in table.keys() - earlier:
                del table[key]
        for kept in self._kept:
            if not kept.is_same():  # some containers forbid writes
                kept.restore()

    def changed(self) -> list[str]:
        """The names of the numbers, tensors and containers that are no longer as they were."""
        rebound = [
            name
            for live, saved in self._bindings
            for name, value in saved.items()
            if live.get(name) is not value and (isinstance(value, Number) or is_total(value))
        ]
        return list(dict.fromkeys([*rebound, *(kept.name for kept in self._kept if not kept.is_same())]))

    def _contents(self, value: Any) -> Any:
        """What is looked into in the value's place."""
        return value

    def _keep(self, name: str, value: Any) -> Sequence[object]:
        """Returns what the value holds that may change too."""
        if isinstance(value, (Tensor, np.ndarray)):
            self._keep_values(name, value)
            return ()
        if (length := len(value)) > MOST_ENTRIES:
            if isinstance(value, list):
                cut_back = partial(value.__delitem__, slice(length, None))
                self._kept.append(_Kept(name, lambda: len(value) == length, cut_back))
            return ()
        saved, members = dict(value) if isinstance(value, dict) else list(value), _members(value)
        self._kept.append(_Kept(name, partial(_holds, value, members), partial(_refill, value, saved)))
        return members if isinstance(value, dict) or length <= MOST_SEARCHED else ()

    def _keep_values(self, name: str, value: Tensor | np.ndarray) -> None:
        is_kept = is_total(value) if isinstance(value, Tensor) else value.flags.writeable and value.dtype.kind in "iuf"
        if not is_kept or (size := math.prod(value.shape)) > self._values_left:
            return
        self._values_left -= size
        if isinstance(value, Tensor):
            copy = value.clone()
            self._kept.append(_Kept(name, partial(_is_as_saved, value, copy), partial(_put_back, value, copy)))
        else:
            array = value.copy()
            is_same = partial(np.array_equal, value, array, equal_nan=True)
            self._kept.append(_Kept(name, is_same, partial(np.copyto, value, array)))


class MeterSnapshot(AttributeSnapshot):
    """Also looks into small objects of plain data, such as meters."""

    @override
    def _contents(self, value: Any) -> Any:
        if isinstance(value, _DATA) or type(fields := getattr(value, "__dict__", None)) is not dict or callable(value):
            return value
        return fields if len(fields) <= MOST_SEARCHED and all(map(_is_small_data, fields.values())) else value


def _is_small_data(value: Any) -> bool:
    """A data set or a vocabulary would be copied in every batch."""
    if isinstance(value, (Tensor, np.ndarray)):
        return not getattr(value, "is_nested", False) and math.prod(value.shape) <= MOST_ENTRIES
    return len(value) <= MOST_SEARCHED if isinstance(value, (dict, set)) else isinstance(value, _DATA)


def _members(container: Any) -> list[object]:
    return list(container.values() if isinstance(container, dict) else container)


def _holds(container: Any, members: list[object]) -> bool:
    return len(container) == len(members) and all(map(is_, _members(container), members))


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(saved)


def is_total(value: object) -> bool:
    """FSDP1 leaves views of its parameters among the attributes, and frees their memory. `vmap`'s have none."""
    if not isinstance(value, Tensor) or not is_plain(value) or value.requires_grad or value.is_meta:
        return False
    return value._base is None and torch._C._has_storage(value) and value.untyped_storage().nbytes() >= value.nbytes > 0


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    (tensor if tensor.grad_fn is None else tensor.detach_()).data.copy_(saved)


def _is_as_saved(tensor: Tensor, saved: Tensor) -> bool:
    """Also if it can't be put back."""
    if tensor.grad_fn is not None:  # a loss has been added to it
        return False
    can_write = is_total(tensor) and (torch.is_inference_mode_enabled() or not tensor.is_inference())
    if not can_write or (tensor.shape, tensor.dtype, tensor.device) != (saved.shape, saved.dtype, saved.device):
        return True
    return tensor.equal(saved)
