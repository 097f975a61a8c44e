"""Whether an accelerator has room for what the pack would keep on it.

A copy that fits when it is made can still take the memory that the next pass or the optimizer needs, and so end a run
that would have gone on without the pack. What has no room waits in host memory, which costs a transfer.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradkit.ops.foreach import LEAST_SCRATCH_BYTES

# The share of a device that is taken to be lost between the allocator's blocks.
FRAGMENTED = 0.05
# The second step is the first whose passes run beside the optimizer's state.
STEPS_TO_PEAK = 2


class Unused(NamedTuple):
    """The bytes of a device that this process could still take."""

    now: float
    at_peak: float


def unused(device: torch.device) -> Unused:
    """Without limit where the device does not tell, as on the CPU, on MPS and under a plugged-in allocator."""
    try:
        module = torch.get_device_module(device)
        (free, total), stats = module.mem_get_info(device), module.memory_stats_as_nested_dict(device)
        reserved, allocated = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]
        allowed = getattr(module, "get_per_process_memory_fraction", lambda _: 1.0)(device) * total
    except (AttributeError, KeyError, RuntimeError):
        return Unused(math.inf, math.inf)
    usable = (1 - FRAGMENTED) * min(free + reserved["current"], allowed)
    return Unused(usable - allocated["current"], usable - allocated["peak"])


def large_totals(tensors: Iterable[Tensor]) -> dict[torch.device, int]:
    """The tensors' bytes on each accelerator, if they are more than the scratch that the pack takes in any case."""
    totals: Counter[torch.device] = Counter()
    for tensor in tensors:
        if not tensor.is_cpu and tensor.layout is torch.strided:
            totals[tensor.device] += tensor.numel() * tensor.element_size()
    return {device: total for device, total in totals.items() if total > LEAST_SCRATCH_BYTES}


class Room:
    """Judges by the most memory that the run has needed, and finds no room before that is known."""

    def __init__(self) -> None:
        self.steps = 0

    def count_step(self) -> None:
        """A step has ended."""
        self.steps += 1

    def is_enough_for(self, tensors: Iterable[Tensor]) -> bool:
        """Whether so much can be kept through a pass, with as much again to spare."""
        totals = large_totals(tensors).items()
        return all(self.steps >= STEPS_TO_PEAK and 2 * total <= unused(device).at_peak for device, total in totals)
