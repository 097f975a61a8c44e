"""Exchanging plain numbers and bytes over a gloo group, and cutting a group so that no rank waits in it."""

import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradkit.utils.classes import is_a


def gather_tensor(group: dist.ProcessGroup, tensor: Tensor) -> Tensor:
    """Calls the backend itself, which is quicker than the dispatcher, and is not taken for part of a pass."""
    table = tensor.new_empty(group.size(), *tensor.shape)
    backend: Any = group._get_backend(tensor.device)
    backend.allgather([list(table)], [tensor]).wait()
    return table


def gather_bytes(group: dist.ProcessGroup, data: bytes) -> list[bytes]:
    lengths = gather_tensor(group, torch.tensor([len(data)], device="cpu")).flatten().tolist()
    padded = torch.frombuffer(bytearray(data.ljust(max(*lengths, 1))), dtype=torch.uint8)
    rows = gather_tensor(group, padded).numpy()
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def collectives_issued() -> float:
    """This rank's count over all groups. NaN, which equals no other count, if a backend keeps none."""
    groups: Any = dist.distributed_c10d._world.pg_map
    try:
        return float(sum(group._get_sequence_number_for_group() for group in groups))
    except RuntimeError:
        return math.nan


def cut(groups: Iterable[dist.ProcessGroup]) -> None:
    """Close this rank's connections, so that whatever waits for it in these groups raises an error."""
    for group in groups:
        for device in group._device_types:
            backend: Any = group._get_backend(device)
            with suppress(RuntimeError):
                if not is_a(backend, "ProcessGroupGloo"):
                    group.abort()
                elif group.size() > 1:
                    # gloo ignores `abort`, but closes all its connections when a wait times out.
                    peer, unused_tag = (group.rank() + 1) % group.size(), 0x6772_6164
                    backend.recv([torch.empty(1, device="cpu")], peer, unused_tag).wait(timedelta(milliseconds=1))
