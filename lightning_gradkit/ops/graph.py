"""Small operations on autograd graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_gradkit.utils.patches import Patches


def nodes(*roots: Tensor) -> list[Any]:
    """Every node that a backward pass from `roots` reaches."""
    found = list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None))
    seen = set(found)
    for node in found:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                found.append(following)
    return found


def has_graph(value: object) -> bool:
    """FSDP1's views of its parameters don't count. To ask one of them for its `grad_fn` can raise."""
    if not isinstance(value, Tensor) or not value.requires_grad:
        return False
    return value.grad_fn is not None if value._base is None else not isinstance(value._base, torch.nn.Parameter)


def leaves(loss: Tensor) -> list[Tensor]:
    return [node.variable for node in nodes(loss) if hasattr(node, "variable")]


class _DummyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def dummy_loss(parameters: Sequence[Tensor]) -> Tensor:
    """A loss whose backward pass visits the parameters and gives them nothing, not even zeros."""
    with torch.enable_grad():
        return _DummyLoss.apply(*parameters)  # type: ignore[no-any-return, no-untyped-call]


@contextmanager
def without_tensor_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Set aside the parameters' own hooks, which expect a gradient and would get None from a dummy loss."""
    tables = (table for p in parameters for table in (p._backward_hooks, p._post_accumulate_grad_hooks))
    hooks = [(table, dict(table)) for table in tables if table]
    for live, _ in hooks:
        live.clear()
    try:
        yield
    finally:
        for live, saved in hooks:
            live.update(saved)


@contextmanager
def zero_backward(loss: Tensor) -> Iterator[None]:
    """Make the backward pass from `loss` run in full, collectives included, but add exact zeros.

    Multiplying by zero can't do that for a NaN loss. A node may start a pass of its own, as a reentrant checkpoint
    does, and that adds zeros too.
    """
    passes: set[int] = set()

    def zeros(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        passes.add(torch._C._current_graph_task_id())
        return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)

    def cover(*roots: Tensor) -> None:
        for node in nodes(*roots):
            patches.enter_context(node.register_prehook(zeros))

    def run_pass(original: Callable[..., object], roots: Sequence[object], *args: object, **kwargs: object) -> object:
        # Not another thread's pass, nor `autograd.grad`, from which a node may build a Jacobian to invert.
        if torch._C._current_graph_task_id() in passes and kwargs.get("accumulate_grad"):
            cover(*(each for each in roots if isinstance(each, Tensor)))
        return original(roots, *args, **kwargs)

    with Patches() as patches:
        cover(loss)
        patches.wrap(torch.autograd, "_engine_run_backward", run_pass)  # `backward` may have been imported by name
        yield


class FinishWatch:
    """Lists the parameters whose gradient a backward pass has added, so that a failed pass can be completed."""

    def __init__(self) -> None:
        self.finished: list[Tensor] = []
        self._watched: dict[int, Any] = {}

    def watch(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) not in self._watched and parameter.requires_grad and not is_lazy(parameter):
                handle = parameter.register_post_accumulate_grad_hook(self.finished.append)
                # First in line, since a later hook may be what fails.
                hooks = handle.hooks_dict_ref()
                for key in [key for key in hooks if key != handle.id]:
                    hooks[key] = hooks.pop(key)
                self._watched[id(parameter)] = handle

    def clear(self) -> None:
        self.finished.clear()

    def close(self) -> None:
        for handle in self._watched.values():
            handle.remove()
        self._watched.clear()
        self.finished.clear()


@contextmanager
def preserve_grads(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Keep these parameters' gradients as they are through backward passes, at the cost of one gradient's memory."""
    with gradients_aside(parameters), ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)))
        yield


@contextmanager
def gradients_aside(parameters: Sequence[Tensor]) -> Iterator[None]:
    """The block finds no gradients, and those that it leaves are dropped."""
    kept = [(parameter, parameter.grad) for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in kept:
            parameter.grad = gradient
