"""Whole-model figures from sharded tensors, without gathering them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradkit.ops.norms import safe_unit
from lightning_gradkit.ops.tensors import is_dtensor


@dataclass(frozen=True)
class Sharding:
    """How a model's values are spread over the default process group.

    Attributes:
        world_size: The number of ranks.
        flat_copies: How many ranks hold each of FSDP1's flat shards.
    """

    world_size: int
    flat_copies: int = 1

    def copies(self, parameter: Any) -> int:
        """How many ranks hold each value of the parameter."""
        if is_dtensor(parameter):
            mesh = parameter.device_mesh
            cuts = [mesh.size(dim) for dim, place in enumerate(parameter.placements) if not place.is_replicate()]
            return self.world_size // math.prod(cuts)
        flat = getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False)
        return self.flat_copies if flat else self.world_size

    def whole_norms(self, norms: Tensor, parameters: Sequence[Tensor], p: float) -> Tensor:
        """Each parameter's p-norm over all ranks, from the norms of the local shards."""
        if p == math.inf:
            return largest_on_any_rank(norms)
        unit = 1.0 if p in (1, 2) else safe_unit(largest_on_any_rank(norms))
        return self.whole_sums((norms / unit) ** p, parameters) ** (1 / p) * unit

    def whole_sums(self, values: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Sum one figure for each parameter over all ranks, counting replicas once."""
        copies = torch.tensor([self.copies(parameter) for parameter in parameters], dtype=values.dtype)
        values = values / copies.to(values.device, non_blocking=True)
        dist.all_reduce(values)
        return values


def largest_on_any_rank(values: Tensor) -> Tensor:
    """The element-wise maximum over ranks. NaN becomes inf, because backends may drop it from a maximum."""
    values = values.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf)
    dist.all_reduce(values, op=dist.ReduceOp.MAX)
    return values
