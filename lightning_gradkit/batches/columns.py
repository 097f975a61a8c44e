"""The kinds of value that have one row for each sample, and how to take some of those rows."""

from collections.abc import Sequence, Sized
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from lightning_gradkit.batches.containers import GRAPH, TENSOR_DICT, container_for
from lightning_gradkit.batches.errors import UnknownLayoutError
from lightning_gradkit.batches.graphs import GraphBatch

Rows = Sequence[int]


class Column(Protocol):
    def size(self, value: Any) -> int | None:
        """The number of rows, read without waiting for a device. None if the value does not tell."""

    def select(self, value: Any, rows: Rows) -> Any:
        """Those rows, as a value of the same type."""


def as_index(rows: Rows) -> slice | list[int]:
    """A slice where one will do, since it gives a view and memory is short."""
    return slice(rows[0], rows[-1] + 1) if list(rows) == list(range(rows[0], rows[-1] + 1)) else list(rows)


class Dense:
    """Tensors and NumPy arrays."""

    def size(self, value: Tensor | np.ndarray[Any, Any]) -> int:
        return value.shape[0]

    def select(self, value: Any, rows: Rows) -> Any:
        chosen = value[as_index(rows)]
        if type(chosen) is Tensor and _is_label(type(value)):
            chosen = chosen.as_subclass(type(value))
            vars(chosen).update(vars(value))
        return chosen


def _is_label(kind: type[Tensor]) -> bool:
    """Slicing strips such a subclass, though torchvision's transforms tell a mask or a box from an image by it."""
    is_torchs = kind is Tensor or issubclass(kind, torch.nn.Parameter)
    return not is_torchs and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


class Sparse(Dense):
    def select(self, value: Tensor, rows: Rows) -> Tensor:
        chosen: Tensor = value.to_sparse_coo().index_select(0, torch.tensor(rows, device=value.device)).coalesce()
        return chosen if value.is_sparse else chosen.to_sparse(layout=value.layout)


class Nested:
    def size(self, value: Tensor) -> int:
        return value.size(0)

    def select(self, value: Tensor, rows: Rows) -> Tensor:
        samples = value.unbind()
        return nested_like(value, [samples[row] for row in rows])


def nested_like(model: Tensor, samples: list[Tensor]) -> Tensor:
    if model.layout is not torch.jagged:
        return torch.nested.as_nested_tensor(samples)
    ragged = next(dim for dim, size in enumerate(model.shape) if not isinstance(size, int))
    lengths = [sample.size(ragged - 1) for sample in samples]
    offsets = torch.tensor([0, *lengths], device=model.device).cumsum(0)
    return jagged(torch.cat(samples, ragged - 1), offsets, ragged, lengths)


def jagged(values: Tensor, offsets: Tensor, ragged: int, lengths: list[int]) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, jagged_dim=ragged, min_seqlen=min(lengths), max_seqlen=max(lengths)
    )


class Packed:
    def size(self, value: PackedSequence) -> int:
        return int(value.batch_sizes[0])

    def select(self, value: PackedSequence, rows: Rows) -> PackedSequence:
        samples = unpack_sequence(value)
        return packed_like(value, [samples[row] for row in rows])


def packed_like(model: PackedSequence, samples: list[Tensor]) -> PackedSequence:
    lengths = [len(sample) for sample in samples]
    in_order = model.sorted_indices is None and lengths == sorted(lengths, reverse=True)
    return pack_sequence(samples, enforce_sorted=in_order)


class TensorDicts:
    def size(self, value: Any) -> int:
        return int(value.batch_size[0])

    def select(self, value: Any, rows: Rows) -> Any:
        # A lazy stack would hold a repeated row's container twice.
        return value[as_index(rows)].clone(False)


class Foreign:
    """What can't be looked into, such as a data frame or a SciPy matrix, and so must slice itself."""

    def size(self, value: Any) -> int | None:
        shape = getattr(value, "shape", None)
        if isinstance(shape, tuple):
            return int(shape[0]) if shape else None
        return len(value) if isinstance(value, Sized) else None

    def select(self, value: Any, rows: Rows) -> Any:
        chosen = getattr(value, "iloc", value)[as_index(rows)]
        if type(chosen) is not type(value) or self.size(chosen) != len(rows):
            raise UnknownLayoutError("its own slicing does not give those rows")
        return chosen


class Items:
    """A list or tuple of samples."""

    def size(self, value: Sequence[Any]) -> int:
        return len(value)

    def select(self, value: Sequence[Any], rows: Rows) -> Any:
        kind = container_for(type(value))
        assert kind is not None
        attributes = {key: item for key, item in kind.entries(value).items() if type(key) is not int}
        return kind.filled(value, kind.blank(value), dict(enumerate(value[row] for row in rows)) | attributes)


DENSE, NESTED, FOREIGN, ITEMS = Dense(), Nested(), Foreign(), Items()


def column_of(value: Any) -> Column | None:
    """The column that a value is by its type alone. Lists need more evidence."""
    if isinstance(value, Tensor):
        if value.is_nested:
            return NESTED
        return None if not value.dim() else DENSE if value.layout is torch.strided else Sparse()
    if isinstance(value, np.ndarray):
        return DENSE if value.ndim else None
    if isinstance(value, PackedSequence):
        return Packed()
    kind = container_for(type(value))
    if kind is TENSOR_DICT:
        return TensorDicts() if value.batch_dims else None
    return GraphBatch() if kind is GRAPH else None
