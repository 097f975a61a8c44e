"""Automatic optimisation with a window: run a micro-batch, then agree with the other ranks on what counts."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.batches.layout import UnknownLayoutError
from lightning_gradkit.batches.splitting import Chunk
from lightning_gradkit.batches.trees import shapes, tensors_in
from lightning_gradkit.distributed.ddp import Reducer
from lightning_gradkit.model.snapshots import Snapshot
from lightning_gradkit.step.context import Batch, Fate
from lightning_gradkit.step.passes import Passes, Piece
from lightning_gradkit.step.recovery import Loss, book
from lightning_gradkit.step.window import Window
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.backend import use_as_closure
from lightning_gradkit.trainer.deferred_logs import DeferredLogs, LogCall
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches

if TYPE_CHECKING:
    from lightning_gradkit.step.pipeline import Pipeline


class AutomaticRunner:
    """Takes the place of Lightning's closure when the run accumulates exactly or recovers from lack of memory."""

    def __init__(self, pipeline: "Pipeline", patches: Patches) -> None:
        self._pipeline, self._ranks = pipeline, pipeline.ranks
        self.host, self.recovery = pipeline.host, pipeline.recovery
        self.needs_backward = strategies.why_backward_is_needed(self.host.strategy)
        self.several_ranks = self._ranks.size > 1
        self.before: Snapshot | None = None
        self.reducer = Reducer.of(self.host.strategy)
        accumulation = pipeline.accumulation
        counting = (
            accumulation.counting if accumulation else Counting(summed=bool(self.recovery and self.recovery.summed))
        )
        schedule = accumulation.schedule if accumulation else None
        self.window = Window(self.host, self._ranks, pipeline.ledger, schedule, counting)
        self._logs = DeferredLogs()
        self._announced = False
        self._after_backward: Callable[[], Any] | None = None
        self._evaluated: Fate | None = None

        wrap = partial(wrap_seam, patches, self.host.trainer)
        wrap("make_closure", self._make_closure)
        wrap("window_is_full", self.window.is_full)
        wrap("log", self._logs.intercept)
        if self.recovery:
            patches.callback(self.recovery.watch.close)
            wrap("before_backward", self._before_backward_once)
            wrap("after_backward", self._defer_after_backward)
            if self.reducer:
                self.reducer.watch(patches, self._enter_ddp_forward)

    def _make_closure(self, original: Callable[..., Any], kwargs: Any, optimizer: Optimizer, batch_idx: int) -> Any:
        closure = original(kwargs, optimizer, batch_idx)
        return closure if self.host.forward_only else use_as_closure(closure, partial(self._run, optimizer))

    @torch.enable_grad()
    def _run(self, optimizer: Optimizer) -> Any:
        batch = self._pipeline.batch
        assert batch is not None
        self._enter(batch, optimizer)
        whole = self._whole(batch) if batch.arguments else None
        passes = Passes(self, batch, optimizer, zero_grad=self.window.entered == 1)
        with self.holding_logs(only_if_needed=True) as hook_calls:
            piece = passes.run(whole)
            any_dropped = self._settle(batch, whole, passes, piece)
            after_backward, self._after_backward = self._after_backward, None
            if after_backward is not None and batch.fate.kept:
                after_backward()
        self._logs.release([*(piece.calls if piece else ()), *hook_calls], local_only=any_dropped)
        return piece.result if piece else self.host.result(None)

    def _enter(self, batch: Batch, optimizer: Optimizer) -> None:
        if batch.fate is not self._evaluated:
            self._evaluated = batch.fate
            self.window.enter()
        elif self.window.entered > 1:
            raise RuntimeError(
                f"{type(optimizer).__name__} evaluates the loss several times a step, but a window's earlier "
                "batches are gone by then. Accumulate over 1 batch, or use another optimizer."
            )
        else:
            self.window.discard()
            self.window.corrected = False
        self._announced = False
        if self.reducer:
            self.reducer.begin()
        elif self.recovery:
            self.before = self.recovery.state.snapshot()

    def _enter_ddp_forward(self) -> AbstractContextManager[None]:
        """A retry must start from the buffers that DDP has just shared, not from this rank's older ones."""
        assert self.recovery is not None
        self.before = self.recovery.state.snapshot()
        return self.without_collectives()

    def _whole(self, batch: Batch) -> Chunk:
        data = batch.arguments.get("batch")
        counting, reader = self.window.counting, self._pipeline.reader
        count = counting.of_batch(data, reader)
        if counting.weight_by == "samples":
            return Chunk(data, int(count or 0), count)
        splitter = self.recovery and self.recovery.splitter
        return Chunk(data, samples_in(data, splitter.samples if splitter else reader.size), count)

    def _settle(self, batch: Batch, whole: Chunk | None, passes: Passes, piece: Piece | None) -> bool:
        """Bring all ranks to the same gradient and count. Returns whether any of several ranks dropped its batch."""
        window, reducer = self.window, self.reducer
        kept = piece is not None and piece.count > 0
        failed = piece is None and whole is not None
        loss = Loss()
        if piece is not None and kept:
            window.keep(batch.fate, piece.result.loss, piece.count, piece.samples)
        else:
            batch.fate.kept = False
            loss.batches, loss.samples = int(whole is not None), whole.samples if whole else 0
        polluted = failed and passes.touched
        if polluted and not passes.reduced:
            self._discard(loss)
        # A rank that split after DDP had averaged holds the average plus its missing part. A second
        # round adds that part, divided by the number of ranks, on every rank.
        owes = passes.reduced and passes.failure is not None and kept
        if reducer and reducer.syncs and not passes.reduced:
            reducer.reduce()

        spoiled = passes.stuck or (polluted and passes.reduced)
        flags = [not kept, failed, spoiled, owes, passes.stuck, passes.failure is not None, passes.chunks > 1]
        *flags, window.total = self._ranks.sum([*flags, window.count])  # type: ignore[assignment]
        any_dropped, any_failed, any_spoiled, any_owes, any_stuck, any_event, splits = flags
        if reducer and any_stuck:
            reducer.reset()
        if any_spoiled:
            self._discard(loss)
            window.total = 0.0
        elif reducer and any_owes:
            reducer.reduce()
        window.out_of_memory |= bool(any_failed)
        if splits:
            self._pipeline.ledger.counts["split_batches"] += int(splits)
        if self.recovery:
            self.recovery.dropped_in_a_row = self.recovery.dropped_in_a_row + 1 if failed else 0
            if not self.host.accumulating:
                lost = window.out_of_memory and not window.total
                self.recovery.steps_lost_in_a_row = self.recovery.steps_lost_in_a_row + 1 if lost else 0
        if any_dropped or any_event:
            self._report(batch, whole, passes, loss, failed=failed)
        return bool(any_dropped) and self.several_ranks

    def _report(self, batch: Batch, whole: Chunk | None, passes: Passes, loss: Loss, *, failed: bool) -> None:
        if passes.failure is not None and whole is not None:
            assert self.recovery is not None
            outcome = f"the batch ran in {passes.chunks} chunks"
            if failed:
                outcome = "the batch was dropped" + (f" because {passes.reason}" if passes.reason else "")
                if passes.touched and (passes.reduced or loss.batches > 1):
                    outcome += ", and with it the gradients that it had been added to"
            loss.event = self._pipeline.event(passes.failure.phase, shapes(whole.data), outcome, dropped=failed)
            loss.exhausted = self.recovery.exhausted
        losses = self._ranks.gather(loss)
        book(self._pipeline.ledger, losses, speak=self._ranks.rank == 0)
        self._pipeline.log_counters_soon()
        for event in (each.event for each in losses if each.exhausted and each.event):
            assert self.recovery is not None
            own = passes.failure and passes.failure.error
            raise self.recovery.stop(event) from own or MemoryError(f"Rank {event['rank']} ran out of memory.")

    def _discard(self, loss: Loss) -> None:
        for fate, samples in self.window.discard():
            fate.kept = False
            loss.batches += 1
            loss.samples += samples
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for optimizer in self.host.trainer.optimizers:
            optimizer.zero_grad(set_to_none=True)
        self.host.module.zero_grad(set_to_none=True)
        if self.reducer:
            self.reducer.forget_gradients()

    def holding_logs(self, *, only_if_needed: bool) -> AbstractContextManager[list[LogCall]]:
        needed = self.recovery is not None or self.several_ranks
        return self._logs.holding() if needed or not only_if_needed else nullcontext([])

    def without_collectives(self) -> AbstractContextManager[None]:
        assert self.recovery is not None
        return self._pipeline.without_collectives(
            f"{self.recovery.name} can't protect a `training_step` that makes a collective call (all_gather, "
            "all_reduce, a metric with `dist_sync_on_step`): a rank that ran out of memory first would leave the "
            f"others waiting in it. Move the call out of `training_step`, or remove {self.recovery.name}."
        )

    def unrecoverable(self, where: str) -> RuntimeError:
        return RuntimeError(
            f"Memory ran out {where}, which can't be repeated on one rank, so the run can't go on. Leave more "
            "memory free, for example with `DDPStrategy(gradient_as_bucket_view=True)`."
        )

    def _before_backward_once(self, original: Callable[..., Tensor], tensor: Tensor, module: Any) -> Tensor:
        if not self._announced:
            self._announced = True
            return original(tensor, module)
        scaling = self._pipeline.scaling
        return scaling.scaled(tensor) if scaling else tensor

    def _defer_after_backward(self, original: Callable[..., Tensor], tensor: Tensor, module: Any) -> Tensor:
        """`on_after_backward` waits for the last chunk, and for any second round of DDP's reduction."""
        self._after_backward = partial(original, tensor.detach(), module)
        return tensor.detach()


def samples_in(batch: Any, size: Callable[[Any], int]) -> int:
    """The number of samples, for the books only: an unclear batch counts by its first tensor, or as one."""
    try:
        return int(size(batch))
    except UnknownLayoutError:
        return next((tensor.size(0) for _, tensor in tensors_in(batch) if tensor.dim()), 1)
