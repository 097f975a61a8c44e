"""One micro-batch's forward and backward passes on this rank, whole or in chunks."""

from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.batches.merging import merged, weighted_mean
from lightning_gradkit.batches.splitting import CannotSplitError, Chunk
from lightning_gradkit.batches.trees import mapped, spare_copy, tensors_in
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.graph import preserve_grads, zero_backward
from lightning_gradkit.ops.memory import emptied, is_out_of_memory, release_memory
from lightning_gradkit.step.context import Batch
from lightning_gradkit.trainer.deferred_logs import LogCall, merged_calls

if TYPE_CHECKING:
    from lightning_gradkit.step.automatic import AutomaticRunner


@dataclass
class Piece:
    """A chunk that came through. `count` is 0 if it added no gradient."""

    result: Any
    output: Any
    calls: list[LogCall]
    samples: int
    count: float


@dataclass
class Failure:
    """A chunk that ran out of memory. `finished` says how often each parameter had been given its gradient."""

    phase: str
    error: BaseException
    finished: Counter[Tensor]
    changed_its_input: bool


class Passes:
    """A parameter's gradient is added whole or not at all, so a retry completes just the unfinished ones.

    Attributes:
        failure: The first out-of-memory failure.
        reason: Why splitting was given up.
        chunks: How many chunks the batch came through in.
        touched: Whether any of the batch's gradient has reached `.grad`.
        reduced: Whether this rank has taken part in DDP's reduction.
        stuck: Whether that reduction could not be completed.
    """

    def __init__(self, runner: "AutomaticRunner", batch: Batch, optimizer: Optimizer, *, zero_grad: bool) -> None:
        self._runner, self._batch, self._optimizer = runner, batch, optimizer
        self._host, self._window, self._reducer = runner.host, runner.window, runner.reducer
        self._recovery = runner.recovery
        self._splitter = self._recovery.splitter if self._recovery else None
        self._zero_grad_due = zero_grad
        self.failure: Failure | None = None
        self.reason: str | None = None
        self.chunks = 1
        self.touched = self.reduced = self.stuck = False

    def run(self, whole: Chunk | None) -> Piece | None:
        """The batch's result, or None if there is no batch or it does not fit."""
        if whole is None:
            self._pass_without_data(None)
            return None
        if self._splitter:
            self._splitter.begin_batch()
        ahead = self._parts_ahead(whole)
        outcome = None if ahead else self._attempt(whole, wrapped=True)
        if isinstance(outcome, Piece):
            return outcome
        if ahead:
            self._pass_without_data(whole.count)
        if not self._splitter or self.stuck:
            return None
        if outcome is not None and not self._window.kept and not self.reduced:
            # Nothing else is in `.grad`, so the retry can start clean.
            self._runner.clear_gradients()
            outcome.finished, self.touched = Counter(), False
        try:
            pieces = self._retry(whole, outcome, Counter()) if outcome else self._run_parts(ahead, Counter())
        except CannotSplitError as obstacle:
            self.reason = str(obstacle)
            assert self._runner.before is not None
            self._runner.before.restore()
            return None
        self._splitter.note_recovery()
        return self._merged(pieces, whole)

    @property
    def _can_start_clean(self) -> bool:
        """Whether a failed whole pass just has all gradients cleared, so that it needs no watch on them."""
        return not self._reducer and not self._window.kept

    def _parts_ahead(self, chunk: Chunk) -> list[Chunk]:
        """The parts of a chunk that is not worth trying whole."""
        if self._splitter and self._splitter.is_too_large(chunk):
            try:
                return self._splitter.parts(chunk, self._window.counting)
            except CannotSplitError:
                pass
        return []

    def _retry(self, chunk: Chunk, failure: Failure, done: Counter[Tensor]) -> list[Piece]:
        assert self._splitter is not None
        if failure.changed_its_input:
            raise CannotSplitError("`training_step` changes the batch's tensors in place, so it can't be run again")
        self._splitter.note_failure(chunk)
        return self._run_parts(
            self._splitter.parts(chunk, self._window.counting), Counter({**failure.finished, **done})
        )

    def _run_parts(self, parts: list[Chunk], done: Counter[Tensor]) -> list[Piece]:
        """Add the parts' gradients to all parameters but those in `done`, which have theirs."""
        assert self._recovery is not None
        pieces = []
        for part in parts:
            if smaller := self._parts_ahead(part):
                pieces += self._run_parts(smaller, done)
                continue
            with preserve_grads(list(done)):
                outcome = self._attempt(part, wrapped=False)
            if isinstance(outcome, Failure):
                pieces += self._retry(part, outcome, done)
                continue
            if any(times > done[p] for p, times in Counter(self._recovery.watch.finished).items() if p in done):
                raise CannotSplitError("reentrant checkpointing left a shared parameter with part of its gradient")
            pieces.append(outcome)
        return pieces

    def _attempt(self, chunk: Chunk, *, wrapped: bool) -> Piece | Failure:
        if self._recovery is None:
            return self._forward_backward(chunk, wrapped, [])
        self._recovery.watch.finished.clear()
        before = None if wrapped else self._recovery.state.snapshot()
        spare, inputs = chunk.data, []
        if self._splitter:
            spare = spare_copy(chunk.data)
            inputs = [(t, t._version) for _, t in tensors_in(chunk.data) if not t.is_inference()]
        losses: list[Tensor] = []
        try:
            return self._forward_backward(chunk, wrapped, losses)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if wrapped and self._reducer and not self._reducer.entered_forward:
                raise self._runner.unrecoverable("while DDP was sharing buffers or rebuilding buckets") from error
            cause = emptied(error)
        # Only out here, and without the loss, are the failed attempt's activations free.
        changed = any(tensor._version != version for tensor, version in inputs)
        failure = Failure("backward" if losses else "forward", cause, Counter(self._recovery.watch.finished), changed)
        armed = self._reducer if wrapped and losses and self._reducer and self._reducer.syncs else None
        waiting = armed.waiting(losses[0]) if armed else []
        losses.clear()
        release_memory(self._host.device, thorough=bool(self.failure or self._recovery.dropped_in_a_row))
        self.failure = self.failure or failure
        self.touched |= bool(failure.finished) or (failure.phase == "backward" and self._can_start_clean)
        chunk.data = spare
        before = before or self._runner.before
        assert before is not None
        before.restore()
        self._prepare_backward(chunk.count)
        if armed:
            try:
                self.reduced, self.stuck = True, not armed.complete(waiting)
            except Exception as error:
                raise self._runner.unrecoverable("inside DDP's own reduction") from error
        return failure

    def _forward_backward(self, chunk: Chunk, wrapped: bool, losses: list[Tensor]) -> Piece:
        host, arguments = self._host, self._batch.arguments
        if "batch" in arguments:
            arguments = {**arguments, "batch": chunk.data}
        with self._runner.holding_logs(only_if_needed=bool(chunk.count)) as calls:
            if wrapped:
                output = host.training_step(arguments)
            else:
                with self._runner.without_collectives():
                    output = host.bare_training_step(arguments)
        result = host.result(output)
        count = 0.0
        if output is not None:
            count = self._window.counting.of_output(output) if chunk.count is None else chunk.count
        self._prepare_backward(count)
        if output is None and self._runner.needs_backward:
            raise RuntimeError(
                f"`training_step` returned None, but with {self._runner.needs_backward} the other ranks wait for this "
                "one's backward pass. Return the loss and give the batch a count of 0, with `weight_by='output'`."
            )
        # Even a batch of no weight runs backward, since other ranks may be waiting in a collective there.
        if count or (wrapped and output is not None and self._runner.several_ranks):
            # Only now, since forward may have built or unfrozen parameters.
            if self._recovery and not (wrapped and self._can_start_clean):
                self._recovery.watch.watch(parameters_of(self._optimizer))
            losses.append(self._window.weighted(result.closure_loss, count))
            with nullcontext() if count else zero_backward(losses[0]):
                host.backward(losses[0], self._optimizer)
            self.touched = True
            self.reduced |= wrapped and self._reducer is not None and self._reducer.syncs
        if output is not None and not count:
            # The mean over nothing is NaN. It must reach neither the hooks nor, for a whole batch, the logs.
            result.loss = torch.zeros_like(result.loss)
            calls = [] if wrapped else calls
        return Piece(result, output, calls, chunk.samples, count)

    def _pass_without_data(self, count: float | None) -> None:
        if self._reducer:
            with self._reducer.unarmed():
                self._host.empty_training_step()
        self._prepare_backward(count)

    def _prepare_backward(self, count: float | None) -> None:
        if self._reducer:
            self._reducer.end_forward()
        if self._zero_grad_due:
            self._zero_grad_due = False
            self._host.zero_grad(self._optimizer, self._batch.index)
            self._window.calibrate(count)

    def _merged(self, pieces: list[Piece], whole: Chunk) -> Piece:
        self.chunks = len(pieces)
        pieces = [piece for piece in pieces if piece.output is not None]
        if not pieces:
            return Piece(self._host.result(None), None, [], whole.samples, 0.0)
        returned = [dict(p.output) if isinstance(p.output, Mapping) else {"loss": p.output} for p in pieces]
        outputs = mapped(returned, lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf)
        losses = [output.pop("loss") for output in outputs]
        counts = [piece.count for piece in pieces]
        summed = self._window.counting.summed
        output = merged(outputs, [piece.samples for piece in pieces], counts)
        output["loss"] = sum(losses) if summed else weighted_mean(losses, counts)
        if whole.count is None:
            output[self._window.counting.count_key] = sum(part[self._window.counting.count_key] for part in outputs)
        calls = merged_calls([piece.calls for piece in pieces], counts, losses if summed else None, whole.samples)
        total = sum(counts) if whole.count is None or len(pieces) < self.chunks else whole.count
        return Piece(self._host.result(output), output, calls, whole.samples, total)
