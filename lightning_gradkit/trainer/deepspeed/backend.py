"""DeepSpeed as the engine's backend."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_gradkit.core.assembly import Plan
from lightning_gradkit.core.step import Step
from lightning_gradkit.model.parameters import ParameterIndex
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.rules import clip_factor
from lightning_gradkit.trainer.automatic_backend import AutomaticBackend
from lightning_gradkit.trainer.deepspeed.partitions import Partitions
from lightning_gradkit.trainer.deepspeed.scaling import ZeroScaling
from lightning_gradkit.trainer.deepspeed.shards import Shards
from lightning_gradkit.trainer.internals import callbacks_of
from lightning_gradkit.trainer.progress import TrainerProgress
from lightning_gradkit.trainer.stray_gradients import ChunkShield, Shield
from lightning_gradkit.utils.patches import Patches

_EMPTY_HOOKS = ("Callback.on_before_optimizer_step", "ModelHooks.on_before_optimizer_step")


class _DeepSpeedProgress(TrainerProgress):
    """DeepSpeed counts its windows across epochs, so after a short one their edges are not Lightning's."""

    @property
    @override
    def accumulating(self) -> bool:
        deepspeed: Any = self._trainer.strategy.model
        return not deepspeed.is_gradient_accumulation_boundary()


class DeepSpeedBackend(AutomaticBackend):
    """Runs the passes as automatic optimisation does, and gives the engine shards in place of parameters.

    Args:
        trainer: See `TrainerBackend`.
        patches: See `TrainerBackend`.
        partitions: Where DeepSpeed keeps weights and gradients.
        plan: What the callbacks ask for. If it needs a window, the pack says when one closes, and not DeepSpeed.
        modifies_training: Whether any stage may change the gradients. If none does, DeepSpeed's are only read.

    Attributes:
        shards: What the engine takes for the parameters.
        own_norm: The norm that DeepSpeed would have found in this step, where it now measures another.
        loss_scaling: The loss scale of a run in fp16.
    """

    def __init__(
        self, trainer: Trainer, patches: Patches, partitions: Partitions, plan: Plan, *, modifies_training: bool
    ) -> None:
        super().__init__(trainer, patches, Tensor.detach, plan)
        deepspeed: Any = trainer.strategy.model
        self._zero, self._partitions, self._modifies_training = deepspeed.optimizer, partitions, modifies_training
        self.shards = Shards(self.model, partitions, trainer.world_size, patches)
        self.parameters, self.sharding = ParameterIndex(self.shards.model), self.shards.sharding
        self.own_norm: Tensor | None = None
        self.loss_scaling = None
        if deepspeed.fp16_enabled():
            self.loss_scaling = ZeroScaling(self._zero, self.shards, self._unmeasured, self.device)
        self.scaling = self.loss_scaling  # type: ignore[assignment]
        if not plan.needs_window:
            self.progress = _DeepSpeedProgress(trainer)
        hooks = (owner.on_before_optimizer_step for owner in (self.model, *callbacks_of(trainer)))  # type: ignore[attr-defined]
        self._has_hooks = self._module_clips or any(getattr(h, "__qualname__", "") not in _EMPTY_HOOKS for h in hooks)

    @property
    @override
    def optimizers(self) -> list[Optimizer]:
        return [self.shards.optimizer]

    @override
    def gradients(self, optimizer: Optimizer) -> Gradients:
        if self._partitions.is_offloaded:  # the copies to the host may still be on their way
            torch.get_device_module(self.device).synchronize(self.device)
        self.shards.attach()
        return self._unmeasured()

    @override
    def parameter_groups(self, optimizer: Optimizer) -> Sequence[Mapping[str, object]]:
        return list(self._zero.param_groups)

    @override
    def before_step(self, step: Step) -> None:
        """The user's hooks can read and write gradients only through DeepSpeed's API."""
        if self._has_hooks:
            self.store_gradients()
        self._run_hooks(self.model, self._zero)
        if self._has_hooks:
            with torch.no_grad():
                self.shards.reload()

    @override
    @torch.no_grad()
    def clip(self, step: Step) -> None:
        """Do DeepSpeed's clipping ahead of it, so that the stages see the result. Watchers see it on a copy.

        With offload, DeepSpeed would go by a norm that it took before the stages changed the gradients.
        """
        limit, self.own_norm = float(self._zero.clip_grad), None
        if step.skip_reason:
            return
        if self._modifies_training and (limit > 0 or self._partitions.is_offloaded):
            self.own_norm = step.gradients.norm()
        if limit <= 0:
            return
        if not self._modifies_training:
            self.shards.make_copies()
        gradients = step.gradients
        if gradients.limit is None:
            gradients.set_limit(limit)
        gradients.scale_(clip_factor(gradients.norm(), limit))

    @override
    def skips_on_device(self, step: Step) -> bool:
        return False

    @torch.no_grad()
    def store_gradients(self) -> None:
        """Hand the stages' changes to DeepSpeed."""
        if self._modifies_training:
            self.shards.store()

    @override
    def _make_shield(self, plan: Plan) -> Shield:
        """DeepSpeed's hooks take each gradient as it arrives, so a window's sum can't be set aside."""
        return ChunkShield(self._shielded)

    def _unmeasured(self) -> Gradients:
        return Gradients(*self.parameters.layout(self.shards.optimizer), self.sharding, self.weight_of, self.device)
