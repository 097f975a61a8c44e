"""Where to cut a batch that does not fit, and when to cut it without trying first."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.batches.layout import BatchReader, UnknownLayoutError
from lightning_gradkit.batches.trees import tensors_in

# Failures this few batches apart are taken for a lasting shortage, not for one odd batch.
NEARBY = 4
FIRST_PATIENCE, MOST_PATIENCE = 8, 256


class CannotSplitError(Exception):
    """Its message completes "The batch was dropped because ..."."""


@dataclass
class Chunk:
    """A batch or part of one. `count` is its weight in the window, or None if its output will tell."""

    data: Any
    samples: int
    count: float | None


class Splitter:
    def __init__(
        self,
        reader: BatchReader,
        min_size: int,
        cut: Callable[[Any], Any] | None = None,
        count_samples: Callable[[Any], Any] | None = None,
    ) -> None:
        self._reader, self._min_size, self._cut = reader, min_size, cut
        self.samples: Callable[[Any], int] = count_samples or reader.size
        self._batches = 0
        self._last_failure = -math.inf
        self._patience = FIRST_PATIENCE
        self._retry_at = 0
        self._ceiling = self._failed_in_batch = math.inf

    def parts(self, chunk: Chunk, counting: Counting) -> list[Chunk]:
        """Cut a chunk, and share its count among the parts."""
        try:
            size = int(self.samples(chunk.data))
            if size < 2 * self._min_size:
                raise CannotSplitError(f"a chunk of {size} does not fit, and `min_chunk_size` is {self._min_size}")
            pieces = list((self._cut or self._reader.halves)(chunk.data) or ())
            sizes = [int(self.samples(piece)) for piece in pieces]
        except UnknownLayoutError as error:
            remedy = "Pass `count_samples` too" if self._cut else "Pass a `splitter` that knows how"
            raise CannotSplitError(f"it can't be split safely: {error}. {remedy}") from None
        if len(pieces) < 2 or min(sizes) < 1 or max(sizes) >= size:
            raise CannotSplitError("the `splitter` did not return two or more smaller parts")
        if chunk.count is None:
            return [Chunk(piece, samples, None) for piece, samples in zip(pieces, sizes, strict=True)]
        by_count = counting.weight_by not in ("batches", "samples")
        shares = [counting.of_batch(piece, self._reader) or 0.0 for piece in pieces] if by_count else sizes
        unit = chunk.count / (sum(shares) or 1)
        return [Chunk(*part, share * unit) for *part, share in zip(pieces, sizes, shares, strict=True)]  # type: ignore[call-arg]

    def begin_batch(self) -> None:
        self._batches += 1
        self._failed_in_batch = math.inf
        if self._ceiling < math.inf and self._batches >= self._retry_at:
            # Try whole batches again. If that fails at once, the ceiling returns for twice as long.
            self._ceiling, self._last_failure = math.inf, self._batches
            self._patience = min(2 * self._patience, MOST_PATIENCE)

    def note_failure(self, chunk: Chunk) -> None:
        self._failed_in_batch = min(self._failed_in_batch, _footprint(chunk))

    def note_recovery(self) -> None:
        """The batch came through in smaller chunks, so the size of the failed ones was to blame."""
        if self._failed_in_batch == math.inf:
            return
        if self._batches - self._last_failure <= NEARBY or self._ceiling < math.inf:
            self._ceiling = min(self._ceiling, self._failed_in_batch)
            self._retry_at = self._batches + self._patience + 1
        else:
            self._patience = FIRST_PATIENCE
        self._last_failure = self._batches

    def is_too_large(self, chunk: Chunk) -> bool:
        """Whether a chunk that could be cut further is as large as one that has failed lately."""
        limit = min(self._ceiling, self._failed_in_batch)
        return limit < math.inf and chunk.samples >= 2 * self._min_size and _footprint(chunk) >= limit


def _footprint(chunk: Chunk) -> int:
    """A stand-in for the memory that a chunk needs, which grows with its length as well as its samples."""
    return sum(tensor.numel() for _, tensor in tensors_in(chunk.data)) or chunk.samples
