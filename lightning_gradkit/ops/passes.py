"""Which kind of pass is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_IN_TRIAL = ContextVar("in_trial", default=False)


def in_backward() -> bool:
    """torch has no public way to ask. Its own checkpointing asks this way."""
    return torch._C._current_graph_task_id() != -1


def in_trial() -> bool:
    return _IN_TRIAL.get()


@contextmanager
def trial_pass() -> Iterator[None]:
    """Surrounds a check's own calls of a submodule in the middle of a real pass, which watchers must leave out."""
    token = _IN_TRIAL.set(True)
    try:
        yield
    finally:
        _IN_TRIAL.reset(token)


def in_function_transform() -> bool:
    """Whether `vmap`, `grad` or another transform of `torch.func` is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None
