"""Evaluation in which the ranks cut or drop their batches together, as they must where layers wait for each other.

There is no gradient, so each chunk is an attempt of its own, and one that has come through is kept.
"""

from contextlib import nullcontext
from dataclasses import replace
from enum import IntEnum
from functools import partial

import torch
from torch import nn

from lightning_gradkit.batches.splitting import CannotSplitError, Splitter
from lightning_gradkit.batches.trees import cloned
from lightning_gradkit.batches.weighing import Chunk
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.draws import SharedDraws
from lightning_gradkit.distributed.lockstep import PARTED, Abandoned, Lockstep, Outcome
from lightning_gradkit.distributed.rollback import Rollback
from lightning_gradkit.distributed.routes import Routes
from lightning_gradkit.ops.memory import release_memory
from lightning_gradkit.trainer.evaluation.alone import NO_SPLITTER
from lightning_gradkit.trainer.evaluation.attempts import Attempts, Step
from lightning_gradkit.trainer.evaluation.results import Result


class Place(IntEnum):
    """Where a rank is in its loop."""

    BATCH = 0
    END_OF_LOADER = 1
    END_OF_LOOP = 2


class JointRunner:
    """See `attempts.Runner`. Every rank must build this.

    Ranks may have different numbers of batches, as in `predict`. From the first batch that some rank lacks, each
    goes on alone and unprotected.

    Args:
        model: The whole model.
        attempts: Runs a step.
        ranks: The ranks, on a gloo group.
        lockstep: Ends an attempt on all ranks.
        rollback: Resets a sharded model, and keeps the gradients of an open window.
        device: Where this rank computes.
    """

    may_drop = True

    def __init__(
        self,
        model: nn.Module,
        attempts: Attempts,
        ranks: ControlGroup,
        lockstep: Lockstep,
        rollback: Rollback,
        device: torch.device,
    ) -> None:
        self._attempts, self._ranks, self._lockstep, self._rollback = attempts, ranks, lockstep, rollback
        self._device, self._routes, self._draws = device, Routes.of(model), SharedDraws(model, ranks)
        self._together = True
        self.error: BaseException | None = None

    def run(self, step: Step, whole: Chunk, splitter: Splitter | None) -> list[Result]:
        self.error = None
        depth = self.meet(Place.BATCH, splitter.depth_up_front(whole) if splitter else 0)
        if not self._together:
            return [self._attempts.run(step, whole, is_part=False)]
        return self._run(step, whole, splitter, depth, is_part=False)

    def meet(self, place: Place, depth: int = 0) -> int:
        """Call this before anything else that ranks wait in. Returns the greatest `depth` on any rank."""
        if not self._together:
            return 0
        places, depths = zip(*self._ranks.table([place, depth]), strict=True)
        self._together = len(set(places)) == 1
        return int(max(depths))

    def _run(self, step: Step, chunk: Chunk, splitter: Splitter | None, depth: int, *, is_part: bool) -> list[Result]:
        """`depth` is how often to halve the chunk without trying it. A rank with fewer parts repeats one in vain."""
        ran_out = False
        if not depth:
            kept = self._attempts.kept(chunk) if splitter else None
            outcome = self._attempt(step, chunk, is_part=is_part)
            if isinstance(outcome, Result):
                return [outcome]
            chunk, ran_out = kept.restored() if kept else chunk, outcome.own is Outcome.OUT_OF_MEMORY
        if splitter is None:
            raise CannotSplitError(NO_SPLITTER)
        parts = self._parts(chunk, splitter, ran_out=ran_out)
        run = partial(self._run, step, splitter=splitter, depth=max(depth - 1, 0), is_part=True)
        missing = int(self._ranks.max([len(parts)])[0]) - len(parts)
        fillers = [replace(parts[-1], data=cloned(parts[-1].data)) for _ in range(missing)]
        results = [result for part in parts for result in run(part)]
        for filler in fillers:
            before = self._attempts.snapshot()
            run(filler)
            self._attempts.undo(before)
        return results

    def _attempt(self, step: Step, chunk: Chunk, *, is_part: bool) -> Result | Abandoned:
        before = self._attempts.snapshot()
        self._draws.before_pass()
        outcome = self._lockstep.run(partial(self._pass, step, chunk, is_part=is_part))
        if isinstance(outcome, Abandoned):
            have_parted = outcome.fault is not None and PARTED in outcome.fault[1]
            if not have_parted:
                outcome.raise_fault()
            self._rollback.set_aside()
            self._rollback.roll_back()
            if outcome.own is Outcome.OUT_OF_MEMORY:
                release_memory(self._device, thorough=self.error is not None)
                self.error = self.error or outcome.error
                self._attempts.undo_failure(before)
            else:
                self._attempts.undo(before)
            self._draws.realign(outcome)
            if have_parted:
                raise CannotSplitError(PARTED)
        return outcome

    def _pass(self, step: Step, chunk: Chunk, *, is_part: bool) -> Result:
        with self._routes.through_units(self._lockstep.meet_at) if is_part else nullcontext():
            return self._attempts.run(step, chunk, is_part=is_part)

    def _parts(self, chunk: Chunk, splitter: Splitter, *, ran_out: bool) -> list[Chunk]:
        """Raises on all ranks, unless each rank that ran out of memory can cut its chunk."""
        parts, obstacle = [chunk], ""
        if ran_out:
            splitter.note_failure(chunk)
        try:
            parts = splitter.parts(chunk)
        except CannotSplitError as error:
            obstacle = str(error) if ran_out else ""
        if obstacle := next(filter(None, self._ranks.texts(obstacle)), ""):
            raise CannotSplitError(obstacle)
        return parts
