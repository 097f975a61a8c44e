"""The base of modes that stand between autograd and torch's kernels."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """It leaves the inside of flex attention and `torch.cond` alone."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Those two compile themselves. Other modes make Dynamo refuse them, and for good."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):
            return func(*args, **(kwargs or {}))
        return self.call(func, func.overloadpacket.__name__, args, kwargs or {})

    def call(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def arguments_of(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """By name, with the defaults."""
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
