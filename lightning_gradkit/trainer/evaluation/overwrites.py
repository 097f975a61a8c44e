"""Finding where each chunk of a batch has stored its rows over those of the chunk before."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradkit.model.attributes import MOST_ENTRIES, MOST_VALUES, TORCHS_OWN, is_total
from lightning_gradkit.ops.foreach import is_plain


class Overwrites:
    """Made before a batch's chunks run. It looks at a module's own attributes and buffers, and into its dicts."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._before = dict(_rows_in(module))
        tables = {place: value for place, value in self._before.items() if is_total(value)}
        self._copies: dict[tuple[str, object], Tensor] = {}
        room = MOST_VALUES
        for place, table in tables.items():
            if table.numel() <= room:
                self._copies[place], room = table.to("cpu", copy=True), room - table.numel()

    def names(self, sizes: Sequence[int]) -> list[str]:
        """The attributes that have taken in one chunk's rows, where they would have had the whole batch's."""
        found = (
            name
            for (name, key), value in _rows_in(self._module)
            if (len(value) >= sum(sizes) and self._rows_written((name, key), value) == max(sizes))
            or (len(value) == sizes[-1] and value.shape != getattr(self._before.get((name, key)), "shape", None))
        )
        return list(dict.fromkeys(found))

    def _rows_written(self, place: tuple[str, object], value: Any) -> int:
        copy = self._copies.get(place)
        if copy is None or value is not self._before[place] or value.shape != copy.shape:
            return 0
        if not copy.is_floating_point():  # counts for each class change in as many places by chance
            return 0
        return int((~torch.isclose(value.cpu(), copy, 0, 0, equal_nan=True)).reshape(len(copy), -1).any(1).sum())


def _rows_in(module: nn.Module) -> Iterator[tuple[tuple[str, object], Any]]:
    for name, held in (vars(module) | module._buffers).items():
        entries = held.items() if isinstance(held, dict) and name not in TORCHS_OWN else [(None, held)]
        for key, value in list(entries)[-MOST_ENTRIES:]:
            if (isinstance(value, np.ndarray) or (isinstance(value, Tensor) and is_plain(value))) and value.ndim:
                yield (name, key), value
