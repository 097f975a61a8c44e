"""Sums over activations that add up across passes and ranks, and stay on the device."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import chunks, stored_values
from lightning_gradkit.utils.devices import to_device, wide_dtype

# Counting on CUDA makes an 8-byte copy of each value, so it takes this many at a time.
_COUNTED_AT_ONCE = 1 << 22


class Reading(NamedTuple):
    """One tensor's number of values and 2-norm; for an output also its largest magnitude and its non-zero values."""

    size: int
    norm: Tensor
    largest: Tensor | float = 0.0
    nonzero: Tensor | int = 0


@torch.no_grad()
def read_gradient(tensor: Tensor) -> Reading:
    values = _values(tensor)
    return Reading(values.numel(), tensor_norms([values], 2.0, values.device)[0])


@torch.no_grad()
def read_output(tensor: Tensor) -> Reading:
    values = _values(tensor)
    low, high = torch.aminmax(values)
    nonzero = sum(torch.count_nonzero(chunk) for chunk in chunks(values, _COUNTED_AT_ONCE))
    return read_gradient(values)._replace(largest=torch.maximum(-low, high), nonzero=nonzero)


def shared_by_rows(shapes: Mapping[int, torch.Size]) -> list[int]:
    """Which outputs broadcast against another that has rows, as a position embedding does against the tokens'."""
    of_rows = {shape[1:] for shape in shapes.values() if len(shape) > 2 and shape[0] > 1}
    return [key for key, shape in shapes.items() if shape[:1] == (1,) and shape[1:] in of_rows]


def _values(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.values() if tensor.is_nested else stored_values(tensor)


class ActivationSums:
    """A row for each module. Each rank has a column of its own for maxima, so that one sum over ranks serves all."""

    _SIZE, _SQUARES, _NONZERO, _GRADIENT_SIZE, _GRADIENT_SQUARES, _SHARED_READS, _LARGEST = range(7)

    def __init__(self, modules: int, device: torch.device, rank: int, ranks: int) -> None:
        self._table = torch.zeros(modules, self._LARGEST + ranks, dtype=wide_dtype(device), device=device)
        self._own_largest = self._LARGEST + rank

    def add(
        self, outputs: Sequence[tuple[int, Reading]], gradients: Sequence[tuple[int, Reading]], factor: Tensor | float
    ) -> None:
        """Add one pass's readings, each with its module's row. `factor` makes its gradients the true ones."""
        table = self._table
        if outputs:
            rows, (sizes, norms, largest, nonzero) = self._columns(outputs)
            table[:, self._SIZE : self._NONZERO + 1].index_add_(0, rows, torch.stack([sizes, norms**2, nonzero], 1))
            table[:, self._own_largest].scatter_reduce_(0, rows, largest.nan_to_num(math.inf, math.inf), "amax")
        if gradients:
            rows, (sizes, norms) = self._columns([(row, reading[:2]) for row, reading in gradients])
            sums = torch.stack([sizes, (norms * factor) ** 2], 1)
            table[:, self._GRADIENT_SIZE : self._GRADIENT_SQUARES + 1].index_add_(0, rows, sums)

    def note_shared(self, rows: Sequence[int]) -> None:
        """A pass has read the gradients of outputs that all its samples share."""
        if rows:
            places = to_device(torch.tensor(rows), self._table.device)
            self._table[:, self._SHARED_READS].index_add_(0, places, self._table.new_ones(len(rows)))

    def table(self) -> Tensor:
        return self._table

    @classmethod
    def figures(cls, table: Tensor) -> Tensor:
        """Each module's RMS, largest magnitude, share of zeros and gradient RMS. NaN where nothing was read."""
        table = table.nan_to_num(math.inf, math.inf)
        size = table[:, cls._SIZE]
        columns = [
            (table[:, cls._SQUARES] / size).sqrt(),
            torch.where(size > 0, table[:, cls._LARGEST :].amax(dim=1), math.nan),
            1 - table[:, cls._NONZERO] / size,
            # Several passes' gradients of a shared output would have to be added before they are squared.
            (table[:, cls._GRADIENT_SQUARES] / table[:, cls._GRADIENT_SIZE])
            .sqrt()
            .masked_fill(table[:, cls._SHARED_READS] > 1, math.nan),
        ]
        return torch.stack(columns, dim=1)

    def _columns(self, readings: Sequence[tuple[int, Sequence[Tensor | float]]]) -> tuple[Tensor, list[Tensor]]:
        rows, values = zip(*readings, strict=True)
        columns = [self._vector(column) for column in zip(*values, strict=True)]
        return to_device(torch.tensor(rows), self._table.device), columns

    def _vector(self, column: Sequence[Tensor | float]) -> Tensor:
        device, dtype = self._table.device, self._table.dtype
        if not isinstance(column[0], Tensor):
            return to_device(torch.tensor(column, dtype=dtype), device)
        values = [v if v.device == device else to_device(v, device, dtype) for v in map(torch.as_tensor, column)]
        return torch.stack(values).to(dtype)
