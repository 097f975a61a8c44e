"""Finding the samples in a batch, and cutting a batch between them."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_gradkit.batches.trees import children, rebuilt, tensors_in

# A list of look-alike tensors this short is taken for fields, such as [input, target].
MOST_FIELDS = 4

Path = tuple[Any, ...]


class UnknownLayoutError(ValueError):
    """The batch does not show where one sample ends and the next begins."""


@dataclass
class Plan:
    """How many samples a part of a batch holds (None if it is shared by all), and how to take a range of them."""

    size: int | None
    take: Callable[[int, int], Any]
    obstacle: str | None = None


class BatchReader:
    """Reads the layout of one loader's batches.

    A list is the hard case: it may hold fields, as `[x, y]`, or samples, as `[image0, image1]`.

    Args:
        batch_size: The loader's batch size, if it has one.
        collated: Whether torch's default collation made the batches, whose lists are always fields.
        combined: Whether a batch holds one batch from each of several loaders.
    """

    def __init__(self, batch_size: int | None = None, collated: bool = False, combined: bool = False) -> None:
        self.batch_size = batch_size
        self.collated = collated
        self._first, self._time_major = True, False
        self._holds_samples: dict[Path, bool] = {(): False} if combined else {}

    def size(self, batch: Any) -> int:
        size = _size_of_plain_dict(batch) or self._plan(batch, (), None).size
        if size is None and children(batch) is None:
            size = self._size_of_object(batch)
        if size is None:
            raise UnknownLayoutError(f"the batch, a {type(batch).__name__}, holds no tensor or list of samples")
        if self._is_time_major(batch, size):
            raise UnknownLayoutError("its samples seem to lie along dimension 1, and not along dimension 0")
        return size

    def _is_time_major(self, batch: Any, size: int) -> bool:
        """Only a loader's last batch may be short, and none may be long."""
        first, self._first = self._first, False
        if self.batch_size and not self.collated and (size > self.batch_size or (first and size != self.batch_size)):
            widths = {tensor.size(1) for _, tensor in tensors_in(batch) if tensor.dim() > 1 and not tensor.is_nested}
            self._time_major |= widths == {self.batch_size}
        return self._time_major

    def halves(self, batch: Any) -> tuple[Any, Any]:
        size, plan = self.size(batch), self._plan(batch, (), None)
        if plan.obstacle:
            raise UnknownLayoutError(f"the batch holds a {plan.obstacle}, which can't be cut between samples")
        middle = (size + 1) // 2
        return plan.take(0, middle), plan.take(middle, size)

    def _size_of_object(self, batch: Any) -> int | None:
        if isinstance(graphs := getattr(batch, "num_graphs", None), int):  # PyTorch Geometric
            return graphs
        size = self._plan(getattr(batch, "__dict__", None), ("__dict__",), None).size
        return len(batch) if size is None and isinstance(batch, Sized) and not _is_scalar(batch) else size

    def _plan(self, node: Any, path: Path, known: int | None) -> Plan:
        if isinstance(node, (Tensor, np.ndarray)) and node.ndim:
            if isinstance(node, Tensor) and (node.is_nested or node.is_sparse_csr):
                return Plan(node.size(0), lambda *_: node, "nested or compressed tensor")
            if isinstance(node, Tensor) and node.is_sparse:
                return Plan(len(node), lambda start, stop: node.narrow_copy(0, start, stop - start))
            return Plan(len(node), lambda start, stop: node[start:stop])
        if isinstance(node, PackedSequence):
            return Plan(int(node.batch_sizes[0]), lambda *_: node, "PackedSequence")
        entries = children(node)
        if entries is None:
            return Plan(None, lambda *_: node, None if _is_scalar(node) else type(node).__name__)
        if type(node) in (list, tuple) and self._is_samples(node, path, known):
            return Plan(len(node), lambda start, stop: node[start:stop])
        return self._fields(node, entries, path, known)

    def _fields(self, node: Any, entries: dict[Any, Any], path: Path, known: int | None) -> Plan:
        if known is None:
            known = next((v.size(0) for v in entries.values() if isinstance(v, Tensor) and v.dim()), None)
        plans = {key: self._plan(value, (*path, key), known) for key, value in entries.items()}
        sizes = {key: plan.size for key, plan in plans.items() if plan.size is not None}
        if len(set(sizes.values())) > 1:
            listed = ", ".join(f"{key!r} has {size}" for key, size in list(sizes.items())[:6])
            raise UnknownLayoutError(f"the batch's entries differ in their first dimension ({listed})")
        return Plan(
            next(iter(sizes.values()), None),
            lambda start, stop: rebuilt(node, {key: plan.take(start, stop) for key, plan in plans.items()}),
            next((plan.obstacle for plan in plans.values() if plan.obstacle), None),
        )

    def _is_samples(self, items: list[Any] | tuple[Any, ...], path: Path, known: int | None) -> bool:
        if not items:
            return False
        if all(isinstance(item, (str, bytes, Number)) for item in items):
            return True
        if self.collated or len({_signature(item) for item in items}) > 1:
            return False
        if path not in self._holds_samples:
            self._holds_samples[path] = self._judge(items, known)
        return self._holds_samples[path]

    def _judge(self, items: list[Any] | tuple[Any, ...], known: int | None) -> bool:
        """Decide from the first batch, which is a full one, whether look-alike items are samples."""
        try:
            as_fields = BatchReader(collated=True).size(items) if _has_arrays(items[0]) else None
        except UnknownLayoutError:
            as_fields = None
        expected = known or self.batch_size
        if expected is not None and (len(items) == expected) != (as_fields == expected):
            return len(items) == expected
        if as_fields is None:
            return expected is None or len(items) <= expected
        if len(items) > MOST_FIELDS:
            raise UnknownLayoutError(
                f"a list of {len(items)} look-alike entries may hold {len(items)} samples, or fields of {as_fields}"
            )
        return False


def _size_of_plain_dict(batch: Any) -> int | None:
    """A short cut for the commonest batch, since the size is asked in every step."""
    if type(batch) is not dict or not all(type(value) is Tensor and value.dim() for value in batch.values()):
        return None
    sizes = {value.size(0) for value in batch.values()}
    return sizes.pop() if len(sizes) == 1 else None


def _is_scalar(leaf: Any) -> bool:
    """Whether a leaf that has no batch dimension belongs to all samples alike."""
    return leaf is None or isinstance(leaf, (Tensor, np.ndarray, np.generic, Number, str, bytes))


def _signature(node: Any) -> Any:
    """What all samples of one data set have in common."""
    if isinstance(node, (Tensor, np.ndarray)):
        return node.dtype, node.ndim
    entries = children(node)
    if entries is None or type(node) is list:
        return type(node)
    return tuple((key, _signature(value)) for key, value in entries.items())


def _has_arrays(node: Any) -> bool:
    return isinstance(node, (Tensor, np.ndarray)) or any(map(_has_arrays, (children(node) or {}).values()))
