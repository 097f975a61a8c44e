"""Whether an accelerator has room for what the pack would keep on it.

A copy that fits when it is made can still take the memory that the next pass or the optimizer needs, and so end a run
that would have gone on without the pack. What has no room waits in host memory, which costs a transfer.
"""

import math
from collections import Counter
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradkit.ops.foreach import LEAST_SCRATCH_BYTES
from lightning_gradkit.utils.messages import Notices

# The share of a device that is taken to be lost between the allocator's blocks.
FRAGMENTED = 0.05


class Kept(Enum):
    """What the pack keeps, and how a user does without it."""

    WEIGHTS = (
        "the update ratio's copy of the weights",
        "List `GradientStatsLogger(update_ratio=False)` to do without it, or raise its `every_n_steps`.",
    )
    WINDOW = (
        "the batches that are kept for a second pass",
        "`GradientGuard(diagnose=False)` keeps none, unless it drops bad samples.",
    )
    STATE = ("snapshots of buffers, torchmetrics and untrained weights", "Smaller batches would make room.")
    EVALUATION_BATCH = ("OOMSplit's copy of each batch in evaluation", "`OOMSkip` makes none.")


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
    """One for a run. It judges by the most memory that the run has needed, and finds no room before that is known.

    Args:
        notices: Where it says that there is no room. They are not the report's, since the run is healthy.

    Attributes:
        has_passes_in_step: Whether an optimizer has run the model again inside its step, as LBFGS does.
    """

    def __init__(self, notices: Notices | None = None) -> None:
        self._notices = notices or Notices()
        self._optimizers: set[int] = set()
        self._steps_with_state = 0
        self._granted: dict[int, dict[torch.device, int]] = {}
        self.has_passes_in_step = False

    @property
    def knows_peak(self) -> bool:
        """An optimizer's first step builds its state, so only the passes of later steps run beside that."""
        return self._steps_with_state >= len(self._optimizers) > 0

    def count_step(self, optimizer: int = 0, passes: int = 1) -> None:
        """A step that was not skipped has ended."""
        self.has_passes_in_step |= passes > 1
        self._steps_with_state = self._steps_with_state + 1 if optimizer in self._optimizers else 0
        self._optimizers.add(optimizer)

    def grants(self, keeper: object, what: Kept, tensors: Iterable[Tensor]) -> bool:
        """Whether so much can be kept through a pass, beside what others keep, with as much again to spare."""
        self._granted.pop(id(keeper), None)
        if not (totals := large_totals(tensors)):
            return True
        for device, total in totals.items():
            kept = total + sum(others.get(device, 0) for others in self._granted.values())
            if not self.knows_peak or 2 * kept > unused(device).at_peak:
                self.note_lack(what, device)
                return False
        self._granted[id(keeper)] = totals
        return True

    def note_lack(self, what: Kept, device: torch.device) -> None:
        """Something goes to the host. Every run's first steps have that, so they are not worth a warning."""
        if self.knows_peak:
            name, remedy = what.value
            self._notices.warn_once(
                what.name,
                f"{device} is nearly full at this run's peak, so host memory takes {name}. Results are the same, but "
                f"each copy takes time. {remedy} If the peak is that of a search for the batch size, call "
                "`torch.cuda.reset_peak_memory_stats()` after the search.",
            )
