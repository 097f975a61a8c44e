"""A model's gradients as one flat vector."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_gradkit.ops.tensors import assign_gradient, gradient_dtype, is_dtensor, is_flattened


def _trainable(source: nn.Module | Iterable[Tensor]) -> list[Tensor]:
    parameters = source.parameters() if isinstance(source, nn.Module) else source
    trainable: list[Tensor] = [parameter for parameter in parameters if parameter.requires_grad]
    if any(is_dtensor(p) or is_flattened(p) for p in trainable):
        raise ValueError(
            "The model is sharded, so no rank holds its whole gradient. Work on each parameter's `.grad` instead."
        )
    return trainable


@torch.no_grad()
def gradients_to_vector(model: nn.Module | Iterable[Tensor]) -> Tensor:
    """Copy the gradients of all trainable parameters into one vector, in the order of `parameters()`.

    A missing gradient counts as zeros, and a sparse one as its dense form.

    >>> layer = nn.Linear(2, 1)
    >>> layer(torch.tensor([3.0, 4.0])).backward()
    >>> gradients_to_vector(layer)
    tensor([3., 4., 1.])
    """
    parts = [(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).reshape(-1) for p in _trainable(model)]
    return torch.cat([part.to(parts[0].device) for part in parts]) if parts else torch.zeros(0)


@torch.no_grad()
def vector_to_gradients(vector: Tensor, model: nn.Module | Iterable[Tensor]) -> None:
    """Write a vector, laid out as `gradients_to_vector` gives it, into the gradients.

    Sparse gradients stay sparse. A parameter without a gradient gets one only if its part is not all
    zero, so that a round trip does not expose it to weight decay.
    """
    parameters = _trainable(model)
    sizes = [parameter.numel() for parameter in parameters]
    if vector.shape != (sum(sizes),):
        raise ValueError(
            f"`vector` has shape {tuple(vector.shape)}, but the trainable parameters need ({sum(sizes)},). "
            "Use the layout that `gradients_to_vector` gives for the same model."
        )
    for parameter, flat in zip(parameters, vector.split(sizes), strict=True):
        part = flat.reshape(parameter.shape)
        part = part.real if part.is_complex() and not parameter.is_complex() else part
        gradient = parameter.grad
        if gradient is None:
            if part.any():
                parameter.grad = torch.empty_like(parameter, dtype=gradient_dtype(parameter)).copy_(part)
        elif gradient.is_sparse:
            assign_gradient(parameter, part.to(gradient.device, gradient.dtype).to_sparse(gradient.sparse_dim()))
        else:
            gradient.copy_(part)
