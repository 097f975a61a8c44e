"""The weight of a chunk in its batch."""

from torch import Tensor

from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.batches.weighing import Chunk, Weigher, Weight, stands_for_error
from lightning_gradkit.ops.denominator import Reduction
from lightning_gradkit.ops.lone_rows import may_sum_rows


class SplitWeigher:
    """Weighs the chunks of one batch, so that together they give that batch's gradient.

    Where every batch weighs the same, the chunks' denominators only give their proportions. The scale
    is then a guess from the first chunk, and `excess` says afterwards how far off it was.

    Attributes:
        summed: Whether the chunks' losses add up to the batch's.
        is_guess: Whether the losses so far would look the same if a larger chunk's had another scale, as a sum times
            `1 / len(x)` has, or a sum over a constant.
    """

    def __init__(self, weigher: Weigher, whole: Chunk, scale: float | None = None) -> None:
        self._weigher, self._whole, self._scale = weigher, whole, scale
        self.summed, self.is_guess = weigher.counting.summed, False
        self.needs_total = weigher.counting.weight_by == "batches" and not self.summed

    def weigh(self, chunk: Chunk, output: object, loss: Tensor) -> Weight:
        weigher, whole = self._weigher, self._whole
        if weigher.counting.summed or weigher.counting.weight_by == "output" or stands_for_error(output):
            return weigher.weigh(chunk, output, loss)
        found = weigher.denominator(loss, chunk.samples)
        is_lone_row = chunk.samples == 1 and weigher.detects_sums
        may_be_sum = is_lone_row and may_sum_rows(loss)
        if found.reduction is Reduction.SUM and weigher.detects_sums:
            self.summed = self.is_guess = True
            if not may_be_sum:  # or the mean in it is none over the rows
                weigher.say_doubt(found)
            count = weigher.count_of(found, whole.samples) if whole.count is None else whole.count
            return Weight(count * chunk.samples / whole.samples, count)
        may_be_sum = may_be_sum or (is_lone_row and _is_given(found.count, chunk))
        if chunk.count is not None:
            self.is_guess |= may_be_sum
            return weigher.weigh(chunk, output, loss)
        count = weigher.count_of(found, chunk.samples)
        self.is_guess = may_be_sum or weigher.may_divide_by_constant
        if self.needs_total and count:
            self._scale = self._scale or chunk.samples / (count * whole.samples)
            count *= self._scale
        return Weight(count, count)

    def excess(self, total: float) -> float:
        """What the chunks weigh together, if that is `total`, over what the batch should weigh."""
        return total if self.needs_total and total else 1.0

    def for_trial(self) -> "SplitWeigher":
        """A weigher for passes that add no gradient, and so must not set this one's scale."""
        return SplitWeigher(self._weigher, self._whole)

    def corrected(self, total: float) -> "SplitWeigher":
        """A weigher for running the same chunks again, now that their total is known."""
        return SplitWeigher(self._weigher, self._whole, self._scale and self._scale / self.excess(total))


def _is_given(count: float | None, chunk: Chunk) -> bool:
    """Whether it is a number that the batch carries, as `num_items_in_batch` is, and so is the same for each chunk."""
    return any(not tensor.dim() and tensor.item() == count for _, tensor in tensors_in(chunk.data))
