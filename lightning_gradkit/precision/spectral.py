"""Making torch's spectral norm work with half weights on a CPU, where autocast leaves out its vector products."""

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm


def narrow_singular_vectors(model: nn.Module, dtype: torch.dtype) -> None:
    """Give them their weight's dtype. Each pass estimates them anew, so their rounding errors don't add up."""
    for module in model.modules():
        if isinstance(module, ParametrizationList) and isinstance(module[0], _SpectralNorm):
            _narrow(module[0], ("_u", "_v"), module.original, dtype)
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                _narrow(module, (f"{hook.name}_u", f"{hook.name}_v"), getattr(module, f"{hook.name}_orig"), dtype)


def _narrow(owner: nn.Module, names: tuple[str, str], weight: object, dtype: torch.dtype) -> None:
    for name, vector in owner.named_buffers(recurse=False):
        if name in names and getattr(weight, "dtype", None) == dtype:
            vector.data = vector.data.to(dtype)
