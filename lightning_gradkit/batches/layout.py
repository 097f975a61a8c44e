"""Finding the samples in a batch, and cutting a batch between them."""

from collections import UserDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_gradkit.batches.columns import DENSE
from lightning_gradkit.batches.containers import GRAPH, container_for
from lightning_gradkit.batches.cutting import Cut
from lightning_gradkit.batches.errors import TimeMajorError, UnknownLayoutError
from lightning_gradkit.batches.fields import Field, Inventory, Path, Surveyor, is_setting, may_be_shared
from lightning_gradkit.batches.forecasts import without_spare_padding
from lightning_gradkit.batches.history import History
from lightning_gradkit.batches.markers import Marker, MarkerFinder, Marks
from lightning_gradkit.ops.memory import is_out_of_memory

__all__ = ["BatchReader", "UnknownLayoutError"]

_SCALARS = frozenset({str, int, float, bool, type(None)})


class BatchReader:
    """Reads the layout of one loader's batches. It learns from each, so give it the whole batch before its chunks.

    Every method raises `UnknownLayoutError`, with the cause, where it would have to guess. A chunk may
    share tensors with its batch, but no container.

    Args:
        batch_size: The loader's batch size, if it has one.
        collated: Whether torch's default collation made the batches, whose lists are always fields.
        combined: Whether a batch holds one batch from each of several loaders.
    """

    def __init__(self, batch_size: int | None = None, collated: bool = False, combined: bool = False) -> None:
        self.start_over(batch_size, collated, combined)

    def start_over(self, batch_size: int | None, collated: bool, combined: bool) -> None:
        """Forget all that earlier batches have shown, since another loader follows."""
        self.batch_size = batch_size
        self.collated = collated
        self._combined = combined
        self._surveyor = Surveyor(batch_size, collated, combined)
        self._finder = MarkerFinder(batch_size, collated)
        self._history = History(collated)
        self._first, self._time_major = True, False
        self._anchors: set[Path] = set()
        self._simple_keys: tuple[Any, ...] | None = None

    def size(self, batch: Any) -> int:
        """The number of samples."""
        keys, size = _simple_layout(batch)
        if size and keys == self._simple_keys and size <= (self.batch_size or size):
            return size
        with _explained(batch):
            found, markers, counted = self._read(batch)
        if size == counted and not markers and all(each.path or each.column is DENSE for each in found.columns):
            self._simple_keys = keys
        return counted

    def halves(self, batch: Any) -> tuple[Any, Any]:
        size = self.size(batch)
        if size < 2:
            raise UnknownLayoutError("the batch has fewer than two samples")
        middle = (size + 1) // 2
        return self.take(batch, 0, middle), self.take(batch, middle, size)

    def take(self, batch: Any, start: int, stop: int) -> Any:
        """The samples from `start` up to `stop`."""
        return self.select(batch, range(start, stop))

    def select(self, batch: Any, rows: Sequence[int]) -> Any:
        """The samples at `rows`, in that order. There must be at least one, and one may come more than once."""
        with _explained(batch):
            found, markers, size = self._read(batch, thorough=True)
        rows = [int(row) for row in rows]
        if not rows or min(rows) < 0 or max(rows) >= size:
            raise IndexError(f"`rows` must be one or more of 0 to {size - 1}, but it is {rows}.")
        with _explained(batch):
            chunk = Cut(found, markers, self._history, size, rows).of(batch)
            self._verify(chunk, len(rows), {each.path for each in found.containers if each.size == size})
        return without_spare_padding(chunk)

    def _verify(self, chunk: Any, wanted: int, sized: set[Path]) -> None:
        """An object may keep its length, or its samples, where they can't be seen."""
        found, _, size = self._read(chunk)
        stale = next(
            (each for each in found.containers if each.path in sized and each.size not in (None, wanted)), None
        )
        if stale or size != wanted:
            culprit = stale or Field(chunk, size=size)
            raise UnknownLayoutError(
                f"{culprit.text}, a {type(culprit.value).__name__}, has no slicing of its own, and counts "
                f"{culprit.size} samples when its entries are cut to {wanted}"
            )

    def _read(self, batch: Any, *, thorough: bool = False) -> tuple[Inventory, list[Marker], int]:
        found = self._surveyor.survey(batch)
        markers = self._finder.find(found.columns, thorough=thorough)
        first, self._first = self._first, False
        if first and self.batch_size:
            full = [each for each in found.columns + found.containers if each.size == self.batch_size]
            self._anchors = {each.path for each in full if not is_setting(each)}
        size = self._count(found, markers)
        if not markers and self._is_time_major(found, size, first):
            raise TimeMajorError("its samples seem to lie along dimension 1, and not along dimension 0")
        self._history.note(found.columns, size)
        return found, markers, size

    def _count(self, found: Inventory, markers: list[Marker]) -> int:
        voters = _voters(found)
        # The kinds of marker that need no read from the device come first.
        counts = (marker.count() for marker in sorted(markers, key=lambda marker: marker.marks.value))
        if not self._combined and (count := next(filter(None, counts), None)):
            return count
        packed = {marker.field.size for marker in markers if marker.marks is Marks.SAMPLE_IDS}
        voters = [each for each in voters if each.size not in packed] or voters
        anchored = [each for each in found.columns + found.containers if each.path in self._anchors and each.size]
        agree = len({each.size for each in voters}) == 1
        if anchored and not (agree and any(each.path in self._anchors for each in voters)):
            # These had the loader's batch size in the first batch. Only a short batch makes them differ.
            return min(each.size or 0 for each in anchored)
        outside = voters if agree or self._combined else [each for each in voters if not each.is_in_object]
        if len({each.size for each in outside}) == 1:
            return outside[0].size or 0
        if voters:
            listed = ", ".join(f"{each.text} has {each.size}" for each in voters[:6])
            raise UnknownLayoutError(f"the batch's entries differ in their first dimension ({listed})")
        if any(container_for(type(each.value)) is GRAPH for each in found.columns):
            return 1
        doubt = next((each.doubt for each in found.columns if each.doubt), None)
        raise UnknownLayoutError(doubt or "the batch holds no tensor or list of samples")

    def _is_time_major(self, found: Inventory, size: int, first: bool) -> bool:
        """Only a loader's last batch may be short, and none may be long."""
        if self.batch_size and not self.collated and (size > self.batch_size or (first and size != self.batch_size)):
            widths = {each.value.shape[1] for each in found.columns if each.column is DENSE and each.value.ndim > 1}
            self._time_major |= widths == {self.batch_size}
        return self._time_major


