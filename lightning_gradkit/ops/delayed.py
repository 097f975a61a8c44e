"""Reading values from an accelerator without stalling it."""

from collections import deque
from typing import Generic, TypeVar

import torch
from torch import Tensor

from lightning_gradkit.ops.tensors import is_cpu

Key = TypeVar("Key")

# By the time a value is read, this many later steps are queued, so the device never runs out of work.
DELAY = 2


class DelayedReads(Generic[Key]):
    """A queue of small vectors on their way to the host.

    The delay is fixed, and not "whenever it is ready", so that all ranks learn of a value in the same step.
    """

    def __init__(self, device: torch.device) -> None:
        self._delay = 0 if is_cpu(device) else DELAY
        self._queue: deque[tuple[Key, Tensor, torch.Event | None]] = deque()

    def put(self, key: Key, values: Tensor) -> None:
        event = None
        if not values.is_cpu:
            device = values.device
            values = values.to("cpu", non_blocking=device.type != "mps")
            if device.type != "mps":
                event = torch.Event(device)
                event.record(torch.accelerator.current_stream(device))
        self._queue.append((key, values, event))

    def take(self, *, everything: bool = False) -> list[tuple[Key, list[float]]]:
        """Those that are old enough, or with `everything` all, which waits for the device."""
        found = []
        while len(self._queue) > (0 if everything else self._delay):
            key, values, event = self._queue.popleft()
            if event is not None and not event.query():
                event.synchronize()
            found.append((key, list(map(float, values.numpy()))))
        return found

    def clear(self) -> None:
        self._queue.clear()
