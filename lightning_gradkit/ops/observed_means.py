"""What the means in a pass average over, where there is no autograd graph to read it from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_LABEL_LOSSES = (F.cross_entropy, F.nll_loss)
_DIVISIONS = ("div", "true_divide", "__truediv__")


class ObservedMeans(TorchFunctionMode):
    """Notes each scalar that a loss over labels, a mean or a division gives inside the block, with its denominator."""

    def __init__(self) -> None:
        super().__init__()
        self._means: list[tuple[Tensor, Tensor | float]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        is_scalar = type(result) is Tensor and not result.dim() and result.is_floating_point()
        if is_scalar and (count := _denominator(func, args, kwargs or {})) is not None:
            self._means.append((result, count))
        return result

    @property
    def has_empty_mean(self) -> bool:
        return any(not count for _, count in self._means)

    def denominator_of(self, value: object) -> float | None:
        """That of the latest mean with this value. `self.log` copies its tensor, so only the value can tell."""
        if not isinstance(value, Tensor) or value.numel() != 1:
            return None
        for mean, count in reversed(self._means):
            if torch.isclose(mean.to(value), value, rtol=0, atol=0, equal_nan=True):
                return float(count)
        return None


def _denominator(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | float | None:
    name = getattr(func, "__name__", "")
    if func in _LABEL_LOSSES and len(args) > 1 and kwargs.get("reduction", "mean") == "mean":
        labels, weight = args[1], kwargs.get("weight")
        if labels.is_floating_point():
            return None
        counted = labels[labels != kwargs.get("ignore_index", -100)]
        return float(counted.numel()) if weight is None else weight[counted].sum()
    if name == "mean" and args and isinstance(args[0], Tensor):
        return float(args[0].numel()) if args[0].dim() else None
    return args[1] if name in _DIVISIONS and len(args) > 1 and isinstance(args[1], Tensor) else None
