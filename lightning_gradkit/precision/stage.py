"""The precision plugin's part in a run: move the scale between batches, log it, and stop at the floor."""

from collections.abc import Sequence

from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.precision.frozen import FrozenWeights
from lightning_gradkit.precision.gradients import GradientForm
from lightning_gradkit.precision.scaler import LossScaler
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.undo import WindowUndo


class PrecisionStage(Stage):
    def __init__(
        self,
        context: RunContext,
        form: GradientForm,
        scaler: LossScaler | None,
        max_consecutive: int,
        frozen: FrozenWeights | None,
    ) -> None:
        self._backend, self._form, self._scaler, self._max_consecutive = context.backend, form, scaler, max_consecutive
        self._frozen = frozen
        self._is_automatic = context.backend.model.automatic_optimization
        self._has_called_step = False
        self._at_floor: dict[str, int] = {}
        self.counters = () if scaler is None else ("skipped_steps",)
        # An overflow in forward leaves NaN in BatchNorm's statistics. A guard would put them back.
        undoes = scaler is not None and not context.is_guarded
        self._undo = WindowUndo(context.trainer, context.patches, context.backend.room) if undoes else None
        tracks = (getattr(module, "track_running_stats", False) for module in context.backend.model.modules())
        self._must_know = self._undo is not None and any(tracks)

    def before_forward(self, batch: MicroBatch) -> None:
        if self._undo is not None:
            self._undo.begin_batch(batch)
        # A rank may be sent scaled gradients without a backward pass of its own, so it must be ready now.
        if self._is_automatic and not batch.opens_window:
            self._form.before_backward()
        elif self._is_automatic and self._scaler is not None:  # what is left of the last step is about to be zeroed
            self._scaler.expect_scaled()

    def before_unscale(self, step: Step) -> None:
        self._form.widen(list(step.gradients.parameters))
        if self._frozen is not None:
            self._frozen.forget_trained()

    def check(self, step: Step) -> None:
        if self._must_know:  # a fused optimizer would skip the step without telling the host
            step.overflowed()

    def after_step(self, step: Step) -> None:
        self._has_called_step = True

    def on_record(self, record: StepRecord) -> None:
        if self._scaler is None or "scale" not in record.metrics:
            return
        scale = record.metrics["scale"]
        overflowed = record.skip_reason in (SkipReason.OVERFLOW, SkipReason.NONFINITE)
        stuck = overflowed and scale <= self._scaler.min_scale * (1 + 1e-6)
        self._at_floor[record.suffix] = self._at_floor.get(record.suffix, 0) + 1 if stuck else 0
        if record.logs or record.skip_reason:
            self._backend.log({"grad/loss_scale": scale}, record.log_step)
        self._backend.publish({"grad/loss_scale": scale})

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        if self._undo is not None:
            if any(record.skip_reason is SkipReason.OVERFLOW for record in records):
                self._undo.restore_poisoned()
            self._undo.end_batch(has_stepped=bool(records))
        if records:
            self._form.after_steps(narrow=self._is_automatic)
            if self._frozen is not None:
                self._frozen.after_step()
        elif self._has_called_step:
            self._form.after_deferred_steps()
        self._has_called_step = False
        if self._scaler is not None and max(self._at_floor.values(), default=0) >= self._max_consecutive:
            raise RuntimeError(
                f"GradKitPrecision stops the run: the gradients were not finite in `max_consecutive="
                f"{self._max_consecutive}` steps in a row with the loss scale at its floor of "
                f"{self._scaler.min_scale:g}. Those steps were skipped, so the weights are finite. The model or the "
                "data gives NaN or inf in fp16: use 'bf16-mixed', lower `min_scale` (or a fixed `init_scale`), or "
                "add GradientGuard to find the place."
            )

    def after_epoch(self) -> None:
        if self._undo is not None:
            self._undo.end_epoch()

    def mend_buffers(self) -> None:
        if self._undo is not None:
            self._undo.restore_buffers(only_poisoned=True)

    def after_run(self, error: BaseException | None) -> None:
        if self._frozen is not None and error is None:
            self._frozen.report()
