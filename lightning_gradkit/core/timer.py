"""Time by phase of a training step, without waiting for the device."""

import time
from collections import deque
from itertools import pairwise
from typing import Any

import torch

PHASES = ("forward", "backward", "gradients", "optimizer")


class PhaseTimer:
    """On an accelerator, marks are timing events, which are read only once the device has passed them."""

    def __init__(self, device: torch.device) -> None:
        self._event_type = getattr(getattr(torch, device.type, None), "Event", None)
        if device.type not in ("cuda", "xpu"):
            self._event_type = None
        self._marks: list[tuple[str | None, Any]] = []
        self._unread: deque[tuple[list[tuple[str | None, Any]], int]] = deque()

    def switch(self, phase: str | None) -> str | None:
        """Begin a phase, and return the one that it interrupts."""
        previous = self._marks[-1][0] if self._marks else None
        if self._event_type is None:
            self._marks.append((phase, time.perf_counter()))
        else:
            event = self._event_type(enable_timing=True)
            event.record()
            self._marks.append((phase, event))
        return previous

    def end_batch(self, seconds: dict[str, float], *, ends_step: bool) -> None:
        """Add every batch that the device has finished to `seconds`."""
        self.switch(None)
        self._unread.append((self._marks, ends_step))
        self._marks = []
        while self._unread and (self._event_type is None or self._unread[0][0][-1][1].query()):
            marks, steps = self._unread.popleft()
            seconds["steps"] = seconds.get("steps", 0.0) + steps
            for (phase, start), (_, end) in pairwise(marks):
                if phase is not None:
                    spent = end - start if self._event_type is None else start.elapsed_time(end) / 1000
                    seconds[phase] = seconds.get(phase, 0.0) + spent
