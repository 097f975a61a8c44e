"""The count that hides in `mask /= mask.mean(); (errors * mask).mean()`, as forecasting losses are often written."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradkit.ops.nodes import TRANSPARENT, Value, saved_scalar, saved_tensor

# These losses go on to replace NaN by zero, to weigh or divide the errors, or to take their size.
_PASSED = TRANSPARENT | {"Where", "IndexPut", "MaskedFill", "Mean", "Div", "Mul", "Abs", "Sub"}
TOLERANCE = 1e-4
# Up to here, an epsilon in the division may be what keeps a sparse mask's mean from 1.
MISFIT = 1e-2


class Mask(NamedTuple):
    """A tensor that a mean's values were multiplied by, and the one value that they were then divided by."""

    values: Tensor
    divisor: Tensor | None

    def figures(self) -> Tensor:
        """The share that it keeps, its largest value, its mean, and the least and the greatest mean of a row."""
        mask = self.values if self.divisor is None else self.values.float() / self.divisor.reshape(())
        rows = mask.reshape(len(mask), -1).mean(1)
        share = mask.count_nonzero().to(mask.dtype) / mask.numel()
        return torch.stack([share, mask.amax(), rows.mean(), *rows.aminmax()])


def masks_under(mean: Value, samples: int) -> Iterator[Mask]:
    """Those that could be divided by their own mean."""
    divisor = None
    for value in mean.chain():
        if value.op not in _PASSED or len(value.inputs) != 1:
            return
        is_first = value.node.next_functions[0][0] is not None
        if value.op == "Div" and is_first and isinstance(found := saved_scalar(value.node, "other"), Tensor):
            if samples > 1 or not found.dim():  # or else it is the one row's own
                divisor = found if divisor is None else divisor * found
        elif value.op == "Mul":
            mask = saved_tensor(value.node, "other" if is_first else "self")
            if type(mask) is Tensor and mask.numel() > 1 and not mask.is_complex():
                if mask.dtype in (torch.float32, torch.float64):
                    yield Mask(mask, None)
                if divisor is not None:
                    yield Mask(mask, divisor)


class NormalisedMask:
    """One mask over a run.

    Two other masks can look like it in one batch. One that is normalised row by row does if the rows are alike, so none
    is read until a batch has had rows that differ. One that is scaled by a constant does by chance, so the first batch
    that does not fit ends the reading. With one value a row and a whole number for a factor, that chance is high, and
    one batch proves nothing.

    Weights of several sizes can be divided by their mean too. That leaves no trace of their sum, so it is only doubted.

    Attributes:
        is_ruled_out: Whether no later batch can tell anything.
    """

    def __init__(self) -> None:
        self.is_ruled_out = False
        self._last: tuple[float, float] | None = None
        # Each of these says whether some batch so far has been so.
        self._misfit = self._partial = self._is_whole = self._share_changed = self._unread = False

    def read(self, figures: list[float], values: int, samples: int) -> tuple[float, bool]:
        """The share of the mean's values that count, and whether any batch so far may have got a wrong one."""
        share, factor, mean, lowest, highest = figures
        last_share, last_factor = self._last or (share, factor)
        self._last = share, factor
        self._misfit |= share > 0 and not (abs(mean - 1) < MISFIT and abs(factor * share - 1) < MISFIT)
        has_unit_mean, rows_differ = abs(mean - 1) < TOLERANCE, max(1 - lowest, highest - 1) > MISFIT
        if self._misfit:
            self.is_ruled_out = share > 0 and not has_unit_mean
            return 1.0, self._is_whole or (has_unit_mean and rows_differ and abs(factor - last_factor) > TOLERANCE)
        fits = has_unit_mean and abs(factor * share - 1) < TOLERANCE
        self._partial |= fits and share < 1
        self._share_changed |= share != last_share
        is_no_constant = not factor.is_integer() or self._share_changed or values > samples
        self._is_whole |= samples > 1 and fits and is_no_constant and rows_differ
        self._unread |= not self._is_whole and share < 1
        return share if self._is_whole else 1.0, self._unread and self._partial and self._share_changed
