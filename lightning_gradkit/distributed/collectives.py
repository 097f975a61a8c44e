"""A collective as plain data, and how a rank that never reached it takes part with zeros."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Work

from lightning_gradkit.ops.tensors import sparse_zeros

# For each operator that can be stood in for: the process group's method, and the class of its options.
_METHODS = {
    "allreduce_": ("allreduce", "AllreduceOptions"),
    "allreduce_coalesced_": ("allreduce_coalesced", "AllreduceCoalescedOptions"),
    "allgather_": ("allgather", "AllgatherOptions"),
    "_allgather_base_": ("_allgather_base", "AllgatherOptions"),
    "allgather_coalesced_": ("allgather_coalesced", "AllgatherOptions"),
    "allgather_into_tensor_coalesced_": ("allgather_into_tensor_coalesced", "AllgatherOptions"),
    "reduce_scatter_": ("reduce_scatter", "ReduceScatterOptions"),
    "_reduce_scatter_base_": ("_reduce_scatter_base", "ReduceScatterOptions"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced", "ReduceScatterOptions"),
    "broadcast_": ("broadcast", "BroadcastOptions"),
    "reduce_": ("reduce", "ReduceOptions"),
    "gather_": ("gather", "GatherOptions"),
    "scatter_": ("scatter", "ScatterOptions"),
    "alltoall_": ("alltoall", "AllToAllOptions"),
    "alltoall_base_": ("alltoall_base", "AllToAllOptions"),
    "barrier": ("barrier", "BarrierOptions"),
}
POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
# An all-reduce of so few values is taken for one of counts, and not of weights or activations.
MOST_COUNTS = 8
# An older torch does not tell the kind of reduction.
_ADDING = (None, dist.ReduceOp.SUM.value, dist.ReduceOp.AVG.value)


class Operator:
    """One of the dispatcher's `c10d` operators. Its tensors come before its process group."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.overload = getattr(torch.ops.c10d, name).default
        self.positions = {argument.name: index for index, argument in enumerate(self.overload._schema.arguments)}