def _voters(found: Inventory) -> list[Field]:
    """The fields that are the best evidence of the batch's size. An object with a length speaks for its entries."""
    ranks: dict[Field, int] = {}
    has_length = any(each.size is not None for each in found.containers)
    for each in found.columns:
        rank = 3 if is_setting(each) else 2 if may_be_shared(each) else 1 if each.is_plain else 0
        above = [up for up in each.ancestors if up.size is not None] if has_length else []
        voter = above[-1] if above else each
        if voter.size is not None:
            ranks[voter] = min(rank, ranks.get(voter, rank))
    ranks = {each: 2 for each in found.containers if each.size is not None} | ranks
    best = min(ranks.values(), default=0)
    return [each for each, rank in ranks.items() if rank == best]


def _simple_layout(batch: Any) -> tuple[tuple[Any, ...], int | None]:
    """The keys and size of a flat batch whose entries agree: a short cut, since the size is asked in every step."""
    kind = type(batch)
    entries = batch if kind is dict else vars(batch).get("data") if issubclass(kind, UserDict) else None
    if type(entries) is dict:
        keys, sizes = tuple(entries), {_length(v) for v in entries.values() if type(v) not in _SCALARS}
    else:
        values = batch if kind in (list, tuple) else (batch,)
        keys, sizes = (len(values),), {_length(value) if type(value) is Tensor else None for value in values}
    # A single row may hold several packed sequences.
    return (kind, *keys), sizes.pop() if len(sizes) == 1 and (sizes != {1} or entries is None) else None


def _length(value: Any) -> int | None:
    if type(value) is Tensor:
        return value.shape[0] if not value.is_nested and value.ndim else None
    return len(value) if type(value) is list and value and type(value[0]) in _SCALARS else None


@contextmanager
def _explained(batch: Any) -> Iterator[None]:
    """A batch's own code runs while it is read, and may raise anything."""
    try:
        yield
    except UnknownLayoutError:
        raise
    except Exception as error:
        what = "memory ran out" if is_out_of_memory(error) else f"{type(error).__name__} was raised ({error})"
        raise UnknownLayoutError(f"{what} while the batch, a {type(batch).__name__}, was taken apart") from error
