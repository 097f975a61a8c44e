"""Counting the values that are zero, and those that are not finite."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lightning_gradkit.ops.foreach import kinds, pack_size, packs
from lightning_gradkit.ops.tensors import CHUNK, is_cpu
from lightning_gradkit.utils.devices import to_device


def count_values(tensors: Sequence[Tensor], device: torch.device, *, all_finite: bool = False) -> Tensor:
    """How many values of the dense tensors are not zero, and how many are not finite, as two integers."""
    total = torch.zeros(2, dtype=torch.long, device=device)
    for kind in kinds(tensors):
        on_cpu = is_cpu(kind.device)
        total += to_device(
            _count_on_cpu(kind.tensors, all_finite) if on_cpu else _count_on_device(kind.tensors), device
        )
    return total


def _count_on_cpu(tensors: list[Tensor], all_finite: bool) -> Tensor:
    nonzero = sum(int(torch.count_nonzero(tensor)) for tensor in tensors)
    suspects = () if all_finite else packs(tensors, CHUNK)
    return torch.tensor([nonzero, sum(int(torch.count_nonzero(pack.joined() * 0)) for pack in suspects)])


def _count_on_device(tensors: list[Tensor]) -> Tensor:
    """The 0-norm counts without the int64 copy that `count_nonzero` makes. Only inf and NaN survive `* 0`."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    counts = []
    for pack in packs(tensors, pack_size(tensors, 2 * tensors[0].element_size())):
        values = pack.joined()
        counts += [vector_norm(values, 0, dtype=dtype), vector_norm(values * 0, 0, dtype=dtype)]
        del values
    return torch.stack(counts).view(-1, 2).long().sum(dim=0) if counts else tensors[0].new_zeros(2, dtype=torch.long)
