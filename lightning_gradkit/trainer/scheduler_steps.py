"""Wrapping a scheduler's `step`, out of sight of its `state_dict`, which takes all of its attributes."""

from collections.abc import Callable
from typing import Any

from lightning_gradkit.utils.patches import Patches


def wrap_scheduler_step(patches: Patches, scheduler: object, wrapper: Callable[..., object]) -> None:
    patches.wrap(scheduler, "step", wrapper)
    if hasattr(scheduler, "state_dict"):
        patches.wrap(scheduler, "state_dict", _without_wrappers)


def _without_wrappers(original: Callable[[], Any]) -> object:
    if isinstance(state := original(), dict):
        return {key: value for key, value in state.items() if not (key in ("step", "state_dict") and callable(value))}
    return state
