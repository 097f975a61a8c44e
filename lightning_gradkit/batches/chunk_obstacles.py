"""States of torch in which a call can't be computed again in backward."""

from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

from lightning_gradkit.ops.passes import in_function_transform


def why_not_repeatable(module: nn.Module) -> str | None:
    """It completes "while ..."."""
    if in_function_transform():
        return "it is called under `vmap` or another transform of `torch.func`"
    if forward_ad._current_level >= 0:
        return "it is called in forward-mode differentiation"
    if parametrize._cache_enabled and any(map(parametrize.is_parametrized, module.modules())):
        return "it is called under `parametrize.cached()`"
    return None
