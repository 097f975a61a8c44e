"""The Trainer as the engine's backend: the part that automatic and manual optimisation share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_gradkit.core.backend import Aborted
from lightning_gradkit.core.batch import Forward, MicroBatch
from lightning_gradkit.core.step import Step
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.fsdp2 import fsdp2_states
from lightning_gradkit.distributed.replicas import Replicas
from lightning_gradkit.distributed.unreduced import prepare_step
from lightning_gradkit.model.parameters import ParameterIndex, parameters_of
from lightning_gradkit.model.training_state import reshard
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.room import Room
from lightning_gradkit.ops.tensors import as_scalar_tensor, is_cpu
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.internals import anyone_overrides
from lightning_gradkit.trainer.interruptions import Interruptions
from lightning_gradkit.trainer.loggers import LoggerWriter
from lightning_gradkit.trainer.progress import TrainerProgress
from lightning_gradkit.trainer.scaling import Scaling, plain_optimizer, skips_on_device
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches


class TrainerBackend(ABC):
    """See `core.backend.Backend`. The subclasses add the passes.

    Args:
        trainer: A Trainer whose model is wrapped and whose optimizers exist.
        patches: Undone when the run ends.
        weight_of: Gives the tensor that the optimizer updates for a parameter.

    Attributes:
        parameters: The model's parameters by name.
        sharding: How they are spread over ranks; None if each rank holds all.
        loggers: Writes to the Trainer's loggers.
        interruptions: Tidies up after a `training_step` that raised.
    """

    def __init__(self, trainer: Trainer, patches: Patches, weight_of: Callable[[Tensor], Tensor]) -> None:
        self._trainer, self._plugin = trainer, trainer.precision_plugin
        self.model = trainer.lightning_module
        reshard(self.model)  # the sanity check leaves gathered copies in the place of some of FSDP2's parameters
        self.device = trainer.strategy.root_device
        self.room = Room()
        self.progress = TrainerProgress(trainer)
        self.scaling = Scaling.of(self._plugin, self.device, patches)
        self.parameters = ParameterIndex(self.model)
        self.sharding = strategies.sharding(trainer.strategy)
        self._replicas = None
        if self.sharding is not None:
            ranks = ControlGroup(trainer.world_size, trainer.global_rank, self.device)
            self._replicas = Replicas(self.sharding, list(self.parameters.by_name.values()), ranks)
            self.sharding = self._replicas.sharding
        self.weight_of = weight_of
        self.loggers = LoggerWriter(trainer, patches)
        self.interruptions = Interruptions(trainer, patches)
        self.loses_weight = False
        self.has_zero_grad_hooks = anyone_overrides(trainer, "on_before_zero_grad", "optimizer_zero_grad")
        self._fsdp2_states = fsdp2_states(self.model)
        self._run_hooks = self._plugin._after_closure
        self._clipping: list[Callable[[], None]] = []
        self._holds_clipping = False
        hook = type(self.model).configure_gradient_clipping
        self._module_clips = hook.__qualname__ != LightningModule.configure_gradient_clipping.__qualname__
        wrap_seam(patches, trainer, "trainer_clipping", self._hold_clipping)

    @property
    def optimizers(self) -> list[Optimizer]:
        return [plain_optimizer(each) for each in self._trainer.optimizers]

    @property
    def may_repair_in_clipping(self) -> bool:
        """Whether clipping could make a gradient finite."""
        return self._module_clips or self._trainer.gradient_clip_algorithm == "value"

    @abstractmethod
    def forward(self, batch: MicroBatch, data: object, *, synced: bool) -> Forward: ...

    @abstractmethod
    def backward(self, forward: Forward, loss: Tensor) -> None: ...

    @abstractmethod
    def abort(self) -> Aborted: ...

    @abstractmethod
    def zero_grad(self, batch: MicroBatch) -> None: ...

    def finish_reduction(self, optimizer: Optimizer) -> None:
        if self._fsdp2_states:
            prepare_step(self._fsdp2_states, parameters_of(optimizer))

    def clear_gradients(self) -> None:
        for optimizer in self._trainer.optimizers:
            optimizer.zero_grad(set_to_none=True)
        self.model.zero_grad(set_to_none=True)

    def gradients(self, optimizer: Optimizer) -> Gradients:
        return Gradients(*self.parameters.layout(optimizer), self.sharding, self.weight_of)

    def parameter_groups(self, optimizer: Optimizer) -> Sequence[Mapping[str, object]]:
        """Those that hold the optimizer's settings."""
        return optimizer.param_groups

    def before_step(self, step: Step) -> None:
        # Lightning's method goes on to clip, which has to wait until the stages have had their turn.
        self._holds_clipping = True
        try:
            self._run_hooks(self.model, step.optimizer)
        finally:
            self._holds_clipping = False
        if self._replicas is not None:  # only now, since a hook may be what reduces a replica's gradient
            self._replicas.observe(step.gradients, step.optimizer_index)

    def clip(self, step: Step) -> None:
        held, self._clipping = self._clipping, []
        limit = self._trainer.gradient_clip_val
        if limit and self._trainer.gradient_clip_algorithm in (None, "norm"):
            step.gradients.set_limit(float(limit))
        with self._noting_limit(step) if self._module_clips else nullcontext():
            for clip in held:
                clip()
        if limit or self._module_clips:
            step.gradients.forget_norms()

    def skips_on_device(self, step: Step) -> bool:
        has_scheduler = any(config.interval == "step" for config in self._trainer.lr_scheduler_configs)
        return not is_cpu(self.device) and not has_scheduler and skips_on_device(step.optimizer)

    def force_step(self, optimizer: Optimizer) -> None:
        self._trainer.strategy.optimizer_step(optimizer, lambda: None)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        self.loggers.add(metrics, step)

    def flush_logs(self) -> None:
        self.loggers.flush()

    def publish(self, metrics: Mapping[str, float], *, progress_bar: bool = False) -> None:
        connector = self._trainer._logger_connector
        connector._callback_metrics.update({name: as_scalar_tensor(value) for name, value in metrics.items()})
        if progress_bar:
            connector._progress_bar_metrics.update(metrics)

    def step_chunk(self, arguments: Mapping[str, object]) -> object:
        """`step_alone` for a pass that stands in for the strategy's own, and so is not a diagnosis."""
        return self.step_alone(arguments)

    def step_alone(self, arguments: Mapping[str, object]) -> object:
        """Run `training_step` outside the strategy's wrapper, so that no other rank takes part."""
        values, wrapper = tuple(arguments.values()), self._trainer.strategy.model
        if values and isinstance(wrapper, DistributedDataParallel) and wrapper.device_ids:
            (values,), _ = _to_kwargs(values, None, self.device, False)  # DDP moves what hooks have left on the host
        name = self.model._current_fx_name
        try:
            with self._plugin.train_step_context():
                self.model._current_fx_name = "training_step"
                return self.model.training_step(*values)
        finally:
            self.model._current_fx_name = name

    def _noting_limit(self, step: Step) -> Patches:
        patches = Patches()
        patches.wrap(self._plugin, "clip_grad_by_norm", partial(_clip_and_note, step.gradients))
        return patches

    def _hold_clipping(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        if self._holds_clipping:
            self._clipping.append(partial(original, *args, **kwargs))
        else:
            original(*args, **kwargs)


def _clip_and_note(
    gradients: Gradients,
    clip: Callable[..., None],
    optimizer: Optimizer,
    clip_val: float,
    *rest: object,
    **more: object,
) -> None:
    gradients.set_limit(float(clip_val))
    clip(optimizer, clip_val, *rest, **more)
