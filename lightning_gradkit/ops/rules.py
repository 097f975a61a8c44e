"""The arithmetic of the clipping rules. Nothing here waits for an accelerator."""

import math

import torch
from torch import Tensor

from lightning_gradkit.ops.tensors import is_cpu

EPS = 1e-6


def clip_factor(norm: Tensor, limit: Tensor | float) -> Tensor:
    """`min(1, limit / (norm + 1e-6))`, and 1 for a norm that is not finite, so that NaN does not spread."""
    if is_cpu(norm.device) and not norm.dim():  # where a read is free, and cheaper than five operators
        value = norm.item()
        factor = min(float(limit) / (value + EPS), 1.0) if math.isfinite(value) else 1.0
        return torch.scalar_tensor(factor, dtype=norm.dtype, device=norm.device)
    # `isfinite` takes four launches.
    return torch.where(norm < math.inf, (limit / (norm + EPS)).clamp(max=1.0), 1.0)


def remember(history: Tensor, seen: Tensor, value: Tensor) -> Tensor:
    """A ring buffer with `value` written after the `seen` earlier ones."""
    return history.index_copy(0, (seen % len(history)).view(1), value.view(1))


def percentile(history: Tensor, count: Tensor, percent: float) -> Tensor:
    """The linearly interpolated percentile of the `count` finite entries; unused entries hold inf."""
    position = (count - 1).to(history.dtype) * (percent / 100)
    smallest = history.topk(min(len(history), math.ceil(len(history) * percent / 100) + 1), largest=False).values
    below, above = smallest[torch.stack([position.floor(), position.ceil()]).long()]
    return torch.lerp(below, above, position.frac())


def zclip(
    norm: Tensor, mean: Tensor, variance: Tensor, seen: Tensor, *, alpha: float, z: float, warmup: int
) -> tuple[Tensor, Tensor, Tensor]:
    """One step of ZClip: the norm to clip to (inf for none), and the next mean and variance."""
    warming = seen < warmup
    deviation = variance.sqrt()
    score = (norm - mean) / (deviation + EPS)
    spike = (score > z) & ~warming
    accepted = torch.where(spike, mean + z * z * deviation / score, norm)
    # Warm-up is Welford's update, which ends on the exact mean and population variance.
    rate = torch.where(warming, 1 / (seen + 1).to(norm.dtype), torch.full_like(norm, 1 - alpha))
    next_mean = mean + rate * (accepted - mean)
    spread = (accepted - next_mean) * (accepted - torch.where(warming, mean, next_mean))
    return torch.where(spike, accepted, math.inf), next_mean, variance + rate * (spread - variance)


def adagc(
    norms: Tensor, gamma: Tensor, warming: Tensor, warmup_factor: Tensor, *, ratio: float, beta: float
) -> tuple[Tensor, Tensor]:
    """One step of AdaGC: each tensor's factor and the next `gamma`, in which 0 means "no norm seen yet".

    A tensor whose first gradient comes after the warm-up is clipped as in the warm-up, once.
    """
    unknown = gamma == 0
    factors = torch.where(warming | unknown, warmup_factor, (ratio * gamma / norms).clamp(max=1.0))
    clipped = factors * norms
    learned = torch.where(warming, torch.minimum(gamma, clipped), beta * gamma + (1 - beta) * clipped)
    return factors, torch.where(norms == 0, gamma, torch.where(unknown, clipped, learned))
