"""The weight of a batch in its window."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_gradkit.batches.counting import Counting, samples_in
from lightning_gradkit.batches.layout import BatchReader
from lightning_gradkit.ops.coupling import POOLED, needs_other_rows
from lightning_gradkit.ops.denominator import Denominator, DenominatorReader, Doubt, Reduction
from lightning_gradkit.ops.tensors import is_cpu
from lightning_gradkit.utils.messages import Notices

# Counts this close are in proportion.
TOLERANCE = 1e-3
# On an accelerator a check waits for the device, so after this many only the 8th, 16th and so on are made.
FIRST_CHECKS = 4
# On a CPU it only takes time, so each of the first this many batches is checked, and from then on one in as many.
HOST_CHECKS = 16
# Marks the output that stands in for a `training_step` that raised. Its loss says nothing of the real one.
ERROR_KEY = "lightning_gradkit_error"
_SHARED_COUNT = (
    "`training_step` made a collective call and returned None, a constant or a loss times 0, so this batch weighs "
    "nothing. If that call averages a count over the ranks, as DETR's does, the step's gradient is too large. Then "
    "divide by that count on this rank too: return `errors.sum() / count`, even with no errors."
)
_DOUBTS = {
    Doubt.MASK: (
        "The loss has a mask or weights that may be divided by their own mean over the whole batch, so some batches "
        "may have had the wrong weight. Give GradientAccumulation a `weight_by`: one that adds up the mask before that "
        "division if there is one, and 'samples' if not."
    ),
    Doubt.LOOP: (
        "The loss is a mean of as many terms as the first batch had rows, and does not show whether they are one for "
        "each row or one for each head. So some batches may have had the wrong weight. Give GradientAccumulation a "
        "`weight_by`: 'samples' for a loop over the rows, and otherwise one that counts what each head averages over."
    ),
    Doubt.LONE_ROW: (
        "In a batch of one row, the loss does not show whether it divides by the row's own length or by a count of the "
        "batch. So such batches may have the wrong weight. Give GradientAccumulation a `weight_by`: 'samples' for the "
        "first, and one that returns that count for the second."
    ),
    Doubt.EMPTY: (
        "A batch's loss is exactly 0 and is divided by 1, so it is taken to have counted nothing and is dropped. If "
        "such a batch has an item, as under a satisfied hinge loss, the gradient is too large. Give "
        "GradientAccumulation a `weight_by` that counts the items."
    ),
    Doubt.ZERO: (
        "A batch's loss is exactly 0 and is divided by 1, and it is taken to have one item. If that divisor is "
        "`max(count, 1)`, the gradient is too small. Give GradientAccumulation a `weight_by`: 'samples' if it is "
        "`len(x)`, and otherwise one that returns the count."
    ),
    Doubt.NEW_MEAN: (
        "The loss was a sum, and now seems to have a mean in it. Chunks are still added up, which makes a mean's "
        "gradient too large. If training has a new phase with another loss, give it a `fit` of its own."
    ),
    Doubt.FACTOR: (
        "The loss is multiplied or divided by a number that changes with the batch, as in `errors.mean() * "
        "mask.numel() / mask.sum()`. Its weight leaves that number out, and so is likely wrong. Write the loss as a "
        "sum over one count, such as `errors.sum() / mask.sum()`, or give GradientAccumulation a `weight_by`."
    ),
}


@dataclass(frozen=True)
class Chunk:
    """A batch or part of one. `count` is its weight in the window, or None if only its forward pass will tell."""

    data: Any
    samples: int
    count: float | None


@dataclass(frozen=True)
class Weight:
    """A window's gradient is the sum of `factor * gradient` over its chunks, divided by the sum of `count`."""

    count: float
    factor: float


NO_WEIGHT = Weight(0.0, 0.0)


