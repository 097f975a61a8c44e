"""Agreement between ranks on a few small values."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradkit.distributed.exchange import gather_bytes, gather_rows
from lightning_gradkit.distributed.network_threads import no_preemption
from lightning_gradkit.ops.shards import largest_on_any_rank
from lightning_gradkit.ops.tensors import is_cpu, read, wide_dtype

T = TypeVar("T")

_CPU = torch.device("cpu")
_DESCRIPTION = "lightning_gradkit"


class NoGlooError(RuntimeError):
    """The ranks could not make a gloo group. `reason` says why, and what to do."""

    def __init__(self, reason: str, who: str) -> None:
        super().__init__(f"{reason}, or remove {who}.")
        self.reason = f"{reason}."


class ControlGroup:
    """The ranks of a run. Every rank must make the same calls. With the defaults, it is one process alone.

    Args:
        size: The number of ranks.
        rank: This one's index.
        device: Where the process group's backend wants its tensors.
        group: The process group; None for the default one.
    """

    def __init__(
        self, size: int = 1, rank: int = 0, device: torch.device = _CPU, group: dist.ProcessGroup | None = None
    ) -> None:
        self.size, self.rank = size, rank
        self._device, self._group = device, group

    def on_cpu(self, timeout: timedelta | None, who: str) -> "ControlGroup":
        """The same ranks on a gloo group, where a message waits neither for the device nor for gradients in flight.

        The group serves later runs too, and ends with the default group. Destroying it right after an
        exchange can deadlock torch 2.6.
        """
        if self.size == 1:
            return ControlGroup()
        known = (group for group in dist.distributed_c10d._world.pg_map if group.group_desc == _DESCRIPTION)
        try:
            with no_preemption():
                group = next(known, None) or dist.new_group(backend="gloo", timeout=timeout, group_desc=_DESCRIPTION)
        except (RuntimeError, ValueError) as error:
            raise NoGlooError(
                f"{who} needs a gloo process group beside the main one, and gloo could not connect: {error}. Set "
                "GLOO_SOCKET_IFNAME to the network interface that joins your machines",
                who,
            ) from error
        return ControlGroup(self.size, self.rank, _CPU, group)

    def sum(self, values: Sequence[float]) -> list[float]:
        return list(values) if self.size == 1 else self.sum_on_device(self._vector(values)).tolist()

    def sum_on_device(self, values: Tensor) -> Tensor:
        """The element-wise sum over ranks, without waiting for an accelerator."""
        if self.size == 1:
            return values
        if is_cpu(self._device):
            return self._table(values.cpu()).sum(dim=0)
        total = values.to(self._device, copy=True)
        dist.all_reduce(total, group=self._group)
        return total

    def max(self, values: Sequence[Tensor | float]) -> list[float]:
        """The element-wise maximum over ranks, with one read of the device. NaN on any rank gives NaN or inf."""
        if self.size == 1:
            return read(values)
        if is_cpu(self._device):
            return self._table(self._vector(values)).nan_to_num(math.inf, math.inf).amax(dim=0).tolist()
        return largest_on_any_rank(self._vector(values)).tolist()

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    @property
    def group(self) -> dist.ProcessGroup:
        return self._group or dist.distributed_c10d._get_default_group()

    def table(self, values: Sequence[float]) -> list[list[float]]:
        """A row for each rank. Only for a group from `on_cpu`, and never part of a pass."""
        if self.size == 1:
            return [list(values)]
        return gather_rows(self.group, np.array(values, np.float64)).tolist()  # type: ignore[no-any-return]

    def texts(self, text: str) -> list[str]:
        """Each rank's text, as `table` gives its numbers. Nothing is pickled."""
        if self.size == 1:
            return [text]
        return [each.decode() for each in gather_bytes(self.group, text.encode(errors="replace"))]

    def _vector(self, values: Sequence[Tensor | float]) -> Tensor:
        device, dtype = self._device, wide_dtype(self._device)
        if is_cpu(device):
            return torch.tensor(read(values), dtype=dtype, device=device)
        scalars = [v if isinstance(v, Tensor) else torch.full((), v, dtype=dtype, device=device) for v in values]
        return torch.stack([scalar.reshape(()).to(device, dtype) for scalar in scalars])

    def _table(self, values: Tensor) -> Tensor:
        # For a few numbers, one exchange is quicker than the two rounds of gloo's ring reduction.
        table = values.new_empty(self.size, *values.shape)
        dist.all_gather(list(table), values, group=self._group)
        return table
