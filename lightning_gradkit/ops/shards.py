"""Whole-model figures from sharded tensors, without gathering them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradkit.ops.foreach import Pack, kinds
from lightning_gradkit.ops.norms import safe_unit
from lightning_gradkit.ops.tensors import is_dtensor, local
from lightning_gradkit.utils.devices import to_device


@dataclass(frozen=True)
class Sharding:
    """How a model's values are spread over the default process group.

    Attributes:
        world_size: The number of ranks.
        known_copies: How many ranks hold each value of FSDP1's flat shards and of some other parameters, by their id.
    """

    world_size: int
    known_copies: Mapping[int, int] = field(default_factory=dict)

    def copies(self, tensor: Any) -> int:
        """How many ranks hold each value of a parameter or a DTensor, once partial sums are added up."""
        if is_dtensor(tensor):
            cuts = (tensor.device_mesh.size(axis) for axis, place in enumerate(tensor.placements) if _cuts(place))
            return self.world_size // math.prod(cuts)
        return self.known_copies.get(id(tensor), self.world_size)

    def is_whole(self, parameter: Tensor) -> bool:
        return not is_dtensor(parameter) and id(parameter) not in self.known_copies

    def whole_norms(self, norms: Tensor, parameters: Sequence[Tensor], p: float) -> Tensor:
        """Each parameter's p-norm over all ranks, from the norms of the local shards."""
        if p == math.inf:
            return largest_on_any_rank(norms)
        unit = 1.0 if p in (1, 2) else safe_unit(largest_on_any_rank(norms))
        return self.whole_sums((norms / unit) ** p, parameters) ** (1 / p) * unit

    def whole_sums(self, values: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Sum one figure for each parameter over all ranks, counting replicas once."""
        copies = torch.tensor([self.copies(parameter) for parameter in parameters], dtype=values.dtype)
        return all_reduce_(values / to_device(copies, values.device))


def placed_like(tensor: Tensor | None, parameter: Tensor) -> Tensor:
    """Whichever of the two tells how the tensor is spread. A gradient need not be placed as its parameter is."""
    return tensor if tensor is not None and is_dtensor(tensor) else parameter


def all_reduce_(values: Tensor, op: Any = None, group: Any = None) -> Tensor:
    """Reduce in place, by default to the sum. CPU offload leaves values on a device that NCCL does not serve."""
    served = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    carrier = values if values.device.type in served else to_device(values, torch.device(served[0]))
    dist.all_reduce(carrier, dist.ReduceOp.SUM if op is None else op, group)
    return values if carrier is values else values.copy_(carrier)


def largest_on_any_rank(values: Tensor) -> Tensor:
    """The element-wise maximum over ranks. NaN becomes inf, because backends may drop it from a maximum."""
    return all_reduce_(values.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf), dist.ReduceOp.MAX)


def is_partial(tensor: Tensor | None) -> bool:
    """Whether each rank holds only a term of every value, as tensor parallelism can leave a gradient."""
    return tensor is not None and is_dtensor(tensor) and any(place.is_partial() for place in tensor.placements)  # type: ignore[attr-defined]


def summed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors, with each partial one replaced by its sum. Those that are placed alike share a collective."""
    results = list(tensors)
    alike: dict[tuple[Any, Any], list[int]] = {}
    tensor: Any
    for index, tensor in enumerate(tensors):
        if is_partial(tensor):
            alike.setdefault((tensor.device_mesh, tensor.placements), []).append(index)
    for indices in alike.values():
        for kind in kinds([local(tensors[index]) for index in indices]):
            members = [indices[position] for position in kind.positions]
            for index, whole in zip(members, _sum_alike([tensors[index] for index in members]), strict=True):
                results[index] = whole
    return results


def _sum_alike(tensors: Sequence[Any]) -> list[Tensor]:
    # Importing this takes a noticeable time, and a program that has DTensors has paid for it already.
    from torch.distributed.tensor import DTensor, Replicate

    mesh, placements = tensors[0].device_mesh, tensors[0].placements
    pack = Pack([local(tensor).detach() for tensor in tensors], [])
    terms = DTensor.from_local(
        pack.joined(), mesh, [place if place.is_partial() else Replicate() for place in placements]
    )
    whole = [Replicate() if place.is_partial() else place for place in placements]
    return [
        DTensor.from_local(values, mesh, whole, shape=tensor.shape, stride=tensor.stride())
        for values, tensor in zip(pack.split(terms.full_tensor()), tensors, strict=True)
    ]


def _cuts(place: Any) -> bool:
    return not (place.is_replicate() or place.is_partial())
