"""One try of an evaluation step, which can be undone."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from itertools import filterfalse
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from lightning_gradkit.batches.splitting import Splitter
from lightning_gradkit.batches.trees import mapped, spare_copy, tensors_in
from lightning_gradkit.batches.weighing import Chunk
from lightning_gradkit.model.attributes import AttributeSnapshot
from lightning_gradkit.model.buffers import BufferCopier
from lightning_gradkit.model.snapshots import ModuleState, Snapshot
from lightning_gradkit.ops.foreach import clone_all, is_plain
from lightning_gradkit.ops.observed_means import ObservedMeans
from lightning_gradkit.trainer.deferred_logs import DeferredLogs
from lightning_gradkit.trainer.evaluation.results import Result

Step = Callable[[object], object]


class Runner(Protocol):
    """Runs a batch whole or in chunks.

    Attributes:
        error: The first lack of memory in the latest batch, if this rank had one.
        may_drop: Whether the other ranks are sure not to wait for the metrics of a batch that was given up.
    """

    error: BaseException | None
    may_drop: bool

    def run(self, step: Step, whole: Chunk, splitter: Splitter | None) -> list[Result]:
        """The results of the chunks, in order. Raises `CannotSplitError` if the batch has to be given up."""


class Before(NamedTuple):
    """The module before a step: its buffers and metrics, and its plain attributes."""

    state: Snapshot
    attributes: AttributeSnapshot


class Attempts:
    """Runs steps with their `self.log` calls held back.

    Attributes:
        leftovers: The attributes that a step has changed before it ran out of memory, in the latest batch.
    """

    def __init__(self, module: nn.Module, logs: DeferredLogs) -> None:
        self._module, self._logs, self._state = module, logs, ModuleState(module)
        self._latest: Before | None = None
        self.leftovers: list[str] = []

    def begin_batch(self) -> None:
        self._latest, self.leftovers = None, []

    def run(self, step: Step, chunk: Chunk, *, is_part: bool) -> Result:
        self._latest, means = None, ObservedMeans() if is_part else None
        with self._logs.holding() as calls, means or nullcontext():
            return Result(chunk, step(chunk.data), calls, means)

    def snapshot(self) -> Before:
        if self._latest is None:
            self._latest = Before(self._state.snapshot(), AttributeSnapshot([self._module]))
        return self._latest

    def undo(self, before: Before) -> None:
        """For a step that ran only because of another rank, and may have run to its end."""
        self._latest = None
        before.attributes.restore()
        before.state.restore()

    def undo_failure(self, before: Before) -> None:
        """Attributes stay, as they do in training: the step may have noted the failure itself in one."""
        self.leftovers = list(dict.fromkeys([*self.leftovers, *before.attributes.changed()]))
        before.state.restore()


class KeptChunk:
    """A chunk as it was before a step. It has to be copied, since inference mode keeps no count of writes.

    On an accelerator a large tensor's copy takes no memory unless the step does write.
    """

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = replace(chunk, data=spare_copy(chunk.data))
        tensors = [tensor for _, tensor in tensors_in(self._chunk.data)]
        lazy, outright = list(filter(_may_wait, tensors)), list(filterfalse(_may_wait, tensors))
        copies = *clone_all(outright), *BufferCopier().copies(lazy)
        self._copies = dict(zip(map(id, (*outright, *lazy)), copies, strict=True))

    def restored(self) -> Chunk:
        return replace(self._chunk, data=mapped(self._chunk.data, lambda leaf: self._copies.get(id(leaf), leaf)))


def _may_wait(tensor: Tensor) -> bool:
    """A delayed copy is one of the whole storage, and a batch may be a view of its dataset."""
    return not tensor.is_cpu and is_plain(tensor) and tensor.untyped_storage().nbytes() <= 2 * tensor.nbytes
