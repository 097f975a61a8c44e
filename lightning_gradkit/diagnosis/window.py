"""Holding the open window's batches, and running them again on this rank alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_gradkit.batches.marks import TensorMarks
from lightning_gradkit.batches.parking import Parked
from lightning_gradkit.batches.trees import cloned, spare_copy, tensors_in
from lightning_gradkit.core.batch import MicroBatch, MicroBatchStatus
from lightning_gradkit.diagnosis.trace import loss_of
from lightning_gradkit.distributed.ddp import forget_gradients
from lightning_gradkit.model.bindings import Binding, held_tensors
from lightning_gradkit.model.isolation import untouched
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.model.randomness import Randomness, RandomState
from lightning_gradkit.model.weights import with_gradient
from lightning_gradkit.ops.room import Kept, large_totals
from lightning_gradkit.ops.tensors import is_cpu
from lightning_gradkit.trainer import data, strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.deferred_logs import DeferredLogs
from lightning_gradkit.trainer.indices import DatasetIndices, Indices
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.patches import Patches

MOST_HELD_UNREPLAYED = 64
# So many batches show whether a hook clears a hidden state before each.
MOST_STARTS_SEEN = 16


@dataclass
class HeldBatch:
    """A micro-batch as it was when its `training_step` began.

    Attributes:
        arguments: Those of `training_step`. Their tensors may be parked on the host, so a pass needs `fetched`.
        indices: What the loader's sampler gave for it, if that is known.
        marks: How its tensors were then.
        assigned: What hooks gave to the modules' attributes between the batch before and this one.
    """

    arguments: dict[str, Any]
    index: int
    random_state: RandomState
    status: MicroBatchStatus
    indices: Indices
    marks: TensorMarks
    assigned: Sequence[Binding]
    parked: Parked | None = None

    @property
    def data(self) -> Any:
        return self.arguments.get("batch")

    @property
    def was_overwritten(self) -> bool:
        return self.marks.were_written

    def park(self) -> None:
        self.parked = Parked(self.arguments)
        self.arguments = self.parked.batch
        self.marks.keep_only(self.data)

    @property
    def is_large(self) -> bool:
        """Whether a second batch of its size would weigh on an accelerator."""
        return self.parked is not None or bool(large_totals(tensor for _, tensor in tensors_in(self.data)))

    def fetched(self, part: Any) -> Any:
        """Some of the arguments, on the devices where `training_step` got them."""
        return part if self.parked is None else self.parked.fetched(part)

    def dataset_index(self, row: int, size: int) -> int | None:
        """None also if the batch has other rows than the sampler asked for."""
        if isinstance(self.indices, list):
            return self.indices[row] if len(self.indices) == size else None
        return self.indices


def why_no_replay(trainer: Trainer) -> str | None:
    if not trainer.lightning_module.automatic_optimization:
        return "in manual optimisation, `training_step` would step the optimizers again"
    if strategies.is_sharded(trainer.strategy):
        return "under FSDP or tensor parallelism, one rank can't run the model alone"
    if is_a(trainer.strategy, "DeepSpeedStrategy"):
        return "under DeepSpeed, one rank can't run backward alone"
    if data.takes_iterator(trainer):
        return "`training_step` fetches its own batches from `dataloader_iter`"
    if any(hasattr(type(optimizer), "grad_samples") for optimizer in trainer.optimizers):
        return "the optimizer keeps a gradient for each sample, to which one more pass would add"
    return None


class HeldWindow:
    """Holds the batches by reference while there is room. Each rank runs its own alone, so none can hang.

    Args:
        context: The run.
        indices: Follows the loader, if anything does.
        guards_data: Whether the batches will be trained on again, so that a write into one must not go unnoticed.

    Attributes:
        batches: The window's micro-batches, in order.
        obstacle: Why they can't be run again, if they can't.
    """

    def __init__(self, context: RunContext, indices: DatasetIndices | None, *, guards_data: bool) -> None:
        self._trainer, self._backend, self._ban = context.trainer, context.backend, context.ban
        self._indices, self._guards_data = indices, guards_data
        self._takes_iterator = data.takes_iterator(context.trainer)
        self._randomness = Randomness(context.backend.model)
        self._copies = False
        self._carried: set[tuple[str, str]] = set()
        self._starts_seen = 0
        self._is_on_host = is_cpu(context.backend.device)
        self.batches: list[HeldBatch] = []
        self.obstacle = why_no_replay(context.trainer)

    @property
    def model(self) -> nn.Module:
        return self._backend.model

    @property
    def device(self) -> torch.device:
        return self._backend.device

    @property
    def trained(self) -> list[Tensor]:
        parameters = (p for optimizer in self._backend.optimizers for p in parameters_of(optimizer))
        return list(dict.fromkeys(p for p in parameters if p.requires_grad))

    def hold(self, batch: MicroBatch, assigned: Sequence[Binding]) -> None:
        if batch.opens_window:
            self.batches = []
        if batch.is_filler:
            return
        if self._guards_data and batch.index and self._starts_seen < MOST_STARTS_SEEN:
            self._starts_seen += 1
            self._carried.update(held_tensors(self.model))
        copy = _copy if self._copies else spare_copy
        arguments = {key: copy(value) for key, value in batch.arguments.items() if not self._takes_iterator}
        marks = TensorMarks(arguments.get("batch") if self._guards_data else ())
        indices = self._indices.latest() if self._indices else None
        random_state = self._randomness.state()
        self.batches.append(HeldBatch(arguments, batch.index, random_state, batch.status, indices, marks, assigned))
        if self.obstacle:  # a module that steps by itself may never close its window
            del self.batches[:-MOST_HELD_UNREPLAYED]
        if self._copies:
            self.make_room()

    def may_carry(self, key: tuple[str, str]) -> bool:
        """Whether a batch may find what the one before has left in this place of `held_tensors`."""
        return key in self._carried or not self._starts_seen

    def make_room(self) -> None:
        """Call it before a pass that would have the held batches' memory, were it not for the guard."""
        if self._is_on_host:
            return
        waiting = [held for held in self.batches if held.parked is None]
        tensors = (tensor for held in waiting for _, tensor in tensors_in(held.data))
        if not self._backend.room.grants(self, Kept.WINDOW, tensors):
            for held in waiting:
                held.park()

    def release(self) -> None:
        """Once `training_step` is seen to write into its batches, later ones are held as copies."""
        self._copies = self._copies or any(held.was_overwritten for held in self.batches)
        self.batches = []

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Surrounds calls of `loss`, and undoes whatever they change."""
        logs, model = DeferredLogs(), self._backend.model
        ban = self._ban.enforced("`training_step` makes a collective call, which one rank can't replay")
        with Patches() as patches, untouched(model, with_gradient(self.trained)), logs.holding(), ban:
            wrap_seam(patches, self._trainer, "log", logs.intercept)
            patches.callback(forget_gradients, self._trainer.strategy.model or model)
            yield

    def loss(self, held: HeldBatch, part: object = None) -> Tensor | None:
        """The loss of the batch, or of a part of it, from the random state that the batch had."""
        held.random_state.restore()
        arguments = held.arguments if part is None else {**held.arguments, "batch": part}
        return loss_of(self._backend.step_alone(_copy(held.fetched(arguments))), held.status.divisor)


def _copy(batch: Any) -> Any:
    try:
        return cloned(batch)
    except Exception:  # A batch that can't be copied must not end the run.
        return spare_copy(batch)
