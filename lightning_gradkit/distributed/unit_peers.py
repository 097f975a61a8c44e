"""The ranks that wait for each other inside a call of some FSDP units."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.ops.shards import all_reduce_
from lightning_gradkit.ops.tensors import is_dtensor
from lightning_gradkit.utils.classes import is_a


class UnitPeers:
    """In training that is all ranks, since replicas average each call's gradient.

    In evaluation it is only those that hold shards of one replica. Replicas may have different numbers of batches.

    Args:
        units: The units, with their parameters sharded.
        ranks: All ranks.
        is_training: Whether the running pass is one of training.
    """

    def __init__(self, units: Iterable[nn.Module], ranks: ControlGroup, is_training: Callable[[], bool]) -> None:
        self._groups = list(dict.fromkeys(group for unit in units for group in _shard_groups(unit)))
        self._ranks, self._is_training = ranks, is_training

    def max(self, values: Sequence[float]) -> list[float]:
        if self._is_training():
            return self._ranks.max(values)
        largest = torch.tensor(values, dtype=torch.float64, device="cpu")
        for group in self._groups:
            all_reduce_(largest, dist.ReduceOp.MAX, group)
        return largest.tolist()


def _shard_groups(unit: Any) -> Iterator[dist.ProcessGroup]:
    if is_a(unit, "FullyShardedDataParallel"):
        if unit.sharding_strategy.name != "NO_SHARD":
            yield unit.process_group
        return
    for parameter in unit.parameters():
        for axis, place in enumerate(parameter.placements if is_dtensor(parameter) else ()):
            if not place.is_replicate():
                yield parameter.device_mesh.get_group(axis)
