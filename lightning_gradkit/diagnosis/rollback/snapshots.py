"""The few earlier states of a run that it can go back to."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.diagnosis.rollback.settings import LossWeights, flipped_switches
from lightning_gradkit.diagnosis.rollback.stores import HostCopier, Store
from lightning_gradkit.model.outlines import OptimizerOutline, Outline
from lightning_gradkit.model.training_state import BUFFERS, load_model, model_tensors, reshard, with_inner
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.internals import averagers
from lightning_gradkit.utils.messages import announce


@dataclass(frozen=True)
class Snapshot:
    """The run after `step` steps, and its usual losses until then. The tensors are in the store."""

    step: int
    history: tuple[float, ...]
    optimizers: OptimizerOutline
    precision: Outline


class Snapshots:
    """All ranks hold the same steps, each with its own tensors. Every rank must make the same calls.

    Attributes:
        kept: From the oldest to the newest.
        loss_weights: Is told of each `restore`.
        switched_back: The masks, flags and buffers of the model itself or a loss that the latest `restore` has changed.
    """

    def __init__(self, context: RunContext, store: Store, keep: int) -> None:
        self._backend, self._control, self._stats = context.backend, context.control, context.stats
        self._model, self._plugin = context.backend.model, context.trainer.precision_plugin
        self._store, self._keep = store, keep
        self._averages = {f"average{at}/": each._average_model for at, each in enumerate(averagers(context.trainer))}
        self._began_empty = WeakKeyDictionary[Optimizer, bool]()
        self.kept: list[Snapshot] = []
        self.loss_weights = LossWeights(self._model)
        self.switched_back: list[str] = []

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """Before its step. If it has no state at its first, a snapshot from before that leaves it with none."""
        if optimizer not in self._began_empty:
            self._began_empty[optimizer] = not any(each.state for each in with_inner([optimizer]))

    def newest_before(self, step: int | None) -> Snapshot | None:
        """Or the oldest, if none is that old."""
        earlier = [snapshot for snapshot in self.kept if step is None or snapshot.step < step]
        return earlier[-1] if earlier else next(iter(self.kept), None)

    def take(self, step: int, history: Sequence[float], spared: Snapshot | None = None) -> None:
        """Add a snapshot in place of the oldest but `spared`."""
        replaceable = [snapshot for snapshot in self.kept if snapshot is not spared]
        if len(self.kept) == self._keep and not replaceable:
            return
        # Making room first keeps the cost at `keep` snapshots. But the only one stays until the next is safe.
        if len(self.kept) == self._keep > 1:
            self._discard(replaceable[0])
        reshard(self._model)
        tensors = model_tensors(self._model)
        for prefix, average in self._averages.items():
            tensors |= model_tensors(average, prefix)
        optimizers = OptimizerOutline(self._backend.optimizers, tensors)
        # The plugin's state is the loss scaler's and the master weights.
        snapshot = Snapshot(step, tuple(history), optimizers, Outline(self._plugin.state_dict(), "precision", tensors))
        self.kept.append(snapshot)
        with self._or_lost(snapshot, "could not be kept"):
            self._store.save(step, tensors)
        if len(self.kept) > self._keep:
            self._discard(self.kept[0])

    def read(self, snapshot: Snapshot) -> Mapping[str, Tensor] | None:
        """None, on all ranks, if any has lost it."""
        with self._or_lost(snapshot, "could not be read"):
            tensors = self._store.load(snapshot.step)
        return tensors if any(each is snapshot for each in self.kept) else None

    def restore(self, snapshot: Snapshot, learned: Collection[str]) -> bool:
        """Go back to it, and forget those that are newer. Returns whether that was possible."""
        if (tensors := self.read(snapshot)) is None:
            return False
        own = self.loss_weights.note_rollback(tensors)
        names = dict.fromkeys([*flipped_switches(self._model, tensors), *own])
        self.switched_back = [name.removeprefix(BUFFERS) for name in names]
        self.put_weights(tensors)
        for prefix, average in self._averages.items():
            load_model(average, tensors, prefix)
        snapshot.optimizers.load(tensors, learned)
        snapshot.optimizers.reset_newer([each for each in self._backend.optimizers if self._began_empty.get(each)])
        if state := snapshot.precision.borrowed(tensors):
            self._plugin.load_state_dict(state)
        for newer in [each for each in self.kept if each.step > snapshot.step]:
            self._discard(newer)
        return True

    def put_weights(self, tensors: Mapping[str, Tensor]) -> None:
        reshard(self._model)
        load_model(self._model, tensors)

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """Put the present weights and buffers back when the block ends."""
        reshard(self._model)
        present = HostCopier().copies(model_tensors(self._model))
        try:
            yield
        finally:
            self.put_weights(present)

    def discard_all(self) -> None:
        for snapshot in self.kept:
            self._discard(snapshot)

    def close(self) -> None:
        self.kept = []
        self._store.close()

    def _discard(self, snapshot: Snapshot) -> None:
        self.kept = [each for each in self.kept if each is not snapshot]
        with suppress(OSError):  # a disk that fails must not end the run
            self._store.delete(snapshot.step)

    @contextmanager
    def _or_lost(self, snapshot: Snapshot, what: str) -> Iterator[None]:
        fault = ""
        try:
            yield
        except Exception as error:
            # torch hides a failed write behind an error of its own.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            fault = f"on rank {self._control.rank}: {type(cause).__name__}: {str(cause)[:200]}"
        if not self._control.any(bool(fault)):
            return
        fault = next(filter(None, self._control.gather(fault)))
        self._discard(snapshot)
        self._stats.count("lost_snapshots")
        if self._control.rank == 0:
            announce(
                f"DivergenceRollback's snapshot of step {snapshot.step} {what} {fault}. Training goes on, with "
                f"{len(self.kept)} to go back to. Free some space, lower `keep`, or choose another `dirpath`.",
                self._stats.counts["lost_snapshots"],
            )
