"""Keeping Lightning's averages of the weights in fp32 beside a half model."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradkit.precision.masters import MasterWeights
from lightning_gradkit.utils.patches import Patches


def widen(average: nn.Module, half: torch.dtype) -> None:
    """A callback's copy of the model is half if it was made after an earlier `validate` or `fit`."""
    for parameter in average.parameters():
        if parameter.dtype == half:
            parameter.data = parameter.data.float()


class WideAverage:
    """Makes a `WeightAveraging` average the masters."""

    def __init__(self, callback: Any, masters: MasterWeights, patches: Patches) -> None:
        self._average, self._masters = callback._average_model, masters
        self._unrounded: list[Tensor] = []
        widen(self._average, masters.dtype)
        patches.wrap(self._average, "update_parameters", self._update)
        patches.wrap(callback, "_swap_models", self._swap)

    def _update(self, original: Callable[[object], None], model: nn.Module) -> None:
        original(SimpleNamespace(parameters=lambda: self._masters.in_fp32(model.parameters()), buffers=model.buffers))

    def _swap(self, original: Callable[[nn.Module], None], model: nn.Module) -> None:
        """For each validation the average goes into the half weights and back, which rounds it."""
        parameters, earlier = [each.detach() for each in self._average.parameters()], self._unrounded
        self._unrounded = [] if earlier else [each.to("cpu", copy=True) for each in parameters]
        original(model)
        for parameter, values in zip(parameters, earlier, strict=False):
            parameter.copy_(values)
