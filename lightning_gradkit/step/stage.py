"""What a callback or the precision plugin adds to the pipeline."""

from typing import TYPE_CHECKING, Any, ClassVar

from lightning_gradkit.core.stats import Ledger, Record
from lightning_gradkit.step.context import Batch, Step

if TYPE_CHECKING:
    from lightning_gradkit.step.pipeline import Pipeline

CHECKPOINT_KEY = "lightning_gradkit"


class Stage:
    """The pipeline calls these methods, in this order. They are internal: users call and override none of them."""

    # A run with only such stages is bit-identical to a run without the pack.
    _watches_only: ClassVar[bool] = False
    # Whether the stage shapes the gradient, and so takes part in the Tuner's trial runs.
    _while_tuning: ClassVar[bool] = False
    # The ledger's counts that are logged, under `grad/`, because of this stage.
    _counters: tuple[str, ...] = ()
    # Attributes that refer to one run, and so are dropped after it and left out of pickles.
    _run_attributes: ClassVar[tuple[str, ...]] = ()

    _pipeline: "Pipeline"
    _ledger: Ledger | None = None

    def _stage_order(self) -> tuple[int, str]:
        """Stages run sorted by this, so that their order in the user's list does not matter."""
        return 0, type(self).__name__

    def _stage_attach(self) -> None:
        """The run is being set up: refuse what can't work, and ask the pipeline for what is needed."""

    def _stage_start(self) -> None:
        """The model is wrapped, the optimizers exist and any checkpoint is loaded."""

    def _stage_batch_start(self, batch: Batch) -> None: ...

    def _stage_unscale(self, step: Step) -> None: ...

    def _stage_measure(self, step: Step) -> None: ...

    def _stage_guard(self, step: Step) -> None: ...

    def _stage_clip(self, step: Step) -> None: ...

    def _stage_final(self, step: Step) -> None:
        """The gradient is as the optimizer will get it."""

    def _stage_recorded(self, record: Record) -> None:
        """The record's figures are plain numbers. On an accelerator this may come some steps late."""

    def _stage_batch_end(self, batch: Batch) -> None: ...

    def _stage_fit_end(self, error: BaseException | None) -> None: ...

    def _stage_detach(self) -> None:
        for name in ("_pipeline", *self._run_attributes):
            self.__dict__.pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        # Lightning lends each callback the module's `log` methods, which would drag the module along.
        left_out = ("_pipeline", "log", "log_dict", *self._run_attributes)
        return {name: value for name, value in self.__dict__.items() if name not in left_out}

    def _settled_ledger(self) -> Ledger | None:
        if hasattr(self, "_pipeline"):
            self._pipeline.settle()
        return self._ledger

    def _save_ledger(self, checkpoint: dict[str, Any]) -> None:
        if (ledger := self._settled_ledger()) is not None:
            checkpoint[CHECKPOINT_KEY] = ledger.state_dict()

    def _load_ledger(self, checkpoint: dict[str, Any]) -> None:
        if hasattr(self, "_pipeline"):
            self._pipeline.ledger.load_state_dict(checkpoint.get(CHECKPOINT_KEY) or Ledger().state_dict())

    @property
    def last_step_applied(self) -> bool | None:
        """Whether the latest optimizer step changed the weights; None before the first one."""
        ledger = self._settled_ledger()
        return None if ledger is None else ledger.last_applied