def operators() -> list[Operator]:
    names = [name.removeprefix("c10d::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    return [operator for operator in map(Operator, names) if "process_group" in operator.positions]


def why_no_stand_ins(device: torch.device) -> str | None:
    """The reason, and its remedy, why a rank that has failed could not take part in its peers' collectives."""
    group = dist.group.WORLD
    if group is not None and type(group) is not dist.ProcessGroup:
        return (
            f"ranks wait for each other through {type(group).__name__}, a process group whose collectives bypass "
            "torch's dispatcher and so can't be followed. Use a backend such as NCCL or gloo"
        )
    # Before 2.10, torch does not tell if a collective adds, averages or takes a maximum. Only gloo forgives a guess.
    if device.type == "cpu" or hasattr(torch.classes.c10d.ReduceOp(), "op"):
        return None
    return f"ranks that wait for each other on {device.type} need torch 2.10, not {torch.__version__}. Upgrade torch"


class Collective(NamedTuple):
    """`tensors` has the nesting of the operator's arguments, with a dict that describes each tensor."""

    operator: str
    group: str
    tensors: list[Any]
    reduction: int | None
    root: int | None
    splits: list[list[int]]

    def as_text(self) -> str:
        return json.dumps(self, default=str)

    @property
    def can_be_stood_in_for(self) -> bool:
        return self.operator in _METHODS

    @property
    def may_share_a_count(self) -> bool:
        if self.operator == "allgather_":  # FSDP1 gathers its shards so on a CPU, and the pack its numbers in float64
            own = self.tensors[1][0]
            return math.prod(own["shape"]) == 1 and own["dtype"] is not torch.float64
        adds = self.operator == "allreduce_" and self.reduction in _ADDING
        return adds and math.prod(self.tensors[0][0]["shape"]) <= MOST_COUNTS


@dataclass
class Call:
    operator: Operator
    arguments: Sequence[Any]

    @property
    def group(self) -> dist.ProcessGroup:
        return dist.ProcessGroup.unbox(self._argument("process_group"))

    def describe(self) -> Collective:
        reduction = getattr(self._argument("reduce_op"), "op", None)
        splits = [self._argument(name) for name in ("output_split_sizes", "input_split_sizes")]
        return Collective(
            self.operator.name,
            self.group.group_name,
            _described(self.arguments[: self.operator.positions["process_group"]]),
            reduction and reduction(),
            self._argument("root_rank"),
            [sizes for sizes in splits if sizes is not None],
        )

    def _argument(self, name: str) -> Any:
        position = self.operator.positions.get(name)
        return None if position is None else self.arguments[position]


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {
            "shape": value.shape,
            "dtype": value.dtype,
            "cpu": value.is_cpu,
            "sparse": value.is_sparse and value.sparse_dim(),
        }
    return [_described(item) for item in value]


def stand_in(issued: Mapping[int, Collective], group: dist.ProcessGroup, device: torch.device) -> Work:
    """Issue, with zeros, the collective that these members of `group`, by their rank in it, have issued."""
    peer = next(iter(issued.values()))
    method, options_class = _METHODS[peer.operator]
    options = getattr(torch._C._distributed_c10d, options_class)()
    if peer.reduction is not None:
        # A sum of zeros needs no factor.
        kind = dist.ReduceOp.RedOpType(peer.reduction)
        options.reduceOp = dist.ReduceOp.SUM if kind == dist.ReduceOp.PREMUL_SUM else kind
    if peer.root is not None:
        options.rootRank = peer.root
    tensors, splits = _own_arguments(issued, group.rank(), group.size())
    if peer.operator == "barrier":
        options.device = _zeros(tensors.pop(), device).device
    return getattr(group, method)(*_zeros(tensors, device), *splits, options)  # type: ignore[no-any-return]


def _own_arguments(issued: Mapping[int, Collective], rank: int, size: int) -> tuple[list[Any], list[list[int]]]:
    """This rank's tensors and split sizes, which in some collectives differ from a peer's."""
    peer = next(iter(issued.values()))
    first, last = peer.tensors[0], peer.tensors[-1]
    match peer.operator:
        case "allgather_":
            return [first, [first[0][rank]]], []
        case "reduce_scatter_":
            return [[last[0][rank]], last], []
        case "gather_":
            return [[last * size] if rank == peer.root else [], last], []
        case "scatter_":
            return [first, [first * size] if rank == peer.root else []], []
        case "alltoall_":
            # Two ranks that both stand in send each other nothing.
            nothing = {**first[0], "shape": [0]}
            sides = [
                [issued[r].tensors[side][rank] if r in issued else nothing for r in range(size)] for side in (1, 0)
            ]
            return sides, []
        case "alltoall_base_" if any(any(each.splits) for each in issued.values()):
            splits = [
                [_share(issued[r], side, rank, size) if r in issued else 0 for r in range(size)] for side in (1, 0)
            ]
            return [{**first, "shape": [sum(sizes), *first["shape"][1:]]} for sizes in splits], splits
    return list(peer.tensors), peer.splits


def _share(collective: Collective, side: int, rank: int, size: int) -> int:
    sizes = collective.splits[side]
    return sizes[rank] if sizes else int(collective.tensors[side]["shape"][0]) // size


def _zeros(description: Any, device: torch.device) -> Any:
    if isinstance(description, list):
        return [_zeros(item, device) for item in description]
    shape, sparse_dim = description["shape"], description["sparse"]
    dtype = getattr(torch, description["dtype"].removeprefix("torch."))
    device = torch.device("cpu") if description["cpu"] else device
    if not sparse_dim:
        return torch.zeros(shape, dtype=dtype, device=device)
    return sparse_zeros(shape, sparse_dim, dtype, device)
