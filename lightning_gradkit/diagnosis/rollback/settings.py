"""Buffers that are set from outside, as masks, flags and a loss's weights are. A change to one is meant."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_gradkit.batches.names import Names
from lightning_gradkit.model.training_state import BUFFERS, model_tensors
from lightning_gradkit.ops.tensors import HALF_DTYPES, not_finite

_LOSS_WEIGHTS = Names(
    r"(\w+_)?(w|weights?|lambdas?|lambd|lam|alpha|beta|gamma|coefs?|coeff\w*|temperature|temp|tau|margin)(_\w+)?"
)
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64, *HALF_DTYPES}


def changed_loss_weights(model: nn.Module, saved: Mapping[str, Tensor]) -> list[str]:
    """Only its name and place tell such a buffer from a statistic that a hook keeps, and that bad data may spoil."""
    holders = {path for path, module in model.named_modules() if not path or "Loss" in type(module).__name__}
    return [
        key
        for key, live in model_tensors(model).items()
        if key.startswith(BUFFERS) and key in saved and _is_ordinary(live)
        for path, _, name in [key.removeprefix(BUFFERS).rpartition(".")]
        if path in holders and name in _LOSS_WEIGHTS
        if not (torch.equal(live.cpu(), saved[key].to("cpu", live.dtype)) or not_finite(live))
    ]


def flipped_switches(model: nn.Module, saved: Mapping[str, Tensor]) -> list[str]:
    """The buffers that have changed since, and hold only 0 and 1, as a mask or `fake_quant_enabled` does."""
    return [
        name
        for name, live in model_tensors(model).items()
        if name.startswith(BUFFERS) and (old := saved.get(name)) is not None and old.shape == live.shape
        if _is_switch(old) and _is_switch(now := live.cpu()) and not torch.equal(now, old)
    ]


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype in _DTYPES


def _is_switch(tensor: Tensor) -> bool:
    return _is_ordinary(tensor) and bool(((tensor == 0) | (tensor == 1)).all())
