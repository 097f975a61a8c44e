"""The hooks through which `OOMSkip` and `OOMSplit` protect validation, test and predict."""

from collections import Counter
from functools import cached_property
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_gradkit.callbacks.base import GradKitCallback
from lightning_gradkit.core.assembly import Splitting
from lightning_gradkit.core.drops import MemoryLimit
from lightning_gradkit.ops.room import Room
from lightning_gradkit.trainer.evaluation.loop import Evaluation, can_protect
from lightning_gradkit.trainer.internals import callbacks_of, close_on_exception
from lightning_gradkit.utils.messages import Notices
from lightning_gradkit.utils.patches import Patches


class RecoversInEvaluation(GradKitCallback):
    """Of several such callbacks in a Trainer, one acts: one that splits, if there is any."""

    max_consecutive: int
    _evaluation: tuple[Evaluation, Patches] | None = None

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "validation_step")

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "test_step")

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "predict_step")

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._evaluation is not None:
            self._evaluation[0].begin_batch(batch_idx, dataloader_idx)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is not None:
            evaluation[1].close()
            evaluation[0].end()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_end = on_predict_end = on_validation_end

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_evaluation"}

    def _forget_run(self) -> None:
        self._evaluation_events, self._evaluation_notices = Counter(), Notices()

    def _splitting(self) -> Splitting | None:
        """How to cut a batch; None to drop it."""
        return None

    @property
    def _precedence(self) -> int:
        return 1 + (self._splitting() is not None)

    @property
    def _memory_limit(self) -> MemoryLimit:
        return MemoryLimit(type(self).__name__, self.max_consecutive)

    @cached_property
    def _evaluation_events(self) -> Counter[bool]:
        return Counter()

    @cached_property
    def _evaluation_notices(self) -> Notices:
        return Notices()

    def _begin(self, trainer: Trainer, step_name: str) -> None:
        alike = [each for each in callbacks_of(trainer) if isinstance(each, RecoversInEvaluation)]
        if max(alike, key=lambda each: each._precedence, default=None) is self and can_protect(trainer, step_name):
            patches, limit = Patches(), self._memory_limit
            events, room = self._evaluation_events, Room(self._evaluation_notices)
            evaluation = Evaluation(trainer, step_name, limit, self._splitting(), events, room, patches)
            self._evaluation = evaluation, patches
            patches.callback(setattr, self, "_evaluation", None)
            close_on_exception(trainer, patches.close, patches)
