"""Surviving a lack of memory in validation, test and predict.

There is no gradient here, so each rank cuts its own batch inside the strategy's wrapper, and the others
never know.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import default_collate

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.batches.layout import BatchReader
from lightning_gradkit.batches.merging import merged
from lightning_gradkit.batches.splitting import CannotSplitError, Splitter
from lightning_gradkit.batches.trees import shapes, spare_copy, tensors_in
from lightning_gradkit.batches.weighing import Chunk, Weigher
from lightning_gradkit.core.assembly import Splitting
from lightning_gradkit.core.drops import MemoryLimit
from lightning_gradkit.distributed.ban import CollectiveBan
from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.ops.memory import emptied, is_out_of_memory, release_memory
from lightning_gradkit.ops.observed_means import ObservedMeans
from lightning_gradkit.trainer.data import batch_size
from lightning_gradkit.trainer.deferred_logs import DeferredLogs, LogCall, merged_calls
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import Notices, announce, truncate_list, warn
from lightning_gradkit.utils.patches import Patches

_COLLECTIVE = (
    "A batch ran out of memory in evaluation, but its step makes a collective call, which one rank can't repeat "
    "for each chunk. Use smaller batches there."
)


@dataclass(frozen=True)
class _Result:
    chunk: Chunk
    output: object
    calls: list[LogCall]
    means: ObservedMeans | None


class Evaluation:
    """Protects the steps of one evaluation loop, until `patches` closes.

    Args:
        trainer: A Trainer whose validation, test or predict loop is starting.
        step_name: "validation_step", "test_step" or "predict_step".
        limit: How many batches in a row may be dropped.
        splitting: How to cut a batch; None to drop it.
        events: The events of earlier loops, by whether they were drops. They thin out the warnings.
        patches: Where the wrappers are registered.
    """

    def __init__(
        self,
        trainer: Trainer,
        step_name: str,
        limit: MemoryLimit,
        splitting: Splitting | None,
        events: Counter[bool],
        patches: Patches,
    ) -> None:
        self._trainer, self._module, self._loop = trainer, trainer.lightning_module, trainer._active_loop
        self._name, self._limit, self._splitting, self._events = step_name, limit, splitting, events
        self._state, self._logs = ModuleState(self._module), DeferredLogs()
        self._ban = CollectiveBan(trainer.world_size)
        self._loaders: dict[int, tuple[Weigher, Splitter | None]] = {}
        self._loader = self._batch_index = self._dropped = self._dropped_in_a_row = 0
        self._first_error: BaseException | None = None
        takes_iterator = is_param_in_hook_signature(getattr(self._module, step_name), "dataloader_iter", explicit=True)
        # Elsewhere the model's layers may wait for other ranks, so that one rank can't run them again.
        is_whole = trainer.world_size == 1 or is_a(trainer.strategy, "DDPStrategy")
        is_whole &= not is_a(trainer.strategy, "DeepSpeedStrategy")
        if is_whole and not takes_iterator:
            patches.wrap(trainer.strategy, step_name, self._inside_strategy)
            if trainer._results is not None:
                patches.wrap(trainer._results, "log", self._logs.intercept)

    def begin_batch(self, batch_index: int, loader: int) -> None:
        self._batch_index, self._loader = batch_index, loader

    def end(self) -> None:
        if self._dropped:
            warn(
                f"{self._limit.who} dropped {self._dropped} samples in `{self._name}` for lack of memory. This loop's "
                "metrics and predictions cover only the others. Use smaller batches there."
            )

    def _inside_strategy(self, original: Callable[..., object], *args: object) -> object:
        # Only for the call, since Lightning reads the method's signature before it.
        with Patches() as patches:
            patches.wrap(self._module, self._name, self._step)
            return original(*args)

    def _step(self, original: Callable[..., object], batch: object, *rest: object) -> object:
        weigher, splitter = self._tools()
        whole, before = weigher.whole(batch), self._state.snapshot()
        self._first_error = None
        if splitter is not None:
            splitter.begin_batch()
        try:
            results = self._run(lambda data: original(data, *rest), whole, splitter, is_part=False)
        except CannotSplitError as obstacle:
            before.restore()
            self._drop(whole, str(obstacle))
            return None
        self._dropped_in_a_row = 0
        if splitter is not None and self._first_error is not None:
            splitter.note_recovery()
            self._announce(whole, f"the batch ran in {len(results)} chunks", dropped=False)
        self._logs.release(results[0].calls if len(results) == 1 else _whole_calls(results), local_only=False)
        return results[0].output if len(results) == 1 else _whole_output(results)

    def _run(
        self, step: Callable[[object], object], chunk: Chunk, splitter: Splitter | None, *, is_part: bool
    ) -> list[_Result]:
        parts = splitter.parts_up_front(chunk) if splitter else []
        if not parts:
            spare = replace(chunk, data=spare_copy(chunk.data))
            if result := self._attempt(step, chunk, is_part=is_part):
                return [result]
            if splitter is None:
                raise CannotSplitError("OOMSkip does not split")
            splitter.note_failure(spare)
            parts = splitter.parts(spare)
        return [result for part in parts for result in self._run(step, part, splitter, is_part=True)]

    def _attempt(self, step: Callable[[object], object], chunk: Chunk, *, is_part: bool) -> _Result | None:
        before, means = self._state.snapshot(), ObservedMeans() if is_part else None
        versions = [(tensor, tensor._version) for _, tensor in tensors_in(chunk.data) if not tensor.is_inference()]
        alone = self._ban.enforced(_COLLECTIVE) if is_part else nullcontext()
        try:
            with self._logs.holding() as calls, alone, means or nullcontext():
                return _Result(chunk, step(chunk.data), calls, means)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            emptied(error)
            self._first_error = self._first_error or error
        release_memory(self._trainer.strategy.root_device, thorough=self._dropped_in_a_row > 0)
        before.restore()
        if any(tensor._version != version for tensor, version in versions):
            raise CannotSplitError(f"`{self._name}` changes the batch's tensors in place, so it can't be run again")
        return None

    def _tools(self) -> tuple[Weigher, Splitter | None]:
        """Each loader has its own, since a reader and a splitter learn from its batches."""
        if self._loader not in self._loaders:
            loop: Any = self._loop
            loader = loop._combined_loader.flattened[self._loader]
            reader = BatchReader(batch_size(loader), collated=getattr(loader, "collate_fn", None) is default_collate)
            how = self._splitting or Splitting()
            weigher = Weigher(Counting("batches"), reader, Notices(), count_samples=how.count_samples)
            splitter = Splitter(reader, weigher, how.min_chunk_size or 1, how.cut, how.count_samples)
            self._loaders[self._loader] = weigher, splitter if self._splitting else None
        return self._loaders[self._loader]

    def _drop(self, whole: Chunk, reason: str) -> None:
        self._dropped += whole.samples
        self._dropped_in_a_row += 1
        opening = f"{self._limit.who} stops the run: a batch ran out of memory in `{self._name}`, and {reason}."
        if self._trainer.world_size > 1:
            raise RuntimeError(
                f"{opening} It can't be dropped on one rank, since the others would wait for its metrics. Use smaller "
                "batches there."
            ) from self._first_error
        if self._dropped_in_a_row >= self._limit.max_consecutive:
            raise RuntimeError(
                f"{opening} That makes `max_consecutive={self._limit.max_consecutive}` in a row. Use smaller batches."
            ) from self._first_error
        self._announce(whole, f"the batch was dropped because {reason}", dropped=True)

    def _announce(self, whole: Chunk, outcome: str, *, dropped: bool) -> None:
        self._events[dropped] += 1
        where = f"in `{self._name}` (batch {self._batch_index}) on rank {self._trainer.global_rank}"
        tensors = truncate_list(shapes(whole.data), 4) or "no tensors in the batch"
        announce(f"Out of memory {where}, with {tensors}: {outcome}.", self._events[dropped])


def _weights(results: Sequence[_Result], values: Sequence[object]) -> list[float]:
    """A value's own denominator in each chunk, if every chunk shows one, and otherwise the chunks' samples."""
    counts = [r.means.denominator_of(value) if r.means else None for r, value in zip(results, values, strict=True)]
    known = [count for count in counts if count is not None]
    return known if len(known) == len(results) else [result.chunk.samples for result in results]


def _whole_calls(results: Sequence[_Result]) -> list[LogCall]:
    samples = sum(result.chunk.samples for result in results)
    calls = []
    for name in dict.fromkeys(call.name for result in results for call in result.calls):
        alike = [[call for call in result.calls if call.name == name] for result in results]
        weights = _weights(results, [each[-1].value if each else None for each in alike])
        calls += merged_calls(alike, weights, None, samples)
    return calls


def _whole_output(results: Sequence[_Result]) -> object:
    outputs, sizes = [result.output for result in results], [result.chunk.samples for result in results]
    join = partial(merged, sizes=sizes, chunks=[result.chunk.data for result in results])
    dicts = [output for output in outputs if type(output) is dict]
    if len(dicts) < len(outputs) or any(each.keys() != dicts[0].keys() for each in dicts):
        return join(outputs, weights=_weights(results, outputs))
    columns = {key: [each[key] for each in dicts] for key in dicts[0]}
    return {
        key: join([{key: v} for v in values], weights=_weights(results, values))[key] for key, values in columns.items()
    }
