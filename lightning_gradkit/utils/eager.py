"""Running compiled code as it is written."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module

import torch

from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.shared import shared_change


def keep_from_compiler(owner: object, methods: Iterable[str], patches: Patches) -> None:
    """Dynamo compiles whatever a compiled function calls. Code that is compiled in its own right stays so."""
    for name in methods:
        patches.set(owner, name, torch.compiler.disable(getattr(owner, name)))


def uncompiled() -> AbstractContextManager[None]:
    return shared_change("eager", _force_eager)


def _force_eager(patches: Patches) -> None:
    """`torch.cond` and its like compile their branches even in plain code, and fail if they may not."""
    patches.enter_context(torch.compiler.set_stance("force_eager"))
    patches.wrap(import_module("torch._higher_order_ops.utils"), "_set_compilation_env", _compiling)


@contextmanager
def _compiling(original: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    with torch.compiler.set_stance("default"), original():
        yield