class Weigher:
    """Weighs one run's batches, and says so once where the weights can't be trusted.

    Args:
        counting: What the user has said that the loss averages over.
        reader: Reads the layout of a batch.
        notices: Where warnings go.
        count_samples: The user's own count of a batch's samples.
        is_explicit: Whether the user chose `counting`, so that a loss that contradicts it deserves a warning.
        detects_sums: Whether a split may take a loss for a sum because its graph shows one.
        accumulates: Whether a window may hold several micro-batches.
    """

    def __init__(
        self,
        counting: Counting,
        reader: BatchReader,
        notices: Notices,
        *,
        count_samples: Callable[[Any], int] | None = None,
        is_explicit: bool = False,
        detects_sums: bool = True,
        accumulates: bool = False,
    ) -> None:
        self.counting, self.detects_sums = counting, detects_sums
        self._reader, self._notices = reader, notices
        self._count_samples = count_samples or reader.size
        self._checks_due = is_explicit and not counting.summed and not counting.reads_loss
        self._weighed = 0
        self._by_samples = self._may_share_count = False
        self._accumulates, self._inspected = accumulates, -1  # the most rows of a loss that was inspected
        self._pooled_slot: int | None = None
        # One of each for every backward pass of a batch, since manual optimisation may have several losses.
        self._denominators: dict[int, DenominatorReader] = defaultdict(DenominatorReader)
        self._ratios: dict[int, float] = {}
        self._divisors: dict[int, tuple[float, int] | None] = {}

    @property
    def unit(self) -> str | None:
        """A name for what "auto" counts on this rank, once a loss has fixed it."""
        return self._denominators[0].unit

    @property
    def vouches_for_windows(self) -> bool:
        """Whether windows hold several batches, and the user has not accepted inexact ones with a `weight_by`."""
        return self._accumulates and self.counting.reads_loss

    @property
    def may_divide_by_constant(self) -> bool:
        """Whether all losses so far were sums over the same Python number, other than that of their rows."""
        first = self._divisors.get(0)
        return first is not None and first[0] != first[1]

    def fall_back_to_samples(self) -> None:
        self._by_samples = True
        self._notices.warn_once(
            "units",
            "The ranks' first losses have different terms, so their denominators can't be compared. From here on, "
            "micro-batches and chunks are weighted by their samples, which is exact only for a mean over samples. "
            "To say what the loss counts, give GradientAccumulation a `weight_by`.",
        )

    def note_unseen_loss(self) -> None:
        """A manual step has a gradient that did not come from `manual_backward`."""
        if self.vouches_for_windows:
            self._notices.warn_once(
                "unseen_loss",
                "A step's gradient did not come from `self.manual_backward`, so its loss can't be read, and its batch "
                "is weighted by its samples. That is exact only for a mean over samples. To say what the loss counts, "
                "give GradientAccumulation a `weight_by`, such as 'samples' or 'tokens'.",
            )

    def note_collective(self, *, has_made_one: bool, has_loss: bool) -> None:
        """Whether the latest `training_step` talked to other ranks, and whether it gave a loss with a graph."""
        self._may_share_count = has_made_one
        if has_made_one and not has_loss:
            self._notices.warn_once("shared_count", _SHARED_COUNT)

    @property
    def factor(self) -> float | None:
        """What the first loss's main term was multiplied by."""
        return self._denominators[0].first_factor

    def say_ranks_are_weighted(self) -> None:
        self._notices.warn_once(
            "rank_factors",
            "The ranks multiply their losses by different numbers, as in `loss * count / total * world_size`. "
            "GradientAccumulation weighs each rank by its count too, so the gradient is wrong if that number is such a "
            "weight. Return the plain mean.",
        )

    def whole(self, batch: object) -> Chunk:
        count = self.counting.of_batch(batch, self._reader)
        if self.counting.weight_by == "samples":
            return Chunk(batch, int(count or 0), count)
        return Chunk(batch, samples_in(batch, self._count_samples), count)

    def can_count(self, batch: object) -> bool:
        """Whether its samples are known, and no guess."""
        try:
            self._count_samples(batch)
        except Exception:  # a user's `count_samples` may miss an entry that the step has popped
            return False
        return True

    def parts(self, chunk: Chunk, pieces: list[Any], sizes: list[int]) -> list[Chunk]:
        """Share a chunk's count among the pieces that it was cut into."""
        if chunk.count is None or (self.counting.weight_by == "batches" and not self.counting.summed):
            return [Chunk(piece, size, None) for piece, size in zip(pieces, sizes, strict=True)]
        shares: list[float] = list(sizes)
        if self.counting.weight_by not in ("batches", "samples"):
            shares = [self.counting.of_batch(piece, self._reader) or 0.0 for piece in pieces]
        unit = chunk.count / (sum(shares) or 1)
        return [Chunk(piece, size, share * unit) for piece, size, share in zip(pieces, sizes, shares, strict=True)]

    def weigh(self, chunk: Chunk, output: object, loss: Tensor, slot: int = 0) -> Weight:
        """The weight of a chunk after its forward pass. `slot` tells the losses of one batch apart."""
        if stands_for_error(output):
            count = chunk.count or chunk.samples
        elif self.counting.reads_loss:
            if self._accumulates and self._inspected < min(chunk.samples, 2):
                self._inspect(loss, chunk.samples, slot)
            count = self.count_of(self.denominator(loss, chunk.samples, slot), chunk.samples, slot)
        else:
            count = self.counting.of_output(output) if chunk.count is None else chunk.count
            if self._checks_due and count:
                self._check(count, chunk.samples, loss, slot)
        return Weight(count, 1.0 if self.counting.summed and count else count)

    def denominator(self, loss: Tensor, samples: int, slot: int = 0) -> Denominator:
        return self._denominators[slot].read(loss, samples)

    def count_of(self, found: Denominator, samples: int, slot: int = 0) -> float:
        """The denominator, or where the graph does not tell one, the samples."""
        if self._by_samples:
            return 0.0 if found.count == 0 else samples
        if found.mixed:
            self._say_mixed()
        if found.is_stand_in and self._may_share_count:
            self._notices.warn_once("shared_count", _SHARED_COUNT)
        if found.doubt is not Doubt.NEW_MEAN:  # only a split adds losses up
            self.say_doubt(found)
        if found.count is None:
            if found.reduction is Reduction.SUM:
                self._say_unknown("is a sum")
            elif slot != self._pooled_slot:  # a pooled loss has had its warning, and no count would make it exact
                self._say_unknown("does not show what it averages over")
            return samples
        if found.reduction is Reduction.SCALED_SUM and found.count:
            return self._count_of_divisor(found.count, samples, slot)
        return found.count

    def say_doubt(self, found: Denominator) -> None:
        if found.doubt:
            self._notices.warn_once(f"doubtful_{found.doubt.value}", _DOUBTS[found.doubt])

    def compare_terms(self, count: float, main: float, slot: int) -> None:
        """A further loss goes into a step that the first loss's count weighs."""
        if main and not self._in_proportion(count / main, slot):
            self._say_mixed()

    def _count_of_divisor(self, divisor: float, samples: int, slot: int) -> float:
        """A Python number under a sum is a count if it moves with the batch, as `len(x)` does."""
        if not samples:  # the divisor of an empty batch is shared with other ranks
            return divisor
        first = self._divisors.setdefault(slot, (divisor, samples))
        if first is None or divisor != first[0]:
            self._divisors[slot] = None
            return divisor
        if samples != first[1]:
            self._say_unknown(f"is a sum over the constant {divisor:g}")
        return divisor * samples / first[1]

    def _check(self, count: float, samples: int, loss: Tensor, slot: int) -> None:
        self._weighed += 1
        if is_cpu(loss.device):
            is_due = self._weighed <= HOST_CHECKS or not self._weighed % HOST_CHECKS
        else:
            is_due = self._weighed <= FIRST_CHECKS or self._weighed.bit_count() == 1
        if not is_due:
            return
        found = self.denominator(loss, samples, slot)
        if found.doubt:  # the user knows better
            self._checks_due = False
        elif found.reduction is Reduction.MEAN and found.count and not self._in_proportion(found.count / count, slot):
            self._checks_due = False
            name = getattr(self.counting.weight_by, "__name__", self.counting.weight_by)
            self._notices.warn_once(
                "weight_by",
                f"`weight_by={name!r}` gives a batch the weight {count:g}, but its loss is a mean over "
                f"{found.count:g} items, which is out of proportion with the batches before it. The gradient is "
                "not that of one big batch. Leave `weight_by` at 'auto', unless you want these weights.",
            )

    def _inspect(self, loss: Tensor, samples: int, slot: int) -> None:
        """No weights make up for rows that affect each other.

        This walks the whole graph, so it is done once, and again for several rows if the first batch had one.
        """
        self._inspected, cause = samples, None
        with suppress(RuntimeError, AttributeError, IndexError):  # some nodes have no plain shape to give
            cause = needs_other_rows(loss, samples)
        if cause == POOLED:
            self._pooled_slot = slot
        if cause:
            self._notices.warn_once(
                "coupled_rows",
                f"Accumulation can't give this model the gradient of one big batch: {cause}. If you accept that, "
                "give GradientAccumulation a `weight_by`, such as 'samples'.",
            )

    def _in_proportion(self, ratio: float, slot: int) -> bool:
        return math.isclose(ratio, self._ratios.setdefault(slot, ratio), rel_tol=TOLERANCE)

    def _say_unknown(self, why: str) -> None:
        self._notices.warn_once(
            "unknown_denominator",
            f"The loss {why}, so micro-batches and chunks are weighted by their samples, which is exact only for a "
            "mean over samples. To say what it counts, give GradientAccumulation a `weight_by`, or for a plain sum "
            "`loss_reduction='sum'`. If it is multiplied by one over a count, divide by that count instead.",
        )

    def _say_mixed(self) -> None:
        self._notices.warn_once(
            "mixed_denominators",
            "The loss has terms with different denominators, so no one weight for a micro-batch or chunk is exact "
            "for all of them. The weights follow the main term. To choose another, give GradientAccumulation a "
            "`weight_by`.",
        )


def stands_for_error(output: object) -> bool:
    return type(output) is dict and ERROR_KEY in output
