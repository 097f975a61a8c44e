"""The learning rates that schedulers set, for the host, without a wait for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.ops.delayed import DelayedReads
from lightning_gradkit.utils.devices import to_device


class StepRates:
    """Rates that are tensors on an accelerator, as a captured optimizer's are, arrive with their step's loss."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._reads: DelayedReads[tuple[int, list[float | None]]] = DelayedReads(device)

    def take(
        self, optimizers: Sequence[Optimizer], step: int, *, everything: bool
    ) -> list[tuple[int, list[float], list[float]]]:
        """For each step that has arrived, the rates and the base rates of the groups that have a scheduler."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups if "initial_lr" in group]
        values = [group[key] for group in groups for key in ("lr", "initial_lr")]
        on_host = [None if isinstance(each, Tensor) and not each.is_cpu else float(each) for each in values]
        others = [each.detach().reshape(()) for each, known in zip(values, on_host, strict=True) if known is None]
        if others:
            self._reads.put((step, on_host), torch.stack([to_device(each, self._device) for each in others]).float())
        arrived = self._reads.take(everything=everything or not others)
        if not others:
            arrived.append(((step, on_host), []))
        filled = [(at, [read.pop(0) if each is None else each for each in known]) for (at, known), read in arrived]
        return [(at, numbers[::2], numbers[1::2]) for at, numbers in filled]
