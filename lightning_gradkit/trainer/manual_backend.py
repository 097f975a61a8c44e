"""The pass of manual optimisation, where `training_step` itself calls backward and `step()`."""

from collections import OrderedDict
from collections.abc import Callable

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.core.assembly import Plan
from lightning_gradkit.core.backend import Aborted
from lightning_gradkit.core.batch import Forward, MicroBatch
from lightning_gradkit.core.timer import Phase
from lightning_gradkit.trainer.backend import TrainerBackend
from lightning_gradkit.trainer.internals import keeping_forward
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches


class ManualBackend(TrainerBackend):
    """`forward` is the whole batch, so it gives no loss. After a failure, the steps already taken stand.

    The arguments are those of `AutomaticBackend`.
    """

    def __init__(self, trainer: Trainer, patches: Patches, weight_of: Callable[[Tensor], Tensor], plan: Plan) -> None:
        super().__init__(trainer, patches, weight_of)
        self._loop = trainer.fit_loop.epoch_loop.manual_optimization
        self._run_batch, self._retries = self._loop.run, plan.recovery is not None
        self._phase = Phase.FORWARD
        self.ran_backward = self._is_unreduced = False
        self._accumulates = plan.accumulation is not None
        self._trainable: list[tuple[Tensor, bool]] = []
        self._steps_before = self._step_counts()
        wrap_seam(patches, trainer, "backward", self._watch_backward)

    def forward(self, batch: MicroBatch, data: object, *, synced: bool) -> Forward:
        self._phase, self.ran_backward, self._steps_before = Phase.FORWARD, False, self._step_counts()
        if self._retries:  # a failure between `toggle_optimizer` and its undoing would leave parameters frozen
            self._trainable = [(p, p.requires_grad) for p in self.parameters.by_name.values()]
        with keeping_forward(self.model):
            output = self._run_batch(OrderedDict(batch.arguments))
        self._is_unreduced = False  # an open window's step at the epoch's end does not take in `.grad`
        return Forward(output, None)

    def backward(self, forward: Forward, loss: Tensor) -> None:
        self.model.manual_backward(loss)

    def finish_reduction(self, optimizer: Optimizer) -> None:
        if self._is_unreduced and self._accumulates:
            raise RuntimeError(
                "The latest `manual_backward` ran under DDP's `no_sync`, so this `step()` call would add another "
                "gradient to each rank's window. With GradientAccumulation, sync the last pass before every `step()`: "
                "leave `sync_grad` at True."
            )
        super().finish_reduction(optimizer)

    def zero_grad(self, batch: MicroBatch) -> None:
        """That is up to `training_step`."""

    def abort(self) -> Aborted:
        """Do the bookkeeping that the exception has skipped."""
        begun, completed = (now - then for now, then in zip(self._step_counts(), self._steps_before, strict=True))
        if begun > completed:
            self._trainer.profiler.stop("optimizer_step")  # type: ignore[attr-defined]
        self._loop.on_run_end()
        self.model._param_requires_grad_state = {}
        self.model._current_fx_name = None
        for parameter, requires_grad in self._trainable:
            parameter.requires_grad_(requires_grad)
        if self.ran_backward:
            self.model.zero_grad(set_to_none=True)
        return Aborted(self._phase, stepped=completed > 0)

    def _step_counts(self) -> tuple[int, int]:
        total = self._loop.optim_step_progress.total
        return total.ready, total.completed

    def _watch_backward(self, original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        self._phase, self.ran_backward = Phase.BACKWARD, True
        is_shared = self._trainer.world_size > 1
        self._is_unreduced = is_shared and not getattr(self._trainer.model, "require_backward_grad_sync", True)
        loss = original(*args, **kwargs)
        self._phase = Phase.FORWARD
        return loss
