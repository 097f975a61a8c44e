"""Keeping Lightning's `WeightAveraging` in fp32 beside a half model."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import nn

from lightning_gradkit.precision.masters import MasterWeights
from lightning_gradkit.utils.patches import Patches


def average_in_fp32(average: Any, masters: MasterWeights, patches: Patches) -> None:
    """`average` is torch's `AveragedModel`. It is half if it was copied after an earlier `validate` or `fit`."""

    def update(original: Callable[[object], None], model: nn.Module) -> None:
        original(SimpleNamespace(parameters=lambda: masters.in_fp32(model.parameters()), buffers=model.buffers))

    for parameter in average.parameters():
        if parameter.dtype == masters.dtype:
            parameter.data = parameter.data.float()
    if average.avg_fn is None:  # the foreach operators that take its place refuse a mix of dtypes
        patches.wrap(average, "update_parameters", update)
