"""The precision plugin's part in the pipeline: move the scale between batches, log it, and stop at the floor."""

from typing import TYPE_CHECKING

from lightning_gradkit.core.stats import Record
from lightning_gradkit.step.context import Batch, Step
from lightning_gradkit.step.stage import Stage

if TYPE_CHECKING:
    from lightning_gradkit.precision.plugin import GradKitPrecision


class PrecisionStage(Stage):
    _while_tuning = True

    def __init__(self, plugin: "GradKitPrecision") -> None:
        self._plugin = plugin
        self._at_floor: dict[str, int] = {}
        if plugin.scaler is not None:
            self._counters = ("skipped_steps",)

    def _stage_attach(self) -> None:
        self._at_floor = {}
        if self._plugin._masters is not None:
            self._pipeline.weight_of = self._plugin._masters.weight_of

    def _stage_batch_start(self, batch: Batch) -> None:
        # A rank may be sent scaled gradients without a backward pass of its own, so it must be ready now.
        if self._pipeline.host.module.automatic_optimization:
            if not batch.opens_window:
                self._plugin._before_backward()
            elif self._plugin.scaler is not None:  # what is left of the last step is about to be zeroed
                self._plugin.scaler.expect_scaled()

    def _stage_unscale(self, step: Step) -> None:
        self._plugin._widen(list(step.gradients.parameters))

    def _stage_recorded(self, record: Record) -> None:
        scaler = self._plugin.scaler
        if scaler is None or "scale" not in record.figures:
            return
        scale = record.figures["scale"]
        stuck = record.skipped in ("overflow", "nonfinite") and scale <= scaler.min_scale * (1 + 1e-6)
        self._at_floor[record.suffix] = self._at_floor.get(record.suffix, 0) + 1 if stuck else 0
        if record.logs or record.skipped:
            self._pipeline.writer.add({"grad/loss_scale": scale}, record.log_step)
        self._pipeline.host.publish({"grad/loss_scale": scale})

    def _stage_batch_end(self, batch: Batch) -> None:
        plugin = self._plugin
        if batch.steps:
            plugin._end_steps()
        if plugin.scaler is not None and max(self._at_floor.values(), default=0) >= plugin.max_consecutive:
            raise RuntimeError(
                f"GradKitPrecision stops the run: the gradients were not finite in `max_consecutive="
                f"{plugin.max_consecutive}` steps in a row with the loss scale at its floor of "
                f"{plugin.scaler.min_scale:g}. Those steps were skipped, so the weights are finite. The model or the "
                "data gives NaN or inf in fp16: use 'bf16-mixed', lower `min_scale` (or a fixed `init_scale`), or "
                "add GradientGuard to find the place."
            )
