"""Evaluation in which each rank cuts its own batch, and the others never know."""

from contextlib import nullcontext

import torch

from lightning_gradkit.batches.splitting import CannotSplitError, Splitter
from lightning_gradkit.batches.weighing import Chunk
from lightning_gradkit.distributed.ban import CollectiveBan
from lightning_gradkit.ops.memory import emptied, is_out_of_memory, release_memory
from lightning_gradkit.trainer.evaluation.attempts import Attempts, Before, Step
from lightning_gradkit.trainer.evaluation.results import Result

NO_SPLITTER = "OOMSkip does not split"
_COLLECTIVE = (
    "A batch ran out of memory in evaluation, but its step makes a collective call, which one rank can't repeat "
    "for each chunk. Use smaller batches there."
)


class LoneRunner:
    """See `attempts.Runner`."""

    def __init__(self, attempts: Attempts, device: torch.device, world_size: int) -> None:
        self._attempts, self._device, self._ban = attempts, device, CollectiveBan(world_size)
        self.error: BaseException | None = None
        self.may_drop = world_size == 1
        self._failed_lately = False

    def run(self, step: Step, whole: Chunk, splitter: Splitter | None) -> list[Result]:
        self._failed_lately, self.error = self.error is not None, None
        return self._run(step, whole, splitter, is_part=False)

    def _run(self, step: Step, chunk: Chunk, splitter: Splitter | None, *, is_part: bool) -> list[Result]:
        if splitter and (parts := splitter.parts_up_front(chunk)):
            return self._run_parts(step, parts, splitter)
        kept, before = self._attempts.kept(chunk) if splitter else None, self._attempts.snapshot()
        if result := self._attempt(step, chunk, before, is_part=is_part):
            return [result]
        if splitter is None or kept is None:
            raise CannotSplitError(NO_SPLITTER)
        chunk = kept.restored()
        splitter.note_failure(chunk)
        parts, left = splitter.parts(chunk), before.attributes.changed()
        spare = self._attempts.kept(chunk) if left else None
        results = self._run_parts(step, parts, splitter)
        if spare is None or not self._attempts.undo_if_temporary(before, left):
            return results
        del results
        return self._run_parts(step, splitter.parts(spare.restored()), splitter)

    def _run_parts(self, step: Step, parts: list[Chunk], splitter: Splitter) -> list[Result]:
        return [result for part in parts for result in self._run(step, part, splitter, is_part=True)]

    def _attempt(self, step: Step, chunk: Chunk, before: Before, *, is_part: bool) -> Result | None:
        try:
            with self._ban.enforced(_COLLECTIVE) if is_part else nullcontext():
                return self._attempts.run(step, chunk, is_part=is_part)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            emptied(error)
            self.error = self.error or error
        release_memory(self._device, thorough=self._failed_lately)
        self._attempts.undo_failure(before)
        return None
