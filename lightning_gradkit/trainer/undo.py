"""Undoing what a window's passes have left in buffers, in torchmetrics and in the epoch's logged values."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.model.bindings import Binding, Bindings
from lightning_gradkit.model.metric_undo import MetricUndo
from lightning_gradkit.model.moving import MovingWeights
from lightning_gradkit.model.snapshots import ModuleState, Snapshot
from lightning_gradkit.ops.room import Room
from lightning_gradkit.trainer.progress import TrainerProgress
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches

# The hooks that a window's passes call. What others log, such as `on_train_batch_end`, is undone only if it is bad.
_PASS_HOOKS = frozenset(
    {
        "training_step",
        "backward",
        "on_before_zero_grad",
        "on_before_backward",
        "on_after_backward",
        "on_before_optimizer_step",
    }
)
_SUMS = ("value", "cumulated_batch_size")


class WindowUndo:
    """Keeps the state from the start of the window. A value is *poisoned* if it has turned NaN or inf since.

    Args:
        trainer: The Trainer.
        patches: Undone when the run ends.
        room: The run's.
        weights: Those to put back along with the buffers.
        keeps_bindings: Whether to keep what plain attributes are bound to, for a window that may be run again.

    Attributes:
        bindings: Those of the start of the window, if they are kept.
        is_first_window: Whether the window is that of the run's step 0.
    """

    def __init__(
        self,
        trainer: Trainer,
        patches: Patches,
        room: Room,
        weights: MovingWeights | None = None,
        *,
        keeps_bindings: bool = False,
    ) -> None:
        self._keeps_bindings, self.bindings = keeps_bindings, Bindings(())
        self._after_batch = Bindings(())
        self._weights = weights or MovingWeights((), (), room)
        self._results = trainer.fit_loop.epoch_loop._results
        self._state = ModuleState(trainer.lightning_module, room)
        self._snapshot: Snapshot | None = None
        self._sums: dict[str, list[Tensor | None]] = {}
        self._metrics = MetricUndo(self._state.metric_snapshot)
        self._is_suspect = self._has_buffers = self._is_in_batch = self._has_stepped = False
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._progress, self.is_first_window = TrainerProgress(trainer), False
        wrap_seam(patches, trainer, "advance", self._advance)
        wrap_seam(patches, trainer, "validation", self._validate)

    def begin_batch(self, batch: MicroBatch) -> None:
        # In manual optimisation, optimizers' windows may never all close at once. What has been stepped on stands.
        follows_step = self._has_stepped and not (batch.opens_window or batch.is_filler or self._is_automatic)
        if follows_step:
            self.restore_poisoned()
        opens_window = batch.opens_window or follows_step
        self._has_stepped &= not opens_window
        self._weights.begin_batch(opens_window=opens_window)
        runs_again, self._is_in_batch = self._is_in_batch, True
        self._metrics.catch_up()
        if not opens_window:
            (self._metrics.repeat_hooks if runs_again else self._metrics.note_hooks)(batch.index)
            return
        self._snapshot = None  # first, so that there are never two copies
        self._metrics.close(runs_again=runs_again)
        self._snapshot, self._has_buffers = self._state.snapshot(), True
        self._metrics.open(self._snapshot.metrics)
        self.is_first_window = self._progress.global_step == 0
        if self._keeps_bindings:
            self.bindings = self._state.bindings()
        # Lightning replaces these tensors and never writes into them, so they need no copy.
        self._sums = {key: [vars(entry).get(name) for name in _SUMS] for key, entry in self._results.items()}

    def before_update(self) -> None:
        self._weights.before_update()

    def end_batch(self, *, has_stepped: bool) -> None:
        self._has_stepped |= has_stepped
        self._weights.end_batch()
        self._metrics.end_batch()
        self._is_in_batch = False

    def watch_hooks(self) -> None:
        """Call it after a batch that leaves the window open. The hooks that follow will not run again."""
        if self._keeps_bindings:
            self._after_batch = self._state.bindings()

    def assigned_by_hooks(self) -> list[Binding]:
        """What has been assigned since `watch_hooks`, which this ends."""
        if not self._keeps_bindings:
            return []
        earlier, self._after_batch = self._after_batch, Bindings(())
        return earlier.assigned()

    def end_epoch(self) -> None:
        """A window may stay open, but the logged values start anew."""
        self._sums = {}

    def forget_buffers(self) -> None:
        """The model has been put back to an earlier state, so the window's buffers are not its own."""
        self._has_buffers = False

    def restore(self) -> None:
        """Undo the whole window."""
        self.restore_buffers()
        self._restore_figures(only_poisoned=False)

    def restore_after_overflow(self) -> None:
        """The run's first window may have initialised a buffer, behind a flag that would not let it do so again."""
        if not self.is_first_window or self._snapshot is None:
            self.restore_buffers()
        else:
            self._snapshot.buffers.restore(only_poisoned=True, always=(nn.modules.batchnorm._NormBase,))
            self.restore_poisoned_weights()
        self._restore_figures(only_poisoned=False, are_sound=True)

    def restore_poisoned(self) -> None:
        self.restore_buffers(only_poisoned=True)
        self._restore_figures(only_poisoned=True)

    def restore_poisoned_weights(self) -> None:
        """NaN that a bad batch has put into a codebook is no fault of the weights."""
        if self._has_buffers:
            self._weights.restore(only_poisoned=True)

    def restore_buffers(self, *, only_poisoned: bool = False) -> None:
        if self._snapshot is not None and self._has_buffers:
            self._snapshot.buffers.restore(only_poisoned=only_poisoned)
            self._weights.restore(only_poisoned=only_poisoned)

    def _restore_figures(self, *, only_poisoned: bool, are_sound: bool = False) -> None:
        """Sound ones stay where nothing else is there to compute: that would raise, or give NaN to `EarlyStopping`."""
        self._is_suspect = True
        ends_epoch = are_sound and self._progress.is_last_batch
        self._metrics.restore(only_poisoned=only_poisoned, are_needed=ends_epoch)
        for key, entry in self._results.items():
            if entry.is_tensor and entry.meta.on_epoch:
                is_needed = ends_epoch and _was_empty(entry, self._sums.get(key))
                is_own = not (only_poisoned or is_needed) and entry.meta.fx in _PASS_HOOKS
                if is_own or not entry.value.isfinite().all():
                    _restore_sums(entry, self._sums.get(key))

    def _advance(self, original: Callable[[object], None], fetcher: object) -> None:
        """`on_train_batch_end` gets a bad batch's outputs after the window was undone."""
        self._is_suspect = False
        original(fetcher)
        if self._is_suspect:
            self._restore_figures(only_poisoned=True)

    def _validate(self, original: Callable[[], object]) -> object:
        """In mid-window, a bad batch is not judged yet."""
        self.restore_buffers(only_poisoned=True)
        self._metrics.note_validation()
        return original()


def _restore_sums(entry: Any, saved: list[Tensor | None] | None) -> None:
    for name, value in zip(_SUMS, saved or [entry._defaults.get(name) for name in _SUMS], strict=True):
        if value is not None:
            setattr(entry, name, value.to(getattr(entry, name).device, copy=True))


def _was_empty(entry: Any, saved: list[Tensor | None] | None) -> bool:
    """Only a mean counts what it has taken in."""
    return entry.meta.is_mean_reduction and (saved is None or not saved[1])
