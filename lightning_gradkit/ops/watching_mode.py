"""A torch function mode that only watches, with the two ways mended in which any such mode changes a result."""

import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_torch_function
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.variables import TorchInGraphFunctionVariable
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
        return self._watch(func, args, kwargs)

    # Between torch's own frames, Dynamo would compile that method by itself, and answer one operation with another's.
    skip_code(__torch_function__.__code__)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _watch(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        if func is Tensor.to_padded_tensor and len(args) == 3 and not args[0].numel():
            # The fast path ends in this, which fails for a chunk that is all padding.
            return torch.full(args[2], args[1], dtype=args[0].dtype, device=args[0].device)
        if getattr(func, "__module__", None) == "torch.nn.functional" and not _others_have_torch_function(args):
            kwargs = {**_left_out(func, len(args)), **kwargs}
        return self.call(func, args, kwargs)


def _left_out(func: Any, given: int) -> dict[str, Any]:
    """The caller's later arguments. `l1_loss` does not hand its `weight` on to a mode."""
    code = getattr(func, "__code__", None)
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), 8):
        if frame.f_code is code:
            return {name: frame.f_locals[name] for name in code.co_varnames[given : code.co_argcount]}
    return {}


def _others_have_torch_function(arguments: Sequence[object]) -> bool:
    """What torch would answer if nothing were watching."""
    if torch.compiler.is_compiling() or not isinstance(_get_current_function_mode(), WatchingMode):
        return _has_torch_function(arguments)
    with _pop_mode_temporarily():
        return _others_have_torch_function(arguments)


# torch's own frames call it. Compiled by itself, it would abort the process on a nested tensor.
skip_code(_others_have_torch_function.__code__)


def _keep_fast_paths(patches: Patches) -> None:
    """torch's attention layers ask this before they take their fast path, which gives padding other values."""
    # Both compilers know torch's function by its identity. This one remembers what it finds the first time it looks.
    TorchInGraphFunctionVariable._get_handlers()
    if hasattr(torch.jit, "script"):
        torch.jit._builtins._register_builtin(_others_have_torch_function, "aten::has_torch_function")
    patches.set(torch.overrides, "has_torch_function", _others_have_torch_function)
