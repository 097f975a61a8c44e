"""What a callback or the precision plugin adds to a run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.step import Step
from lightning_gradkit.utils.messages import warn


class Stage:
    """Lives for one run. The engine calls these methods in this order, and a stage overrides those it needs.

    Attributes:
        counters: The run's counts that are logged, under `grad/`, because of this stage.
    """

    counters: tuple[str, ...] = ()

    def before_forward(self, batch: MicroBatch) -> None: ...

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        """Once for each backward pass. The loss is weighted for its window, and free of the loss scale."""

    def after_backward(self, batch: MicroBatch) -> None:
        """That pass has completed. `.grad` holds the window's sum so far, at the loss scale."""

    def begin_step(self, step: Step) -> None:
        """The optimizer is about to be called. It may evaluate the loss, and so run the passes, only now."""

    def before_unscale(self, step: Step) -> None: ...

    def before_hooks(self, step: Step) -> None:
        """The gradient is unscaled and accumulated. The user's `on_before_optimizer_step` may yet edit it."""

    def measure(self, step: Step) -> None:
        """The gradient is unscaled and accumulated, and not yet clipped."""

    def check(self, step: Step) -> None:
        """May skip the step. It must decide alike on all ranks."""

    def clip(self, step: Step) -> None: ...

    def finalize(self, step: Step) -> None:
        """The gradient is as the optimizer will get it."""

    def after_step(self, step: Step) -> None:
        """The optimizer has stepped, or the step was skipped, or it only added to its window."""

    def on_record(self, record: StepRecord) -> None:
        """The record's metrics are plain numbers. On an accelerator this may come some steps late."""

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        """`records` are the steps taken in the batch. This is the place to stop a run."""

    def after_epoch(self) -> None: ...

    def before_save(self) -> None:
        """All ranks are about to save a checkpoint."""

    def mend_buffers(self) -> None:
        """The model is about to be read, perhaps in mid-window, where a bad batch is not judged yet."""

    def before_checkpoint(self) -> None:
        """A checkpoint is put together. Unless the model is sharded, that may be on this rank alone."""

    def after_run(self, error: BaseException | None) -> None: ...

    def has_bad_weights(self) -> bool:
        """Whether the checkpoint for the error that has ended the run must not be saved."""
        return False


HOOKS = tuple(name for name, member in vars(Stage).items() if callable(member))


def overrides(stage: Stage, hook: str) -> bool:
    return getattr(getattr(stage, hook), "__func__", None) is not getattr(Stage, hook)


class Hooks:
    """Under each hook's name, the methods of the stages that override it, in their order."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        for hook in HOOKS:
            setattr(self, hook, [getattr(stage, hook) for stage in stages if overrides(stage, hook)])

    if TYPE_CHECKING:

        def __getattr__(self, hook: str) -> list[Callable[..., object]]: ...


class FailSafe(Stage):
    """Wraps a stage that only watches, so that its failure costs one warning and not the run.

    Args:
        stage: The watcher.
        name: What the user calls it.
        sharded: Whether measuring takes collectives. A rank that left one out would pair its next
            collective with the wrong one, so a failure there has to end the run after all.
    """

    def __init__(self, stage: Stage, name: str, *, sharded: bool) -> None:
        self.counters = stage.counters
        self._name, self._warned = name, False
        for hook in filter(partial(overrides, stage), HOOKS):
            method = getattr(stage, hook)
            setattr(self, hook, method if sharded and hook in ("measure", "finalize") else partial(self._call, method))

    def _call(self, method: Callable[..., None], *arguments: object) -> None:
        try:
            method(*arguments)
        except Warning:  # the user has asked for warnings to be errors
            raise
        except Exception as error:
            if not self._warned:
                self._warned = True
                warn(f"{self._name} failed with {error!r}. Training goes on, and its later failures are not reported.")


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
