"""A small linear summary of a loss's gradient, taken without touching `.grad` or holding the whole gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_gradkit.ops.arrivals import on_arrival
from lightning_gradkit.ops.foreach import is_plain
from lightning_gradkit.ops.graph import nodes, preserve_grads, without_tensor_hooks
from lightning_gradkit.ops.tensors import as_real, local

# A prime, so that a bucket does not line up with a column of a weight, whose values may sum to zero.
BUCKETS = 509


def gradient_sketch(loss: Tensor, parameters: Sequence[Tensor], scale: float) -> Tensor:
    """The gradient of `scale * loss` with each parameter's values added into buckets, as one vector on the CPU.

    The sketch of a sum of gradients is the sum of their sketches, and distances between sketches are close to those
    between gradients.
    """
    sketch = torch.zeros(len(parameters), BUCKETS, dtype=torch.float64, device="cpu")
    folded: list[tuple[int, Tensor]] = []

    def note(index: int, gradient: Tensor) -> Tensor:
        folded.append((index, _fold(gradient)))
        # What autograd goes on to keep then takes no memory.
        return gradient.new_zeros(()).expand_as(gradient) if is_plain(gradient) else gradient

    with without_tensor_hooks(parameters), on_arrival(loss, parameters, note):
        seed = torch.full_like(loss, scale)
        if any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes(loss)):
            # Reentrant checkpointing refuses `autograd.grad`.
            with _without_accumulate_hooks(parameters), preserve_grads(parameters):
                loss.backward(seed)
        else:
            torch.autograd.grad(loss, parameters, seed, allow_unused=True)
    for index, buckets in folded:
        sketch[index, : len(buckets)] += buckets.cpu()
    return sketch.flatten()


def _fold(gradient: Tensor) -> Tensor:
    gradient = local(gradient.detach())
    if gradient.is_sparse:
        gradient = torch.sparse.sum(gradient, 0).to_dense()
    flat = as_real(gradient).reshape(-1)
    dtype = torch.promote_types(flat.dtype, torch.float32)
    whole = len(flat) - len(flat) % BUCKETS
    buckets = flat[:whole].view(-1, BUCKETS).sum(0, dtype=dtype)
    buckets[: len(flat) - whole] += flat[whole:]
    return buckets


@contextmanager
def _without_accumulate_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    live = [hooks for parameter in parameters if (hooks := parameter._post_accumulate_grad_hooks)]
    saved = [dict(hooks) for hooks in live]
    for hooks in live:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in zip(live, saved, strict=True):
            hooks.update(entries)


def coarsest_epsilon(loss: Tensor) -> float:
    """The rounding step of the least precise arithmetic behind a loss, autocast and TF32 included."""
    dtypes: set[torch.dtype] = set()
    for node in nodes(loss):
        dtypes.update(each.dtype for each in node._input_metadata)
        # A reentrant checkpoint has no graph yet, but knows the autocast that it will run under.
        for name in ("cpu_autocast_kwargs", "device_autocast_kwargs"):
            if (autocast := getattr(node, name, None)) and autocast["enabled"]:
                dtypes.add(autocast["dtype"])
    epsilon = max(torch.finfo(dtype).eps for dtype in {loss.dtype, *dtypes} if dtype and dtype.is_floating_point)
    if loss.is_cuda and torch.float32 in dtypes:
        # Convolutions use TF32 by default, and it has the mantissa of fp16.
        return max(epsilon, torch.finfo(torch.float16).eps)
    return epsilon
