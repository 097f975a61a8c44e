"""Following a loss's gradient as it arrives at the parameters, also where backward runs passes of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_gradkit.ops.foreach import is_plain


@contextmanager
def on_arrival(
    loss: Tensor, parameters: Sequence[Tensor], hook: Callable[[int, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `hook` with a parameter's index and each part of its gradient. What it returns replaces that part.

    Of a pass inside backward, only what goes into `.grad` counts, as it does for a reversible layer. An adjoint method
    calls `autograd.grad` many times there, for which a tensor's own hook would fire too.
    """
    own_passes: list[int] = []

    def is_own() -> bool:
        return torch._C._current_graph_task_id() in own_passes

    def on_tensor(index: int, in_any_pass: bool, gradient: Tensor | None) -> Tensor | None:
        return hook(index, gradient) if gradient is not None and (in_any_pass or is_own()) else None

    def on_node(index: int, gradients: Sequence[Tensor | None]) -> tuple[Tensor] | None:
        replaced = None if gradients[0] is None or is_own() else hook(index, gradients[0])
        return None if replaced is None else (replaced,)

    # A node lives only while something holds it. Finding it takes a view, which only a plain tensor is sure to have.
    accumulators = {index: get_gradient_edge(each).node for index, each in enumerate(parameters) if is_plain(each)}
    with ExitStack() as hooks:
        if loss.requires_grad:
            hooks.enter_context(loss.register_hook(lambda _: own_passes.append(torch._C._current_graph_task_id())))
        for index, parameter in enumerate(parameters):
            hooks.enter_context(parameter.register_hook(partial(on_tensor, index, index not in accumulators)))
        for index, node in accumulators.items():
            hooks.enter_context(node.register_prehook(partial(on_node, index)))
        yield
