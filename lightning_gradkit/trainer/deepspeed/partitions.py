"""Where ZeRO keeps this rank's part of each parameter and of its gradient."""

from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradkit.trainer.deepspeed.support import check_entry_points


class Partitions(Protocol):
    """Every tensor is a flat view of DeepSpeed's own memory, without padding. It is empty if this rank has no part."""

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters that the optimizer updates, in the same order on all ranks."""

    @property
    def is_offloaded(self) -> bool:
        """Whether gradients are copied to the host."""

    def weight(self, parameter: Tensor) -> Tensor:
        """The master weights of one of `parameters`."""

    def frozen_weight(self, parameter: Tensor) -> Tensor | None:
        """The weights of any other parameter; None if every rank holds all of them."""

    def gradients(self) -> list[Tensor]:
        """For each of `parameters`, the window's gradient at the loss scale, as the next step will read it."""

    def finish_window(self) -> None:
        """Complete the gradients of a window whose last backward pass did not know that it was the last."""


def partitions_of(deepspeed: Any) -> Partitions:
    return SplitParameters(deepspeed) if deepspeed.zero_optimization_stage() == 3 else SplitGroups(deepspeed)


class _Place(NamedTuple):
    group: int
    start: int
    size: int


class SplitGroups:
    """ZeRO 1 and 2 join each parameter group into one buffer, and give each rank one stretch of it.

    DeepSpeed's `safe_get_*` functions would gather each gradient on every rank.
    """

    _USED = (
        "averaged_gradients",
        "bit16_groups",
        "cpu_offload",
        "finalize_gradient_accumulation_boundary",
        "get_param_id",
        "grad_partition_insertion_offset",
        "grad_start_offset",
        "overlap_comm",
        "params_in_partition",
        "real_dp_process_group",
        "single_partition_of_fp32_groups",
    )

    def __init__(self, deepspeed: Any) -> None:
        self._deepspeed, self._zero = deepspeed, deepspeed.optimizer
        check_entry_points(self._zero, self._USED)
        self.parameters = [parameter for group in self._zero.bit16_groups for parameter in group]
        self.is_offloaded = bool(self._zero.cpu_offload)
        self._masters: list[Tensor] = self._zero.single_partition_of_fp32_groups
        self._places = {
            id(parameter): self._place(group, parameter)
            for group, members in enumerate(self._zero.params_in_partition)
            for parameter in members
            if parameter.numel()
        }
        self._nothing = self._masters[0].new_empty(0)

    def weight(self, parameter: Tensor) -> Tensor:
        place = self._places.get(id(parameter))
        return self._masters[place.group].detach().narrow(0, place.start, place.size) if place else self._nothing

    def frozen_weight(self, parameter: Tensor) -> None:
        return None

    def gradients(self) -> list[Tensor]:
        places = [self._places.get(id(parameter)) for parameter in self.parameters]
        if self.is_offloaded:
            flat: list[Any] = [master.grad for master in self._masters]
            return [flat[at.group].narrow(0, at.start, at.size) if at else self._nothing for at in places]
        by_start = [_by_start(self._zero.averaged_gradients[group]) for group in range(len(self._masters))]
        return [by_start[at.group][at.start].view(at.size) if at else self._nothing for at in places]

    def finish_window(self) -> None:
        if self._deepspeed.zero_optimization_stage() == 2:
            self._zero.finalize_gradient_accumulation_boundary()
        else:
            self._deepspeed.allreduce_gradients()

    def _place(self, group: int, parameter: Tensor) -> _Place:
        zero = self._zero
        rank, key = dist.get_rank(zero.real_dp_process_group[group]), zero.get_param_id(parameter)
        start = int(zero.grad_partition_insertion_offset[group][rank][key])
        left = parameter.numel() - int(zero.grad_start_offset[group][rank][key])
        return _Place(group, start, min(left, self._masters[group].numel() - start))


def _by_start(pieces: list[Tensor]) -> dict[int, Tensor]:
    """The pieces of a stretch, among which there may be padding, by where each starts."""
    return dict(zip(accumulate(map(torch.numel, pieces), initial=0), pieces, strict=False))


class SplitParameters:
    """ZeRO 3 gives each rank an equal part of every parameter, and pads the last ones.

    DeepSpeed's `safe_get_local_grad` may return a copy, which could not be clipped in place.
    """

    _USED = (
        "_fill_missing_grad_partitions",
        "_get_fp32_grad_state_partition",
        "_get_fp32_opt_state_partition",
        "dp_process_group",
        "finalize_gradient_accumulation_boundary",
        "fp16_groups",
        "offload_optimizer",
    )

    def __init__(self, deepspeed: Any) -> None:
        self._zero = deepspeed.optimizer
        check_entry_points(self._zero, self._USED)
        self.parameters = [parameter for group in self._zero.fp16_groups for parameter in group]
        self.is_offloaded = bool(self._zero.offload_optimizer)
        self._rank = dist.get_rank(self._zero.dp_process_group)
        self._sizes = list(map(self._size, self.parameters))

    def weight(self, parameter: Tensor) -> Tensor:
        padded: Tensor = self._zero._get_fp32_opt_state_partition(parameter, False)[0]
        return padded.detach()[: self._size(parameter)]

    def frozen_weight(self, parameter: Any) -> Tensor | None:
        return parameter.ds_tensor.detach()[: self._size(parameter)] if hasattr(parameter, "ds_tensor") else None

    def gradients(self) -> list[Tensor]:
        padded = (self._zero._get_fp32_grad_state_partition(parameter, False)[0] for parameter in self.parameters)
        return [gradient[:size] for gradient, size in zip(padded, self._sizes, strict=True)]

    def finish_window(self) -> None:
        self._zero.finalize_gradient_accumulation_boundary()
        self._zero._fill_missing_grad_partitions()

    def _size(self, parameter: Any) -> int:
        share: int = parameter.partition_numel()
        return max(0, min(share, int(parameter.ds_numel) - share * self._rank))
