"""What all the pack's callbacks share."""

from typing import Any

from typing_extensions import override

from lightning_gradkit.step.context import Step
from lightning_gradkit.step.pipeline import Pipeline
from lightning_gradkit.step.stage import Stage
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.packages import Callback


class GradKitCallback(Stage, Callback):
    """Joins the Trainer's pipeline for each `fit`, and does nothing in validate, test and predict."""

    _used = False

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            strategies.refuse_foreign_engine(trainer.strategy, type(self).__name__)
            strategies.refuse_manual_flat_sharding(trainer.strategy, type(self).__name__)
            Pipeline.of(trainer)
            # A checkpoint is loaded after this, and a second `fit` of the same Trainer goes on as it was.
            if self._used and not trainer.global_step:
                self._forget_run()
            self._used = True

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    @override
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._save_ledger(checkpoint)

    @override
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._load_ledger(checkpoint)

    def _forget_run(self) -> None:
        """Drop what was learned in an earlier run, because the callback now serves a new one."""

    def _close(self) -> None:
        if hasattr(self, "_pipeline"):
            self._pipeline.close()

    def _refuse_company(self, kind: type, what: str) -> None:
        alike = [type(stage).__name__ for stage in self._pipeline.stages if isinstance(stage, kind)]
        if len(alike) > 1:
            raise ValueError(f"A run takes one {what}, but this one has {' and '.join(alike)}. Remove all but one.")


class Interval:
    """Says when an optimizer's step is the first in a new stretch of `every` steps on the logs' x axis.

    An optimizer need not step in every batch, so a plain modulo could miss it for ever.
    """

    def __init__(self, every: int, first_log_step: int, offset: int = 0) -> None:
        self._every, self._offset = every, offset
        self._before = (first_log_step - 1 + offset) // every
        self._latest: dict[int, int] = {}

    def due(self, step: Step) -> bool:
        stretch = (step.record.log_step + self._offset) // self._every
        if stretch == self._latest.get(step.optimizer_index, self._before):
            return False
        self._latest[step.optimizer_index] = stretch
        return True
