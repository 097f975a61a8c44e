"""One try of an evaluation step, which can be undone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_gradkit.batches.splitting import Splitter
from lightning_gradkit.batches.trees import Tree, cloned, spare_copy, tensors_in
from lightning_gradkit.batches.weighing import Chunk
from lightning_gradkit.model.attributes import AttributeSnapshot, MeterSnapshot
from lightning_gradkit.model.metric_groups import without_grouping
from lightning_gradkit.model.snapshots import ModuleState, Snapshot
from lightning_gradkit.ops.cuda_graphs import may_replay_graphs
from lightning_gradkit.ops.foreach import clone_all, is_plain
from lightning_gradkit.ops.memory import is_out_of_memory
from lightning_gradkit.ops.room import Kept, Room
from lightning_gradkit.ops.scalars import ObservedScalars
from lightning_gradkit.ops.tensors import is_expanded
from lightning_gradkit.trainer.deferred_logs import DeferredLogs
from lightning_gradkit.trainer.evaluation.overwrites import Overwrites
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

    def __init__(self, module: nn.Module, logs: DeferredLogs, room: Room) -> None:
        self._module, self._logs, self._room = module, logs, room
        self._state = ModuleState(module, self._room)
        # Those without weights may be there to collect results. Metrics are part of the state.
        others = (each for each in module.children() if not isinstance(each, (Metric, MetricCollection)))
        self._helpers = [each for each in others if next(each.parameters(), None) is None]
        self._latest: Before | None = None
        self._overwrites: Overwrites | None = None
        self.leftovers: list[str] = []

    @property
    def has_split(self) -> bool:
        return self._overwrites is not None

    def begin_batch(self) -> None:
        self._latest, self._overwrites, self.leftovers = None, None, []
        self._room.count_step()

    def kept(self, chunk: Chunk) -> "KeptChunk":
        return KeptChunk(chunk, partial(self._room.grants, self, Kept.EVALUATION_BATCH))

    def run(self, step: Step, chunk: Chunk, *, is_part: bool) -> Result:
        self._latest = None
        if is_part:
            return self._run_part(step, chunk)
        with self._logs.holding() as calls:
            return Result(chunk, step(chunk.data), calls, None)

    def _run_part(self, step: Step, chunk: Chunk) -> Result:
        if self._overwrites is None:
            self._overwrites = Overwrites(self._module)
        given, scalars = spare_copy(chunk.data), ObservedScalars()
        with self._logs.holding() as calls, without_grouping(self._module), scalars.watching():
            output = step(chunk.data)
            # The next chunk may fill the same containers, or the same memory.
            output = cloned(output) if may_replay_graphs() else spare_copy(output)
        return Result(chunk, output, calls, scalars, given)

    def overwritten(self, sizes: list[int]) -> list[str]:
        """After a batch's chunks, the attributes in which each has taken the place of the one before."""
        overwrites, self._overwrites = self._overwrites, None
        return overwrites.names(sizes) if overwrites else []

    def snapshot(self) -> Before:
        if self._latest is None:
            self._latest = Before(self._state.snapshot(), MeterSnapshot([self._module, *self._helpers]))
        return self._latest

    def undo(self, before: Before) -> None:
        """For a step that ran only because of another rank, and may have run to its end."""
        self._latest = None
        before.attributes.restore()
        before.state.restore()

    def undo_if_temporary(self, before: Before, left: list[str]) -> bool:
        """Whether the chunks have set back what a failure had `left` changed, and so began with it wrong."""
        if set(left) <= set(before.attributes.changed()):
            return False
        self.undo(before)
        self.leftovers = [name for name in self.leftovers if name not in left]
        return True

    def undo_failure(self, before: Before) -> None:
        """Attributes stay, as they do in training: the step may have noted the failure itself in one."""
        self.leftovers = list(dict.fromkeys([*self.leftovers, *before.attributes.changed()]))
        before.state.restore()


class KeptChunk:
    """A chunk as it was before a step. It has to be copied, since inference mode keeps no count of writes."""

    def __init__(self, chunk: Chunk, has_room: Callable[[list[Tensor]], bool]) -> None:
        self._chunk = replace(chunk, data=spare_copy(chunk.data))
        self._tensors = [tensor for _, tensor in tensors_in(self._chunk.data)]
        try:
            self._copies = clone_all(self._tensors) if has_room(self._tensors) else self._on_host()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._copies = self._on_host()

    def _on_host(self) -> list[Tensor]:
        return [tensor.to("cpu", copy=True) for tensor in self._tensors]

    def restored(self) -> Chunk:
        """Call it once. An accelerator gets the copies' memory back, for the chunk's parts."""
        pairs, self._copies = zip(self._tensors, self._copies, strict=True), []
        found = {id(tensor): _restored(tensor, copy) for tensor, copy in pairs}
        return replace(self._chunk, data=Tree(self._chunk.data, found).copy())


@torch.no_grad()
def _restored(tensor: Tensor, copy: Tensor) -> Tensor:
    """On the host, the tensor may be a view of a file that can't be written to."""
    if tensor.is_cpu or not is_plain(tensor) or is_expanded(tensor):
        return copy.to(tensor.device)
    return tensor.copy_(copy)
