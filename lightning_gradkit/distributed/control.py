"""Agreement between ranks on small host values."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_gradkit.utils.patches import Patches

T = TypeVar("T")

_COLLECTIVE = re.compile(r"_?(all_?gather|allreduce|all_?to_?all|broadcast|barrier|gather|reduce|scatter|send|recv)")


class ControlGroup:
    """A gloo group of its own keeps these messages off the accelerator and out of the gradients' queue."""

    def __init__(self, strategy: Any) -> None:
        self.size: int = strategy.world_size
        self.rank: int = strategy.global_rank
        self._timeout = getattr(strategy, "_timeout", None)
        self._group: Any = None

    @property
    def _side_group(self) -> Any:
        """Made at the first exchange, so that a run that only watches needs no second backend."""
        if self._group is None:
            self._group = dist.new_group(backend="gloo", timeout=self._timeout)
        return self._group

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None

    def sum(self, values: Sequence[float]) -> list[float]:
        return list(values) if self.size == 1 else self._table(values).sum(dim=0).tolist()

    def max(self, values: Sequence[float]) -> list[float]:
        """NaN on any rank gives NaN."""
        return list(values) if self.size == 1 else self._table(values).amax(dim=0).tolist()

    def _table(self, values: Sequence[float]) -> torch.Tensor:
        # For a few numbers, one exchange is quicker than the two rounds of gloo's ring reduction.
        table = torch.empty(self.size, len(values), dtype=torch.float64)
        dist.all_gather(list(table), torch.tensor(values, dtype=torch.float64), group=self._side_group)
        return table

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._side_group)
        return values


class CollectiveBan:
    """Turns a collective call into an error, where another rank might never make the matching call."""

    def __init__(self, patches: Patches) -> None:
        self._message: str | None = None
        for name in list(vars(dist.ProcessGroup)):
            if _COLLECTIVE.match(name):
                patches.set(dist.ProcessGroup, name, self._guarded(getattr(dist.ProcessGroup, name)))

    def _guarded(self, method: Any) -> Any:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if self._message is not None:
                raise RuntimeError(self._message)
            return method(*args, **kwargs)

        return guarded

    @contextmanager
    def enforced(self, message: str) -> Iterator[None]:
        previous, self._message = self._message, message
        try:
            yield
        finally:
            self._message = previous
