"""Where to cut a batch that does not fit, and when to cut it without trying first."""

import math
from collections.abc import Callable
from typing import Any

from lightning_gradkit.batches.layout import BatchReader, UnknownLayoutError
from lightning_gradkit.batches.trees import spare_copy, tensors_in
from lightning_gradkit.batches.weighing import Chunk, Weigher

# Failures this few batches apart are taken for a lasting shortage, not for one odd batch.
NEARBY = 4
FIRST_PATIENCE, MOST_PATIENCE = 8, 256


class CannotSplitError(Exception):
    """Its message completes "The batch was dropped because ..."."""


class Splitter:
    """Cuts chunks, and remembers which sizes have failed lately.

    Args:
        reader: Reads the layout of a batch.
        weigher: Shares a chunk's count among its parts.
        min_size: The fewest samples in a chunk.
        cut: The user's own way to cut a batch.
        count_samples: The user's own count of a batch's samples.
    """

    def __init__(
        self,
        reader: BatchReader,
        weigher: Weigher,
        min_size: int,
        cut: Callable[[Any], Any] | None = None,
        count_samples: Callable[[Any], Any] | None = None,
    ) -> None:
        self._reader, self._weigher, self._min_size, self._cut = reader, weigher, min_size, cut
        self._samples: Callable[[Any], int] = count_samples or reader.size
        self._batches = 0
        self._last_failure = -math.inf
        self._patience = FIRST_PATIENCE
        self._retry_at = 0
        self._ceiling = self._failed_in_batch = math.inf

    def parts(self, chunk: Chunk) -> list[Chunk]:
        """Cut a chunk, and share its count among the parts."""
        try:
            size = int(self._samples(chunk.data))
            if size < 2 * self._min_size:
                raise CannotSplitError(f"a chunk of {size} does not fit, and `min_chunk_size` is {self._min_size}")
            pieces = list(
                map(spare_copy, self._cut(chunk.data) or ()) if self._cut else self._reader.halves(chunk.data)
            )
            sizes = [int(self._samples(piece)) for piece in pieces]
        except UnknownLayoutError as error:
            remedy = "Pass `count_samples` too" if self._cut else "Pass a `splitter` that knows how"
            raise CannotSplitError(f"it can't be split safely: {error}. {remedy}") from None
        if len(pieces) < 2 or min(sizes) < 1 or max(sizes) >= size:
            raise CannotSplitError("the `splitter` did not return two or more smaller parts")
        return self._weigher.parts(chunk, pieces, sizes)

    def parts_if_any(self, chunk: Chunk) -> list[Chunk]:
        try:
            return self.parts(chunk)
        except CannotSplitError:
            return []

    @property
    def has_ceiling(self) -> bool:
        """Whether failures have come so often that large batches are cut up front."""
        return self._ceiling < math.inf

    def parts_up_front(self, chunk: Chunk) -> list[Chunk]:
        """The parts of a chunk that is as large as one that has failed lately, and so is not worth trying whole."""
        limit = min(self._ceiling, self._failed_in_batch)
        return self.parts_if_any(chunk) if limit < math.inf and _footprint(chunk) >= limit else []

    def depth_up_front(self, chunk: Chunk) -> int:
        """How often `parts_up_front` would halve the chunk."""
        depth, parts = 0, [chunk]
        while parts := [smaller for part in parts for smaller in self.parts_up_front(part)]:
            depth += 1
        return depth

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


def _footprint(chunk: Chunk) -> int:
    """A stand-in for the memory that a chunk needs, which grows with its length as well as its samples."""
    return sum(tensor.numel() for _, tensor in tensors_in(chunk.data)) or chunk.samples
