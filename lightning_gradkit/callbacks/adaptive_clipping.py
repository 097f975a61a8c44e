"""Clipping rules that learn their threshold from the run."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.callbacks.clipping import GradientClipping, update_where
from lightning_gradkit.model.groups import GroupsArgument
from lightning_gradkit.ops import rules
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.validation import check_int, check_positive, check_range


def _count(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.long, device=like.device)


def _teaches(norm: Tensor) -> Tensor:
    """A frozen or unused group has a norm of zero. A threshold learned from that would keep it frozen."""
    return norm.isfinite() & (norm > 0)


class AutoClip(GradientClipping):
    """Clips to a percentile of the norms seen so far, this step's included (Seetharaman et al., 2020).

    Args:
        percentile: From 0 to 100, linearly interpolated.
        history_size: How many of the latest norms count.
        groups: Clip only these parameters, each group with its own history. The default is all together.
    """

    _key_fields = ("percentile", "history_size")
    _state_schema = {"history": Tensor, "seen": Tensor}
    _reads_nothing = _learns = True

    def __init__(
        self, percentile: float = 10.0, history_size: int | float = 10_000, groups: GroupsArgument = None
    ) -> None:
        super().__init__(groups)
        self.percentile = check_range("percentile", percentile, 0, 100, closed=True)
        self.history_size = check_int("history_size", history_size)

    @override
    def threshold(self, norm: Tensor, state: dict[str, Any]) -> Tensor:
        if not state:
            state.update(history=norm.new_full((self.history_size,), math.inf), seen=_count(norm))
        history, seen = rules.remember(state["history"], state["seen"], norm), state["seen"] + 1
        update_where(_teaches(norm), state, history=history, seen=seen)
        return rules.percentile(history, seen.clamp(max=self.history_size), self.percentile)

    def _shape_of(self, key: str, state: Mapping[str, Any]) -> tuple[int, ...]:
        return (self.history_size,) if key == "history" else ()


class ZClip(GradientClipping):
    """Clips a norm that stands out from the running mean by more than `z_threshold` deviations (Kumar et al., 2025).

    A norm with the score `s` above the threshold `z` is cut to `mean + z * z * deviation / s`.

    Args:
        alpha: The decay of the running mean and variance.
        z_threshold: The score above which a norm is a spike.
        warmup_steps: Steps that only gather the first mean and variance.
        max_norm: A fixed limit that holds as well, also in the warm-up. None for no limit.
        groups: Clip only these parameters, each group with its own statistics. The default is all together.
    """

    _key_fields = ("alpha", "z_threshold", "warmup_steps", "max_norm")
    _state_schema = {"mean": Tensor, "variance": Tensor, "seen": Tensor}
    _reads_nothing = _learns = True

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        warmup_steps: int | float = 25,
        max_norm: float | None = 1.0,
        groups: GroupsArgument = None,
    ) -> None:
        super().__init__(groups)
        self.alpha = check_range("alpha", alpha, 0, 1)
        self.z_threshold = check_positive("z_threshold", z_threshold)
        self.warmup_steps = check_int("warmup_steps", warmup_steps)
        self.max_norm = math.inf if max_norm is None else check_positive("max_norm", max_norm, allow_inf=True)

    @override
    def threshold(self, norm: Tensor, state: dict[str, Any]) -> Tensor:
        if not state:
            state.update(mean=torch.zeros_like(norm), variance=torch.zeros_like(norm), seen=_count(norm))
        limit, mean, variance = rules.zclip(
            norm, **state, alpha=self.alpha, z=self.z_threshold, warmup=self.warmup_steps
        )
        update_where(_teaches(norm), state, mean=mean, variance=variance, seen=state["seen"] + 1)
        return limit.clamp(max=self.max_norm)


class AdaGC(GradientClipping):
    """Clips each tensor to `ratio` times the running mean of its own clipped norms (Wang et al., 2025).

    Args:
        ratio: How far a tensor's norm may exceed its running mean.
        beta: The decay of the running mean.
        warmup_steps: Steps that clip the total norm instead. Each mean starts at the least norm seen in them.
        max_norm: The limit on the total norm in the warm-up.
        groups: Clip only these parameters, each group with its own warm-up. The default is all together.
    """

    _key_fields = ("ratio", "beta", "warmup_steps", "max_norm")
    _state_schema = {"names": [str], "gamma": Tensor, "seen": Tensor}
    _reads_nothing = _learns = True

    def __init__(
        self,
        ratio: float = 1.04,
        beta: float = 0.99,
        warmup_steps: int | float = 100,
        max_norm: float = 1.0,
        groups: GroupsArgument = None,
    ) -> None:
        super().__init__(groups)
        self.ratio = check_positive("ratio", ratio)
        self.beta = check_range("beta", beta, 0, 1)
        self.warmup_steps = check_int("warmup_steps", warmup_steps)
        self.max_norm = check_positive("max_norm", max_norm, allow_inf=True)

    @override
    def clip(self, gradients: Gradients, state: dict[str, Any]) -> None:
        norms, norm = gradients.norms(), gradients.norm()
        names = list(gradients.names)
        if state.get("names") != names:  # the first step, or parameters were added
            if any(getattr(parameter, "_is_flat_param", False) for parameter in gradients.parameters):
                warn("AdaGC clips each FSDP unit as one tensor. For each parameter, set `use_orig_params=True`.")
            known = dict(zip(state.get("names", ()), state.get("gamma", ()), strict=True))
            gamma = torch.stack([known.get(name, torch.zeros_like(norm)) for name in names])
            state.update(names=names, gamma=gamma, seen=state.get("seen", _count(norm)))
        warming, warmup_factor = state["seen"] < self.warmup_steps, rules.clip_factor(norm, self.max_norm)
        factors, gamma = rules.adagc(norms, state["gamma"], warming, warmup_factor, ratio=self.ratio, beta=self.beta)
        update_where(_teaches(norm), state, gamma=gamma, seen=state["seen"] + 1)
        gradients.scale_(torch.where(norm.isfinite(), factors, 1.0))

    def _shape_of(self, key: str, state: Mapping[str, Any]) -> tuple[int, ...]:
        return (len(state["names"]),) if key == "gamma" else ()
