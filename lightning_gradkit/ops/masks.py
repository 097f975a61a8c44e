"""The count that hides in `mask /= mask.mean(); (errors * mask).mean()`, as forecasting losses are often written."""

import torch
from torch import Tensor

from lightning_gradkit.ops.nodes import TRANSPARENT, Value, saved_tensor

# These losses go on to replace NaN by zero, or to divide by the targets.
_PASSED = TRANSPARENT | {"Where", "IndexPut", "MaskedFill", "Mean", "Div"}
TOLERANCE = 1e-4
# Up to here, an epsilon in the division may be what keeps a sparse mask's mean from 1.
MISFIT = 1e-2


def mask_under(mean: Value) -> Tensor | None:
    """The tensor that a mean's values were last multiplied by, if it could be such a mask."""
    product = next((each for each in mean.chain() if each.op not in _PASSED or len(each.inputs) != 1), mean)
    if product.op != "Mul" or len(product.inputs) != 1:
        return None
    mask = saved_tensor(product.node, "other" if product.node.next_functions[0][0] is not None else "self")
    is_possible = type(mask) is Tensor and mask.numel() > 1 and mask.dtype in (torch.float32, torch.float64)
    return mask if is_possible else None  # type: ignore[return-value]


class NormalisedMask:
    """One term's mask over a run. It never reads the device.

    Two other masks can look like it in one batch. One that is normalised row by row does if the rows are alike, so none
    is read until a batch has had rows that differ. One that is scaled by a constant does by chance, so the first batch
    that does not fit ends the reading. With one value a row and a whole number for a factor, that chance is high, and
    one batch proves nothing.
    """

    def __init__(self) -> None:
        self._last_share: Tensor | None = None
        # Each of these says whether some batch so far has been so.
        self._misfit: Tensor | bool = False
        self._partial: Tensor | bool = False
        self._is_whole: Tensor | bool = False
        self._share_changed: Tensor | bool = False
        self._unread: Tensor | bool = False

    def read(self, mask: Tensor, samples: int) -> tuple[Tensor, Tensor]:
        """The share of the mean's values that count, and whether any batch so far may have got a wrong one."""
        share, rows = mask.count_nonzero().to(mask.dtype) / mask.numel(), mask.reshape(len(mask), -1).mean(1)
        factor = mask.amax()
        error = (torch.stack([rows.mean(), factor * share]) - 1).abs().amax()
        misfit = ~(error < MISFIT) & (share > 0) | self._misfit
        fits = (error < TOLERANCE) & ~misfit
        self._misfit, self._partial = misfit, fits & (share < 1) | self._partial
        if self._last_share is not None:
            self._share_changed = (share != self._last_share) | self._share_changed
        if samples > 1:
            is_no_constant = (factor != factor.round()) | self._share_changed | (mask.numel() > samples)
            self._is_whole = fits & is_no_constant & ((rows - 1).abs().amax() > MISFIT) | self._is_whole
        is_read = ~misfit & self._is_whole
        self._last_share, self._unread = share, ~is_read & (share < 1) | self._unread
        was_misread = misfit & self._is_whole
        was_missed = ~misfit & self._unread & self._partial & self._share_changed
        return share.where(is_read, 1.0), was_misread | was_missed
