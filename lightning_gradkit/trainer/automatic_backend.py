"""The passes of automatic optimisation, taken out of Lightning's closure so that they can be repeated."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.loops.utilities import _block_parallel_sync_behavior
from lightning.pytorch.trainer import call
from torch import Tensor

from lightning_gradkit.core.assembly import Plan
from lightning_gradkit.core.backend import Aborted
from lightning_gradkit.core.batch import Forward, MicroBatch
from lightning_gradkit.core.timer import Phase
from lightning_gradkit.distributed.unreduced import forget_what_waits
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.losses import returned_loss
from lightning_gradkit.trainer.backend import TrainerBackend
from lightning_gradkit.trainer.deferred_logs import DeferredLogs, LogCall
from lightning_gradkit.trainer.held_values import HeldValues
from lightning_gradkit.trainer.internals import keeping_forward
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.trainer.side_effects import SideEffects
from lightning_gradkit.trainer.stray_gradients import ChunkShield, Shield, WindowShield
from lightning_gradkit.utils.patches import Patches


class AutomaticBackend(TrainerBackend):
    """However many passes a micro-batch takes, the user's backward hooks and `self.log` calls count once.

    Args:
        trainer: See `TrainerBackend`.
        patches: See `TrainerBackend`.
        weight_of: See `TrainerBackend`.
        plan: What the callbacks ask for.

    Attributes:
        is_loss_weighted: Whether the latest backward pass was given another loss than `training_step` returned.
    """

    def __init__(self, trainer: Trainer, patches: Patches, weight_of: Callable[[Tensor], Tensor], plan: Plan) -> None:
        super().__init__(trainer, patches, weight_of)
        retries = plan.recovery is not None
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization
        self._logs, self._side_effects = DeferredLogs(), SideEffects(trainer)
        # Otherwise a batch is sure to count once its backward pass begins.
        self._holds_logs_to_the_end = retries or trainer.world_size > 1
        self._shield = self._make_shield(plan)
        self._phase = Phase.FORWARD
        self._ran_before_backward = self.is_loss_weighted = False
        self._after_backward: Callable[[], object] | None = None
        self._held_values = HeldValues(trainer)
        if plan.needs_window:
            self._take_over_passes(patches, retries=retries)

    def _take_over_passes(self, patches: Patches, *, retries: bool) -> None:
        """A run that leaves them to Lightning is spared these wrappers."""
        trainer = self._trainer
        patches.callback(forget_what_waits, self._fsdp2_states)
        wrap_seam(patches, trainer, "log", self._logs.intercept)
        if not self._holds_logs_to_the_end:
            wrap_seam(patches, trainer, "read_logs", self._logs.release_on_read)
        wrap_seam(patches, trainer, "log", self._held_values.note)
        wrap_seam(patches, trainer, "read_logs", self._held_values.read)
        if retries:
            wrap_seam(patches, trainer, "before_backward", self._before_backward_once)
            wrap_seam(patches, trainer, "after_backward", self._defer_after_backward)

    def _make_shield(self, plan: Plan) -> Shield:
        """A window's batches add up as its chunks do, whatever `training_step` does to `.grad`."""
        return WindowShield(self._shielded, self.progress) if plan.accumulation else ChunkShield(self._shielded)

    @contextmanager
    def micro_batch(self, batch: MicroBatch) -> Iterator[list[LogCall]]:
        """Surrounds all passes of a micro-batch, and collects what hooks log in them."""
        self._ran_before_backward = False
        holding: AbstractContextManager[list[LogCall]]
        holding = self._logs.holding() if self._holds_logs_to_the_end else nullcontext([])
        with self._held_values, holding as calls:
            yield calls
            after_backward, self._after_backward = self._after_backward, None
            if after_backward is not None and batch.status.kept:
                after_backward()

    def release_logs(self, calls: list[LogCall], *, local_only: bool) -> None:
        self._logs.release(calls, local_only=local_only)

    def forward(self, batch: MicroBatch, data: object, *, synced: bool) -> Forward:
        self._phase = Phase.FORWARD
        arguments = {**batch.arguments, "batch": data} if "batch" in batch.arguments else batch.arguments
        is_chunk = not synced or data is not batch.data
        shield = self._shield.around(is_chunk=is_chunk, opens_window=batch.opens_window)
        with self._logs.holding() as calls, shield, self._side_effects.around_chunk() if is_chunk else nullcontext():
            output = self._step_with_all_ranks(arguments) if synced else self.step_chunk(arguments)
        loss = returned_loss(output)
        if output is not None and not isinstance(loss, Tensor):
            self.result(output)  # raises Lightning's own error
        return Forward(output, cast("Tensor | None", loss), calls)

    def empty_forward(self) -> None:
        """Let the strategy's wrapper do its part of a forward pass, such as sharing buffers, with no batch."""
        with Patches() as patches:
            patches.set(self.model, "training_step", lambda _: None)
            self._trainer.strategy.training_step(None)  # on an accelerator, DDP fails on a call with no arguments

    def backward(self, forward: Forward, loss: Tensor) -> None:
        if not self._holds_logs_to_the_end:
            self._logs.release(cast("list[LogCall]", forward.logs), local_only=False)
        self._phase, self.is_loss_weighted = Phase.BACKWARD, loss is not forward.loss
        self._call_strategy("backward", loss, self._trainer.optimizers[0])
        self._phase = Phase.FORWARD

    def abort(self) -> Aborted:
        phase, self._phase = self._phase, Phase.FORWARD
        return Aborted(phase)

    def zero_grad(self, batch: MicroBatch) -> None:
        optimizer = self._trainer.optimizers[0]
        self._loop._on_before_zero_grad(optimizer)
        self._loop._optimizer_zero_grad(batch.index, optimizer)

    def run_again(self, batch: MicroBatch, *, ends_window: bool) -> None:
        """Run a micro-batch through Lightning's closure, from inside the step that its window ends in."""
        trainer = self._trainer
        self._clipping.clear()  # Lightning will ask for it again
        with Patches() as patches, _block_parallel_sync_behavior(trainer.strategy, block=not ends_window):
            # `self.log` weighs its values by the size of this batch.
            patches.set(trainer.fit_loop.epoch_loop._results, "batch", batch.data)
            patches.set(trainer.fit_loop.epoch_loop._results, "batch_size", None)
            self._loop._make_closure(OrderedDict(batch.arguments), trainer.optimizers[0], batch.index)()

    def result(self, output: Any) -> ClosureResult:
        """Lightning's record of what `training_step` returned."""
        return self._loop.output_result_cls.from_training_step_output(output, self._trainer.accumulate_grad_batches)

    def _shielded(self) -> list[Tensor]:
        """FSDP reads a missing `.grad` as `zero_grad`, and keeps gradients elsewhere too."""
        return [] if self.sharding else parameters_of(self._trainer.optimizers[0])

    def _step_with_all_ranks(self, arguments: Mapping[str, object]) -> object:
        with keeping_forward(self.model):
            output = self._call_strategy("training_step", *arguments.values())
        self._trainer.strategy.post_training_step()
        return output

    def _call_strategy(self, hook: str, *arguments: object) -> object:
        """Lightning does not restore the name of the running hook after an exception."""
        name = self.model._current_fx_name
        try:
            return call._call_strategy_hook(self._trainer, hook, *arguments)
        except BaseException:
            self.model._current_fx_name = name
            raise

    def _before_backward_once(self, original: Callable[..., Tensor], tensor: Tensor, module: LightningModule) -> Tensor:
        if not self._ran_before_backward:
            self._ran_before_backward = True
            return original(tensor, module)
        return self.scaling.scaled(tensor) if self.scaling else tensor

    def _defer_after_backward(self, original: Callable[..., Tensor], tensor: Tensor, module: LightningModule) -> Tensor:
        """`on_after_backward` waits for the last chunk, and for any second round of DDP's reduction."""
        self._after_backward = partial(original, tensor.detach(), module)
        return tensor.detach()
