"""Time by phase of a training step, without waiting for the device."""

import time
from collections import defaultdict, deque
from enum import Enum
from itertools import pairwise
from typing import Any

import torch


class Phase(str, Enum):
    """The values are parts of logged tags and stored keys."""

    FORWARD = "forward"
    BACKWARD = "backward"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"


PHASES = tuple(phase.value for phase in Phase)

_Marks = list[tuple[Phase | None, Any]]


class Timer:
    """Times nothing, for a run in which nobody asks."""

    def switch(self, phase: Phase | None) -> Phase | None:
        """Begin a phase, and return the one that it interrupts."""
        return None

    def end_batch(self, *, ends_step: bool) -> dict[str, float]:
        """Seconds by phase of the batches that the device has finished, and under "steps" their number of steps."""
        return {}


class PhaseTimer(Timer):
    """On an accelerator, marks are timing events, which are read only once the device has passed them."""

    def __init__(self, device: torch.device) -> None:
        self._event_type = getattr(torch, device.type).Event if device.type in ("cuda", "xpu") else None
        self._marks: _Marks = []
        self._unread: deque[tuple[_Marks, bool]] = deque()

    def switch(self, phase: Phase | None) -> Phase | None:
        previous = self._marks[-1][0] if self._marks else None
        if self._event_type is None:
            self._marks.append((phase, time.perf_counter()))
        else:
            event = self._event_type(enable_timing=True)
            event.record()
            self._marks.append((phase, event))
        return previous

    def end_batch(self, *, ends_step: bool) -> dict[str, float]:
        self.switch(None)
        self._unread.append((self._marks, ends_step))
        self._marks = []
        seconds: dict[str, float] = defaultdict(float)
        while self._unread and (self._event_type is None or self._unread[0][0][-1][1].query()):
            marks, steps = self._unread.popleft()
            seconds["steps"] += steps
            for (phase, start), (_, end) in pairwise(marks):
                if phase is not None:
                    spent = end - start if self._event_type is None else start.elapsed_time(end) / 1000
                    seconds[phase._value_] += spent  # `value` is a property, and several times as slow
        return seconds
