"""Counting groups of tensors into buckets, on the devices that hold them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gradkit.histograms.grid import Grid
from lightning_gradkit.histograms.host import count_on_host
from lightning_gradkit.histograms.threads import ThreadPool
from lightning_gradkit.ops.foreach import kinds, maxima, pack_size, packs
from lightning_gradkit.ops.shards import summed
from lightning_gradkit.ops.tensors import as_real, is_cpu, local, stored_values
from lightning_gradkit.utils.devices import to_device, wide_dtype


@dataclass
class BucketCounts:
    """Counts by bucket, and the least and greatest finite value (inf and -inf if there is none).

    Each has one row for each group of tensors.
    """

    counts: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def empty(cls, groups: int, grid: Grid, device: torch.device) -> "BucketCounts":
        low = torch.full((groups,), math.inf, dtype=wide_dtype(device), device=device)
        return cls(torch.zeros(groups, grid.size, dtype=torch.long, device=device), low, -low)

    def add_(self, other: "BucketCounts", weight: int = 1) -> None:
        device, dtype = self.low.device, self.low.dtype
        self.counts.add_(to_device(other.counts, device), alpha=weight)
        self.low = torch.minimum(self.low, to_device(other.low, device, dtype))
        self.high = torch.maximum(self.high, to_device(other.high, device, dtype))


@torch.no_grad()
def count_buckets(
    groups: Sequence[Sequence[Tensor]], grid: Grid, device: torch.device, pool: ThreadPool
) -> BucketCounts:
    """Count every value that this rank holds, on the device that holds it. A complex value counts as two."""
    tensors = summed([tensor.detach() for group in groups for tensor in group])
    rows = [row for row, group in enumerate(groups) for _ in group]
    dense = [as_real(stored_values(tensor)) for tensor in tensors]
    total: BucketCounts | None = None
    for kind in kinds(dense):
        own_rows = [rows[position] for position in kind.positions]
        if is_cpu(kind.device):
            part = _count_on_cpu(kind.tensors, own_rows, len(groups), grid, pool)
        else:
            part = _count_on_device(kind.tensors, own_rows, len(groups), grid)
        if total is None and part.counts.device == device:
            total = part
        else:
            total = total or BucketCounts.empty(len(groups), grid, device)
            total.add_(part)
    total = total or BucketCounts.empty(len(groups), grid, device)
    for row, tensor, values in zip(rows, tensors, dense, strict=True):
        if implicit_zeros := local(tensor).numel() * (1 + tensor.is_complex()) - values.numel():
            total.counts[row, 0].add_(implicit_zeros)
            total.low[row].clamp_(max=0)
            total.high[row].clamp_(min=0)
    return total


def _count_on_cpu(tensors: list[Tensor], rows: list[int], groups: int, grid: Grid, pool: ThreadPool) -> BucketCounts:
    members: list[list[Tensor]] = [[] for _ in range(groups)]
    for row, tensor in zip(rows, tensors, strict=True):
        members[row].append(tensor)
    return BucketCounts(*map(torch.from_numpy, count_on_host(members, grid, pool)))


def _count_on_device(tensors: list[Tensor], rows: list[int], groups: int, grid: Grid) -> BucketCounts:
    """`bincount` reads its input's maximum on the host, so this path scatters instead."""
    result = BucketCounts.empty(groups, grid, tensors[0].device)
    device, table = result.counts.device, result.counts.view(-1)
    one = table.new_ones(1)
    piece_rows: list[int] = []
    highs: list[Tensor] = []
    negated_lows: list[Tensor] = []
    for pack in packs(tensors, pack_size(tensors, 3 * grid.dtype.itemsize)):
        values, own_rows = pack.joined().to(grid.dtype), [rows[owner] for owner in pack.owners]
        piece_rows += own_rows
        highs += maxima(pack.split(values.nan_to_num(-math.inf, -math.inf, -math.inf)))
        negated_lows += maxima(pack.split(values.nan_to_num(math.inf, math.inf, math.inf).neg_()))
        indices = (values.view(grid.bits) >> grid.shift).bitwise_and_(grid.size - 1)
        torch._foreach_add_(pack.split(indices), [row * grid.size for row in own_rows])
        table.index_add_(0, indices, one.expand(len(indices)))
        del values, indices
    if piece_rows:
        places = to_device(torch.tensor(piece_rows), device)
        result.high.scatter_reduce_(0, places, torch.stack(highs).to(result.high.dtype), "amax")
        result.low.scatter_reduce_(0, places, -torch.stack(negated_lows).to(result.low.dtype), "amin")
    return result
