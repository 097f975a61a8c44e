"""Running one micro-batch's forward and backward passes, in automatic and manual optimisation alike."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from lightning_gradkit.batches.trees import mapped
from lightning_gradkit.batches.weighing import NO_WEIGHT, Chunk, Weigher, Weight
from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import ChunkResult, Forward, MicroBatch, MicroBatchResult
from lightning_gradkit.distributed.sync import GradSync, RankStatus
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.cuda_graphs import lasting, lasting_gradients, may_replay_graphs
from lightning_gradkit.ops.graph import zero_backward
from lightning_gradkit.ops.losses import plain_value, trains_nothing

Weigh = Callable[[Chunk, object, Tensor], Weight]


class MicroBatchRunner(Protocol):
    def run(self, batch: MicroBatch) -> MicroBatchResult:
        """Add the batch's weighted gradient to `.grad`, or say why not. Every rank must call this."""

    def starts_over(self, batch: MicroBatch, totals: RankStatus) -> bool:
        """Whether the batch is to be run again, now that all ranks have said how it went. All ranks answer alike."""
        return False


class ChunkRunner:
    """One forward and one backward pass. Every runner is built on it, and it keeps no state.

    Args:
        backend: The framework.
        accumulator: Weighs the loss for its window.
        sync: The reducer.
        drops_stand_ins: Whether a loss that reaches no parameter counts as None does.
    """

    def __init__(self, backend: Backend, accumulator: Accumulator, sync: GradSync, *, drops_stand_ins: bool) -> None:
        self._backend, self._accumulator, self._sync = backend, accumulator, sync
        self._drops_stand_ins = drops_stand_ins

    def run(
        self,
        batch: MicroBatch,
        chunk: Chunk,
        weigh: Weigh,
        *,
        synced: bool,
        before_backward: Callable[[], None] | None = None,
    ) -> ChunkResult:
        forward = self.forward(batch, chunk.data, synced=synced)
        if forward.loss is None and forward.output is not None:  # `training_step` has run backward by itself
            return ChunkResult(forward, None, chunk.samples, Weight(1.0, 1.0))
        loss = self._usable_loss(forward)
        weight = NO_WEIGHT if loss is None else weigh(chunk, forward.output, loss)
        self.end_forward(weight.count)
        # Even a batch of no weight runs backward, since other ranks may be waiting in a collective there.
        if loss is not None and (weight.count or (synced and self._sync.world_size > 1)):
            if before_backward is not None:
                before_backward()
            self._backward(forward, self._accumulator.weighted(loss, weight), weight, synced=synced)
        if not synced:  # what backward has not freed must not stay alive through the next chunk
            forward = Forward(mapped(forward.output, _detached), None, forward.logs)
        if loss is None or not weight.count:
            return ChunkResult(forward, None, chunk.samples, NO_WEIGHT)
        return ChunkResult(forward, plain_value(loss), chunk.samples, weight)

    def forward(self, batch: MicroBatch, data: object, *, synced: bool) -> Forward:
        with nullcontext() if synced else self._sync.alone():
            return self._backend.forward(batch, data, synced=synced)

    def skip_forward(self, count: float | None = None) -> None:
        """Keep step with the ranks that run a synced forward pass."""
        self._sync.skip_forward()
        self.end_forward(count)

    def end_forward(self, count: float | None) -> None:
        self._sync.end_forward()
        self._accumulator.prepare_backward(count)

    def _backward(self, forward: Forward, loss: Tensor, weight: Weight, *, synced: bool) -> None:
        if synced:
            self._sync.before_backward(loss)
        must_last = may_replay_graphs() and (not synced or self._backend.progress.accumulating)
        with (
            nullcontext() if weight.count else zero_backward(loss),
            lasting_gradients(self._backend.model.parameters) if must_last else nullcontext(),
        ):
            self._backend.backward(forward if weight.count else replace(forward, logs=()), loss)
        if synced:
            self._sync.after_backward()

    def _usable_loss(self, forward: Forward) -> Tensor | None:
        loss = forward.loss
        if loss is not None and not self._is_stand_in(loss):
            return loss
        if self._sync.needs_backward:
            raise RuntimeError(
                f"`training_step` returned {'None' if loss is None else 'a loss that reaches no parameter'}, but with "
                f"{self._sync.needs_backward} the other ranks wait for this one's backward pass. Return the loss and "
                "give the batch a count of 0, with `weight_by='output'`."
            )
        return None

    def _is_stand_in(self, loss: Tensor) -> bool:
        """A module without an optimizer, such as one that fills a memory bank, has no better loss to give."""
        if not (self._drops_stand_ins and trains_nothing(loss, self._is_trained)):
            return False
        return any(map(parameters_of, self._backend.optimizers))

    def _is_trained(self, leaf: Tensor) -> bool:
        # A hook on a leaf may run the real backward pass, as in sentence-transformers' cached losses.
        if isinstance(leaf, nn.Parameter) or leaf._backward_hooks:
            return True
        return any(leaf is p for each in self._backend.optimizers for p in parameters_of(each))


def _detached(leaf: object) -> object:
    return lasting(leaf) if isinstance(leaf, Tensor) else leaf


class PlainRunner(MicroBatchRunner):
    """Runs each batch whole, and lets every error through."""

    def __init__(self, chunks: ChunkRunner, weigher: Weigher, sync: GradSync) -> None:
        self._chunks, self._weigher, self._sync = chunks, weigher, sync

    @torch.enable_grad()
    def run(self, batch: MicroBatch) -> MicroBatchResult:
        self._sync.begin(lambda: None)
        if not batch.arguments:
            self._chunks.skip_forward()
            return MicroBatchResult()
        whole = self._weigher.whole(batch.data)
        result = self._chunks.run(batch, whole, self._weigher.weigh, synced=True)
        return MicroBatchResult(whole.samples, [result], has_reduced=self._sync.has_reduced)
