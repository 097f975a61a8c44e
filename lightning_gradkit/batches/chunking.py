"""Running a submodule on a few rows at a time, and computing its activations again in backward."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_gradkit.batches.layout import BatchReader, UnknownLayoutError
from lightning_gradkit.batches.merging import merged


class Chunker:
    """Wraps the `forward` of any number of submodules.

    Attributes:
        chunks: The number of chunks. It only rises.
    """

    def __init__(self, chunks: int) -> None:
        self.chunks = chunks
        self._most_rows = 0

    def use_more_chunks(self) -> bool:
        """Double the chunks. Returns False if each has had only one row already."""
        if self.chunks >= self._most_rows:
            return False
        self.chunks *= 2
        return True

    def forward(self, name: str, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        inputs: dict[Any, object] = dict((*enumerate(args), *kwargs.items()))
        reader = BatchReader(collated=True)
        try:
            rows = reader.size(inputs)
            edges = [rows * index // min(self.chunks, rows or 1) for index in range(min(self.chunks, rows) + 1)]
            parts = [reader.take(inputs, start, stop) for start, stop in pairwise(edges)]
        except UnknownLayoutError as error:
            raise ValueError(
                f"ChunkedForward can't cut the inputs of `{name}` along dimension 0: {error}. Name a submodule all of "
                "whose inputs have a row for each sample."
            ) from None
        self._most_rows = max(self._most_rows, rows)

        def run(part: dict[Any, object]) -> object:
            return original(*(part[index] for index in range(len(args))), **{key: part[key] for key in kwargs})

        if not parts:
            return run(inputs)
        outputs = [_recomputed(run, part) if torch.is_grad_enabled() else run(part) for part in parts]
        sizes = [stop - start for start, stop in pairwise(edges)]
        return merged(outputs, sizes, sizes, parts)


def _recomputed(run: Callable[[dict[Any, object]], object], part: dict[Any, object]) -> object:
    # Checkpointing finds the devices whose random state it must keep from the tensors among its arguments.
    tensors = [value for value in part.values() if isinstance(value, Tensor)]
    return checkpoint(lambda *_: run(part), *tensors, use_reentrant=False)
