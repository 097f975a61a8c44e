"""The histogram as a torchmetrics Metric."""

import math
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_gradkit.histograms.buckets import count_buckets
from lightning_gradkit.histograms.grid import DOUBLE, grid_for, widened
from lightning_gradkit.histograms.histogram import Histogram, from_counts
from lightning_gradkit.histograms.threads import ThreadPool


class TensorHistogram(Metric):
    """An exact log-scale histogram of any tensors, in constant memory, summed over ranks.

    Every value is counted, in buckets at most 6.25% wide, and no range has to be known beforehand.

    Args:
        log10: Give the histogram of log10 magnitudes, which leaves zeros out.
        kwargs: The arguments that every `torchmetrics.Metric` takes.

    Example:
        >>> metric = TensorHistogram()
        >>> metric.update(torch.tensor([-2.0, 0.0, 1e-9, 3.0, float("nan")]))
        >>> metric.compute()
        Histogram(count=4, min=-2, max=3, nan=1, inf=0)
    """

    is_differentiable = False
    full_state_update = False
    counts: Tensor
    ends: Tensor

    def __init__(self, log10: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.log10 = log10
        self.add_state("counts", torch.zeros(DOUBLE.size, dtype=torch.long), dist_reduce_fx="sum")
        # The negated minimum and the maximum, as ordered integers, which no change of dtype can round.
        nothing = torch.full((2,), -math.inf, dtype=torch.float64)
        self.add_state("ends", _ordered(nothing.view(torch.long)), dist_reduce_fx="max")

    def update(self, *tensors: Tensor | None) -> None:
        """Count the values of the tensors. None is passed over, so that `.grad` can be given as it is."""
        present = [tensor for tensor in tensors if tensor is not None]
        with ThreadPool() as pool:
            part = count_buckets([present], grid_for(present), self.counts.device, pool)
        self.counts = self.counts + widened(part.counts[0])
        ends = torch.cat([-part.low, part.high])
        if ends.dtype is not torch.float64:  # the device has none
            ends = ends.cpu().double()
        self.ends = torch.maximum(self.ends, _ordered(ends.view(torch.long)).to(self.ends.device))

    def compute(self) -> Histogram:
        """The histogram of all values since the last reset."""
        negated_low, high = _ordered(self.ends.cpu()).view(torch.float64).tolist()
        return from_counts(self.counts.cpu().numpy(), -negated_low, high)[self.log10]


def _ordered(bits: Tensor) -> Tensor:
    """Map a double's bits to an integer that sorts as the double does. The map is its own inverse."""
    return torch.where(bits < 0, bits ^ (2**63 - 1), bits)
