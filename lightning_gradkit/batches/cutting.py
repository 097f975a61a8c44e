"""Making a chunk from some of a batch's samples."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.batches import names
from lightning_gradkit.batches.columns import DENSE, ITEMS, NESTED, Rows, as_index, jagged
from lightning_gradkit.batches.containers import Entries
from lightning_gradkit.batches.errors import UnknownLayoutError
from lightning_gradkit.batches.fields import TOO_DEEP, Field, Inventory, is_setting, may_be_shared
from lightning_gradkit.batches.history import History
from lightning_gradkit.batches.lists import is_list
from lightning_gradkit.batches.markers import Marker
from lightning_gradkit.batches.packed import PackedCut
from lightning_gradkit.batches.trees import REMOVED, Tree, tensors_in


class Cut:
    """Notes what stands in for each field, and then copies the batch's containers around those."""

    def __init__(self, found: Inventory, markers: list[Marker], history: History, size: int, rows: Rows) -> None:
        self._found, self._markers, self._history, self._size, self._rows = found, markers, history, size, rows
        self._packed = PackedCut(markers, size, rows, history.uneven)
        self._swaps: dict[int, Any] = {}
        self._edits: dict[int, Entries] = defaultdict(dict)
        self._self_sliced: set[Field] = set()
        self._changed: set[Field] = set()
        self._offsets: dict[int, Tensor] = {}

    def of(self, batch: Any) -> Any:
        for each in self._found.containers:
            self._try_own_slicing(each)
        markers = {marker.field: marker for marker in self._markers}
        # Tensors show what a marker marks, so they come first and the markers last.
        columns = sorted(self._found.columns, key=lambda each: (each in markers, each.is_plain))
        for each in filter(self._is_ours, columns):
            chosen = self._packed.marker(markers[each]) if each in markers else None
            self._swap(each, self._rows_of(each) if chosen is None else chosen)
        for each in filter(self._is_ours, self._found.numbers + self._found.cached):
            self._update(each)
        tree = Tree(batch, self._swaps, self._edits)
        if tree.too_deep:
            raise UnknownLayoutError(TOO_DEEP)
        return tree.copy()

    def _is_ours(self, each: Field) -> bool:
        return self._self_sliced.isdisjoint(each.ancestors)

    def _swap(self, each: Field, chosen: Any) -> None:
        if chosen is not each.value:
            self._swaps[id(each.value)] = chosen
            self._changed.update(each.ancestors)

    def _try_own_slicing(self, each: Field) -> None:
        node, count = each.value, len(self._rows)
        is_own = hasattr(getattr(type(node), "__getitem__", None), "__code__") and not is_list(node)
        if not is_own or each.size not in (None, self._size) or not self._is_ours(each):
            return
        try:
            chosen = node[as_index(self._rows)]
            rows = [len(chosen)] if each.size else [t.size(0) for _, t in tensors_in(chosen) if t.dim()]
        except Exception:  # It takes only keys, or only single rows, so it is cut entry by entry.
            return
        # Slicing every entry alike would miss the packed ones, unless the type knows its own length.
        if type(chosen) is type(node) and count in rows and (each.size or not self._markers):
            self._self_sliced.add(each)
            self._swap(each, chosen)

    def _rows_of(self, each: Field) -> Any:
        """The chosen rows of a field, or its own value if it belongs to the whole batch."""
        if each.is_plain and each.name in names.BATCH_SIZE and each.value[0] == self._size:
            return type(each.value)([len(self._rows), *each.value[1:]])
        if self._is_shared(each):
            return each.value
        if each.doubt:
            raise UnknownLayoutError(each.doubt)
        if each.size is not None and (each.size != self._size or each.path in self._history.uneven):
            return self._rows_of_uneven(each)
        if _links_rows(each):
            raise UnknownLayoutError(f"{each.text} links rows to each other, so it can't be cut between them")
        assert each.column is not None
        try:
            chosen = each.column.select(each.value, self._rows)
        except (UnknownLayoutError, TypeError, IndexError, KeyError, NotImplementedError) as error:
            cause = f"{each.text}, a {type(each.value).__name__}, can't be cut between samples: {error}"
            raise UnknownLayoutError(cause) from error
        if each.column is NESTED and chosen.layout is torch.jagged:
            return self._on_common_offsets(each.value, chosen)
        return self._without_repeats(chosen) if each.column is ITEMS else chosen

    def _is_shared(self, each: Field) -> bool:
        if is_setting(each) and not self._history.collated:
            return True
        if each.size is None:
            return each.is_plain
        if each.path not in self._history.uneven or not self._history.is_steady(each.path):
            return False
        return may_be_shared(each) and not (self._markers and each.name not in names.CONSTANTS and not each.is_plain)

    def _rows_of_uneven(self, each: Field) -> Any:
        if (chosen := self._packed.values(each)) is not None:
            return chosen
        # A mask beside packed samples belongs to their positions, so it does not broadcast.
        is_named = may_be_shared(each) and not (self._markers and each.name in names.BROADCAST)
        if self._history.is_steady(each.path) and (is_named or self._history.is_metadata(each)):
            return each.value
        if each.size == self._size:
            raise UnknownLayoutError(f"{each.text} is as long as this batch only by chance, as earlier batches show")
        raise UnknownLayoutError(
            f"the batch's entries differ in their first dimension ({each.text} has {each.size}, for {self._size} "
            "samples), and no offsets or lengths say which rows are whose"
        )

    def _on_common_offsets(self, whole: Any, chosen: Any) -> Tensor:
        """Jagged tensors can be combined only if they share one tensor of offsets, as inputs and targets may."""
        offsets = self._offsets.setdefault(id(whole.offsets()), chosen.offsets())
        ragged = next(dim for dim, size in enumerate(chosen.shape) if not isinstance(size, int))
        return jagged(chosen.values(), offsets, ragged, offsets.diff().tolist())

    def _without_repeats(self, samples: Any) -> Any:
        """A sample that is chosen twice gets containers of its own, or an edit to each would be made twice."""
        if len(set(self._rows)) == len(self._rows):
            return samples
        outer = {id(each.value) for each in self._found.containers + self._found.columns}
        copies = [Tree(sample, closed=outer).copy() for sample in samples]
        if isinstance(samples, tuple):
            return tuple.__new__(type(samples), copies)
        samples[:] = copies
        return samples

    def _update(self, each: Field) -> None:
        """Bring a number that describes the batch, such as `batch_size` or `max_length`, in line with the chunk."""
        if each.parent not in self._changed or each.parent is None:
            return
        old, count = each.value, len(self._rows)
        is_size = each.name in names.BATCH_SIZE or (each.parent.size is not None and each.name in names.OWN_LENGTH)
        new: Any
        if each in self._found.cached:
            new = REMOVED
        elif isinstance(old, torch.Size):
            new = torch.Size([count, *old[1:]]) if is_size and old[:1] == (self._size,) else old
        else:
            number = count if is_size and old == self._size else self._packed.number(each)
            new = old if number is None else old.new_tensor(number) if isinstance(old, Tensor) else number
        self._edits[id(each.parent.value)][each.path[-1]] = new


def _links_rows(each: Field) -> bool:
    shape: tuple[int, ...] = getattr(each.value, "shape", ()) if each.column is not NESTED else ()
    is_square = len(shape) == 2 and shape[0] == shape[1]
    if each.name in names.PAIRWISE or (isinstance(each.value, Tensor) and each.column not in (DENSE, NESTED)):
        return is_square
    is_integer = isinstance(each.value, Tensor) and each.value.dtype in (torch.int32, torch.int64)
    return each.name in names.LINKS and is_integer and (len(shape) == 1 or (len(shape) == 2 and 2 in shape))
