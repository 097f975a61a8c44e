"""Keeping recurrent layers in bf16 on an accelerator.

Under autocast, cuDNN's RNNs run in fp16 whatever dtype was asked for. With no loss scale, their gradients underflow.
"""

from collections.abc import Callable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_gradkit.utils.patches import Patches


def keep_in_bf16(model: nn.Module, device_type: str, patches: Patches) -> None:
    """Run the model's recurrent layers, whose weights are bf16, outside autocast until `patches` closes."""

    def forward(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        args, kwargs = apply_to_collection((args, kwargs), Tensor, _narrowed)
        with torch.autocast(device_type, enabled=False):
            return original(*args, **kwargs)

    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            patches.wrap(module, "forward", forward)


def _narrowed(tensor: Tensor) -> Tensor:
    return tensor.bfloat16() if tensor.is_floating_point() else tensor
