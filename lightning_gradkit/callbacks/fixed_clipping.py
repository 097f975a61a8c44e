"""Clipping rules without memory."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.callbacks.clipping import GradientClipping
from lightning_gradkit.callbacks.joint_clipping import JointClippingStage
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.model.groups import GroupsArgument, parse_groups
from lightning_gradkit.model.parameters import Grouping
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.peers import Peers
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_positive


class _FixedClipping(GradientClipping):
    _reads_nothing = True

    @override
    def state_dict(self) -> dict[str, Any]:
        # With nothing stored, Lightning does not complain when a resumed run has another threshold.
        return super().state_dict() if any(self._states.values()) else {}


class GradientNormClipping(_FixedClipping):
    """Multiplies the gradients by `min(1, max_norm / (norm + 1e-6))`.

    Args:
        max_norm: The limit on the total norm.
        norm_type: The p of the p-norm; `inf` limits the largest magnitude.
        groups: Clip only these parameters, each group on its own: name patterns, or a mapping from a
            group's name to its patterns. The default is all of an optimizer's parameters together.
        across_optimizers: Limit the norm over all optimizers that step after one backward pass, as if they
            were one.
    """

    _key_fields = ("max_norm", "norm_type")
    _across_optimizers = False

    def __init__(
        self,
        max_norm: float,
        norm_type: float | str = 2.0,
        groups: GroupsArgument = None,
        across_optimizers: bool = False,
    ) -> None:
        super().__init__(groups)
        self._across_optimizers = across_optimizers
        self.max_norm = check_positive("max_norm", max_norm, allow_inf=True)
        self.norm_type = check_positive("norm_type", norm_type, allow_inf=True)

    @override
    def threshold(self, norm: Tensor, state: dict[str, Any]) -> float:
        return self.max_norm

    @property
    def across_optimizers(self) -> bool:
        """A property, since a subclass's `state_key` is made of its plain attributes."""
        return self._across_optimizers

    @property
    @override
    def state_key(self) -> str:
        return super().state_key + (" across optimizers" if self.across_optimizers else "")

    def _build_stage(self, context: RunContext) -> Stage:
        if not self.across_optimizers or len(context.backend.optimizers) < 2:
            return super()._build_stage(context)
        if not self._reads_nothing:
            raise TypeError(
                f"{type(self).__name__} has a rule of its own, and `across_optimizers` applies only a fixed "
                "`max_norm`. Remove `across_optimizers=True`."
            )
        grouping = Grouping(context.backend.parameters, self.groups) if self.groups else None
        return JointClippingStage(Peers(context), grouping, self.max_norm, self.norm_type)


class GradientValueClipping(_FixedClipping):
    """Limits every gradient value to the range from `-max_value` to `max_value`.

    Args:
        max_value: The largest magnitude. The real and imaginary parts of a complex value are limited apart.
        groups: Clip only the parameters that match these name patterns. The default is all.
    """

    _key_fields = ("max_value",)

    def __init__(self, max_value: float, groups: GroupsArgument = None) -> None:
        super().__init__(groups)
        self.max_value = check_positive("max_value", max_value)

    @override
    def clip(self, gradients: Gradients, state: dict[str, Any]) -> None:
        gradients.clamp_(self.max_value)


class AdaptiveGradientClipping(_FixedClipping):
    """Limits each unit's gradient norm to `ratio * max(norm of its weights, eps)` (Brock et al., 2021).

    A unit is a slice along dimension 0; a vector is one unit.

    Args:
        ratio: The largest ratio of gradient norm to weight norm.
        eps: The least weight norm, so that weights of zero can start to move.
        exclude: Name patterns of parameters to leave alone, as is usual for a classifier's last layer.
        groups: Clip only the parameters that match these name patterns. The default is all.
    """

    _key_fields = ("ratio", "eps", "exclude")

    def __init__(
        self, ratio: float = 0.01, eps: float = 1e-3, exclude: GroupsArgument = None, groups: GroupsArgument = None
    ) -> None:
        super().__init__(groups)
        self.ratio = check_positive("ratio", ratio)
        self.eps = check_positive("eps", eps)
        self.exclude = parse_groups("exclude", exclude or None)
        self._excluded: set[str] = set()

    @override
    def clip(self, gradients: Gradients, state: dict[str, Any]) -> None:
        gradients.clip_units_(self.ratio, self.eps, self._excluded)

    def _prepare(self, trainer: Trainer, pieces: Sequence[Piece], patches: Patches) -> None:
        super()._prepare(trainer, pieces, patches)
        if strategies.is_flat_sharded(trainer.strategy):
            raise ValueError(
                "AdaptiveGradientClipping needs each parameter's rows, which FSDPStrategy flattens into shards. "
                "Use FSDP2 through ModelParallelStrategy, or clip with AdaGC or GradientNormClipping."
            )

    def _build_stage(self, context: RunContext) -> Stage:
        if self.exclude:
            groups = context.backend.parameters.groups("exclude", self.exclude)
            self._excluded = {name for names in groups.values() for name in names}
        return super()._build_stage(context)
