"""A torch function mode that only watches, with the two ways mended in which any such mode changes a result."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.shared import shared_change

# Under a mode these leave their fast path, which gives padding other values.
_FAST_IN_EVAL = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class WatchingMode(TorchFunctionMode):
    """Enter it with `watching`. It sees nothing of torch's attention layers while they are in eval mode."""

    def see(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: object) -> None:
        raise NotImplementedError

    @contextmanager
    def watching(self) -> Iterator[None]:
        with shared_change("fast_paths", _keep_fast_paths), self:
            yield

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if getattr(func, "__module__", None) == "torch.nn.functional":
            kwargs = {**_left_out(func, len(args)), **kwargs}
        result = func(*args, **kwargs)
        self.see(func, args, kwargs, result)
        return result


def _left_out(func: Any, given: int) -> dict[str, Any]:
    """The caller's later arguments. `l1_loss` does not hand its `weight` on to a mode."""
    code = getattr(func, "__code__", None)
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), 4):
        if frame.f_code is code:
            return {name: frame.f_locals[name] for name in code.co_varnames[given : code.co_argcount]}
    return {}


def _keep_fast_paths(patches: Patches) -> None:
    for kind in _FAST_IN_EVAL:
        patches.set(kind, "forward", _unwatched_in_eval(kind.forward))


def _unwatched_in_eval(original: Callable[..., object]) -> Callable[..., object]:
    @wraps(original)
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        if self.training or torch.compiler.is_compiling() or not isinstance(_get_current_function_mode(), WatchingMode):
            return original(self, *args, **kwargs)
        with _pop_mode_temporarily():
            return original(self, *args, **kwargs)

    return forward
