"""A torch function mode that only watches, with the two ways mended in which any such mode changes a result."""

import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch._dynamo.callback import callback_handler
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.shared import shared_change


class WatchingMode(TorchFunctionMode):
    """Enter it with `watching`."""

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """Run the operation, and give its result as it is."""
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
        return self.call(func, args, kwargs)


def _left_out(func: Any, given: int) -> dict[str, Any]:
    """The caller's later arguments. `l1_loss` does not hand its `weight` on to a mode."""
    code = getattr(func, "__code__", None)
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), 4):
        if frame.f_code is code:
            return {name: frame.f_locals[name] for name in code.co_varnames[given : code.co_argcount]}
    return {}


def _keep_fast_paths(patches: Patches) -> None:
    """torch's attention layers ask this before they take their fast path, which gives padding other values."""
    original = torch.overrides.has_torch_function

    def has_torch_function(arguments: Sequence[object]) -> bool:
        if not isinstance(_get_current_function_mode(), WatchingMode):
            return original(arguments)
        with _pop_mode_temporarily():
            return original(arguments)

    def restore(*_: object) -> None:
        torch.overrides.has_torch_function = original

    patches.set(torch.overrides, "has_torch_function", has_torch_function)
    # The compiler knows that function by its identity, and remembers the one that it finds first.
    callback_handler.register_start_callback(restore)
    patches.callback(callback_handler.remove_start_callback, restore)
