"""Exchanging plain numbers and bytes over a gloo group, and cutting a group so that no rank waits in it."""

import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lightning_gradkit.utils.classes import is_a

_CPU = torch.device("cpu")


def gather_rows(group: dist.ProcessGroup, row: np.ndarray) -> np.ndarray:
    """Each rank's vector. This calls the backend itself, which is quicker, and is not taken for part of a pass.

    In an all-to-all the ranks write to each other at once. gloo's all-gather goes round a ring, a rank at a time.
    """
    copies = row[None].repeat(group.size(), axis=0)
    table = np.empty_like(copies)
    backend: Any = group._get_backend(_CPU)
    backend.alltoall_base(torch.from_numpy(table), torch.from_numpy(copies), [], []).wait()
    return table


def gather_bytes(group: dist.ProcessGroup, data: bytes) -> list[bytes]:
    lengths = gather_rows(group, np.array([len(data)], np.int64)).flatten().tolist()
    rows = gather_rows(group, np.frombuffer(data.ljust(max(*lengths, 1)), np.uint8))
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
