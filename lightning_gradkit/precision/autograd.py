"""`torch.autograd.grad` under a loss scale."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.ops.passes import in_function_transform
from lightning_gradkit.precision.scaler import LossScaler
from lightning_gradkit.trainer.internals import trainer_of
from lightning_gradkit.trainer.scaling import current_scale
from lightning_gradkit.utils.devices import to_device


def unscaled_grad(
    module: torch.nn.Module,
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    """The true gradients of `outputs` with respect to `inputs`, computed at the run's loss scale.

    Use it for a gradient penalty or an adversarial step. In fp16, a plain `torch.autograd.grad`
    underflows. If the scale is too high the result is not finite, the step that uses it is skipped
    and the scale falls. Without a loss scaler this is `torch.autograd.grad`.

    Args:
        module: The LightningModule, usually `self`.
        outputs: What to differentiate. A mean suits the loss scale better than a sum.
        inputs: What to differentiate by.
        kwargs: For `torch.autograd.grad`, such as `create_graph=True`.
    """
    trainer = trainer_of(module)
    scaler = getattr(trainer.precision_plugin, "scaler", None) if trainer is not None else None
    if scaler is None or not scaler.is_enabled():
        return torch.autograd.grad(outputs, inputs, **kwargs)
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    scale = current_scale(scaler, outputs[0].device)
    with torch.autocast(outputs[0].device.type, enabled=False):
        gradients = torch.autograd.grad(
            [_wide(output) * to_device(scale, output.device) for output in outputs], inputs, **kwargs
        )
    true = tuple(None if each is None else _wide(each) / to_device(scale, each.device) for each in gradients)
    if isinstance(scaler, LossScaler) and not (torch.compiler.is_compiling() or in_function_transform()):
        scaler.note_true(true)
    return true


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
