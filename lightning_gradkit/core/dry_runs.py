"""Passes over a batch's chunks that add no gradient: to learn their weights, and whether splitting is exact."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from enum import Enum
from functools import partial
from itertools import islice

from torch import Tensor

from lightning_gradkit.batches.exactness import UNTRIED_WEIGHT, Exactness, SplitVerdict, check_split, failed_on_a_half
from lightning_gradkit.batches.split_weighing import SplitWeigher
from lightning_gradkit.batches.splitting import CannotSplitError, Splitter
from lightning_gradkit.batches.trees import mapped
from lightning_gradkit.batches.weighing import NO_WEIGHT, Chunk, Weight
from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import MicroBatch, MicroBatchStatus, as_next
from lightning_gradkit.core.runner import ChunkRunner
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.model.bindings import assigned_since, held_tensors
from lightning_gradkit.model.isolation import untouched
from lightning_gradkit.model.parameters import trained_by
from lightning_gradkit.ops.indexing import CheckedIndices
from lightning_gradkit.ops.memory import emptied, is_out_of_memory, release_memory
from lightning_gradkit.ops.tensors import is_cpu
from lightning_gradkit.utils.eager import uncompiled
from lightning_gradkit.utils.messages import Notices

MOST_CHUNKS_TRIED = 3
# A hidden state that is reset in the batch that is checked shows only in a later one.
MOST_BATCHES_TRIED = 3
_LOSES_WEIGHT = SplitVerdict(Exactness.INEXACT, "`backward` does not start from the loss that it is given")
_TOO_LARGE = SplitVerdict(
    Exactness.UNKNOWN, "its check ran out of memory, even on the smallest chunk", provisional=True
)


class OnInexact(str, Enum):
    WARN = "warn"
    SKIP = "skip"
    RAISE = "raise"


class InexactSplitError(CannotSplitError):
    """The user has asked for the run to stop."""


def act_on(verdict: SplitVerdict, on_inexact: OnInexact, notices: Notices) -> None:
    """Warn once of a split that is not known to be exact, or raise if it is inexact and may not be used."""
    detail = verdict.detail
    if verdict.exactness is Exactness.UNKNOWN:
        notices.warn_once(
            "split",
            f"OOMSplit can't tell whether its chunks give the gradient of the whole batch: {detail}. They do if "
            "the loss is a mean over rows that do not affect each other. If yours is not, use OOMSkip.",
        )
    elif verdict.exactness is Exactness.INEXACT and on_inexact is OnInexact.WARN:
        notices.warn_once(
            "split",
            f"Splitting is inexact for this model: {detail}. A batch that OOMSplit splits gets another gradient "
            "than it would whole. Use smaller batches, or set `on_inexact='skip'` to drop such batches.",
        )
    elif verdict.exactness is Exactness.INEXACT:
        kind = InexactSplitError if on_inexact is OnInexact.RAISE else CannotSplitError
        raise kind(f"splitting it would be inexact ({detail}), and `on_inexact` is {on_inexact.value!r}")


def without_trace(backend: Backend) -> AbstractContextManager[None]:
    """A teacher may require a gradient, and yet be in no optimizer."""
    return untouched(backend.model, trained_by(backend.optimizers))


class DryRuns:
    """Each runs on this rank alone, and leaves the model and the random state as they were."""

    def __init__(
        self, chunks: ChunkRunner, backend: Backend, splitter: Splitter, stats: RunStats, on_inexact: OnInexact
    ) -> None:
        self._chunks, self._backend, self._splitter, self._stats = chunks, backend, splitter, stats
        self._on_inexact = on_inexact
        self._verdict: SplitVerdict | None = None
        self._exact_down_to, self._has_halved = 0, False
        self._keeps_state = False
        self._tried: list[MicroBatchStatus] = []

    def total_weight(self, batch: MicroBatch, parts: list[Chunk], weigher: SplitWeigher) -> float:
        """What the parts will weigh together."""
        with without_trace(self._backend):
            return sum(weight.count for _, weight in self._fitting(batch, parts, weigher))

    def raise_if_faulty(self, batch: MicroBatch, chunk: Chunk) -> None:
        """Let through any error that the chunk's forward pass raises before it runs out of memory."""
        with without_trace(self._backend):
            try:
                self._chunks.forward(batch, _copied(chunk), synced=False)
            except Exception as error:
                self._recover(error)

    def check(self, batch: MicroBatch, parts: list[Chunk], weigher: SplitWeigher) -> None:
        """Find out whether chunks add up to their batch. Raises if they don't and may not be used.

        That is done once a run, and again for chunks smaller than any that were found exact, and for a few more
        batches if the model keeps tensors from its pass.
        """
        self.check_backward()
        verdict = self._verdict
        is_exact = verdict is not None and verdict.exactness is Exactness.EXACT
        is_finer = min(part.samples for part in parts) < self._exact_down_to
        is_new = len(self._tried) < MOST_BATCHES_TRIED and not any(each is batch.status for each in self._tried)
        if verdict is None or (is_exact and (is_finer or (is_new and self._keeps_state))):
            self._tried += [batch.status] * is_new
            verdict = self._examine(batch, parts, weigher)
        # Rows that can't tell, such as rows of NaN, raise no alarm once others have told.
        if verdict is None or verdict.exactness is Exactness.EXACT or (verdict.provisional and is_exact):
            return
        act_on(verdict, self._on_inexact, self._stats.notices)

    def check_backward(self) -> None:
        """Only a real pass shows what the module's own `backward` does. That has given a warning already."""
        if self._backend.loses_weight and self._on_inexact is not OnInexact.WARN:
            act_on(_LOSES_WEIGHT, self._on_inexact, self._stats.notices)

    def _examine(self, batch: MicroBatch, parts: list[Chunk], weigher: SplitWeigher) -> SplitVerdict | None:
        """None if no chunk both fits and has something to count. A verdict that rests on the rows is not kept."""
        for part in (parts[0], *parts[1:][-1:]):
            self._try_indices(batch, part)
        verdict, held = None, held_tensors(self._backend.model)
        with without_trace(self._backend):
            counted = (chunk for chunk, weight in self._fitting(batch, parts, weigher) if weight.count)
            for chunk in islice(counted, MOST_CHUNKS_TRIED):
                self._keeps_state = bool(assigned_since(self._backend.model, held))
                verdict = self._compare(batch, chunk, weigher)
                if verdict.exactness is Exactness.EXACT and self._keeps_state and batch.index == 0:
                    later = self._compare(replace(batch, arguments=as_next(batch.arguments)), chunk, weigher)
                    verdict = later if later.exactness is Exactness.INEXACT and not later.provisional else verdict
                if verdict.exactness is Exactness.EXACT and self._is_weight_untried(batch, parts, weigher):
                    verdict = UNTRIED_WEIGHT
                if not verdict.provisional:
                    self._verdict = verdict
                    break
        return verdict

    def _try_indices(self, batch: MicroBatch, chunk: Chunk) -> None:
        """Raise for an index into the whole batch, which would end the process in any other pass."""
        if is_cpu(self._backend.device):
            return
        with without_trace(self._backend), uncompiled():
            try:
                with CheckedIndices():  # type: ignore[no-untyped-call]
                    self._chunks.forward(batch, _copied(chunk), synced=False)
            except IndexError:
                raise
            except Exception as error:
                if not is_out_of_memory(error):  # the next pass meets it too, unless the check is its cause
                    self._backend.abort()
                    return
                self._recover(error)
            else:
                return
        for half in self._splitter.parts_if_any(chunk)[-1:]:
            self._try_indices(batch, half)

    def _is_weight_untried(self, batch: MicroBatch, parts: list[Chunk], weigher: SplitWeigher) -> bool:
        """Without halves, only another row with another divisor can show that a divisor is a count."""
        if self._has_halved or not weigher.is_guess:
            return False
        return weigher.summed or all(weigher.is_guess for _ in self._fitting(batch, parts, weigher))

    def _compare(self, batch: MicroBatch, chunk: Chunk, weigher: SplitWeigher) -> SplitVerdict:
        halves = self._splitter.parts_if_any(chunk)
        evaluate = partial(self._evaluate, batch, weigher)
        try:
            for half in halves:
                self._try_indices(batch, half)
        except IndexError as error:
            return failed_on_a_half(error)
        try:
            verdict = check_split(self._backend.model, evaluate, chunk, halves, summed=weigher.summed)
        except Exception as error:
            self._recover(error)
        else:
            if not verdict.provisional:
                self._exact_down_to = min(each.samples for each in (chunk, *halves))
                self._has_halved |= bool(halves)
            return verdict
        return self._compare(batch, halves[0], weigher) if halves else _TOO_LARGE

    def _fitting(self, batch: MicroBatch, parts: list[Chunk], weigher: SplitWeigher) -> Iterator[tuple[Chunk, Weight]]:
        """The parts, cut further until their forward pass fits, with their weights."""
        for part in parts:
            smaller = self._splitter.parts_up_front(part)
            if not smaller:
                try:
                    weight = self._forward(batch, weigher, part)[1]
                except Exception as error:
                    self._recover(error)
                    self._splitter.note_failure(part)
                    smaller = self._splitter.parts(part)
                else:
                    yield part, weight
            yield from self._fitting(batch, smaller, weigher)

    def _evaluate(self, batch: MicroBatch, weigher: SplitWeigher, chunk: Chunk) -> tuple[Tensor, float] | None:
        loss, weight = self._forward(batch, weigher, chunk)
        return None if loss is None else (loss, weight.count)

    def _forward(self, batch: MicroBatch, weigher: SplitWeigher, chunk: Chunk) -> tuple[Tensor | None, Weight]:
        forward = self._chunks.forward(batch, _copied(chunk), synced=False)
        return forward.loss, NO_WEIGHT if forward.loss is None else weigher.weigh(chunk, forward.output, forward.loss)

    def _recover(self, error: Exception) -> None:
        if not is_out_of_memory(error):
            raise error
        emptied(error)
        self._backend.abort()
        release_memory(self._backend.device, thorough=False)


def _copied(chunk: Chunk) -> object:
    """`training_step` may write into its batch, and the real pass is still to come."""
    return mapped(chunk.data, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)
