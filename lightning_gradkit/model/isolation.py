"""Running a model without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_gradkit.model.snapshots import ModuleState, RandomState


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Restore buffers, metrics, random state, and each module's plain attributes, such as counters and lists."""
    snapshot, random_state = ModuleState(model).snapshot(), RandomState(device_of(model))
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    lists = [(value, list(value)) for _, saved in attributes for value in saved.values() if type(value) is list]
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for live, saved in attributes:
            live.clear()
            live.update(saved)
        for value, items in lists:
            value[:] = items
        snapshot.restore()
        random_state.restore()
