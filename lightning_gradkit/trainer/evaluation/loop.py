"""Protecting the steps of one of a Trainer's validation, test and predict loops."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import default_collate

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.batches.layout import BatchReader
from lightning_gradkit.batches.splitting import CannotSplitError, Splitter
from lightning_gradkit.batches.trees import shapes
from lightning_gradkit.batches.weighing import Chunk, Weigher
from lightning_gradkit.core.assembly import Splitting
from lightning_gradkit.core.drops import MemoryLimit
from lightning_gradkit.distributed.collectives import why_no_stand_ins
from lightning_gradkit.ops.room import Room
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.data import batch_size
from lightning_gradkit.trainer.deferred_logs import DeferredLogs, LogCall
from lightning_gradkit.trainer.evaluation.alone import LoneRunner
from lightning_gradkit.trainer.evaluation.attempts import Attempts, Runner
from lightning_gradkit.trainer.evaluation.joint import JointRunner, Place
from lightning_gradkit.trainer.evaluation.results import Result, Whole
from lightning_gradkit.trainer.internals import keeping_forward
from lightning_gradkit.trainer.log_order import LogOrder
from lightning_gradkit.trainer.recovery import make_lockstep, make_rollback
from lightning_gradkit.trainer.wiring import gloo_ranks
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import Notices, announce, log, truncate_list, warn
from lightning_gradkit.utils.patches import Patches


def can_protect(trainer: Trainer, step_name: str) -> bool:
    strategy = trainer.strategy
    if is_param_in_hook_signature(getattr(trainer.lightning_module, step_name), "dataloader_iter", explicit=True):
        return False
    if strategies.is_sharded(strategy):
        return strategies.why_unrecoverable(trainer) is None
    return not is_a(strategy, "DeepSpeedStrategy") and (trainer.world_size == 1 or is_a(strategy, "DDPStrategy"))


class Evaluation:
    """Protects the steps of one evaluation loop, until `patches` closes.

    Args:
        trainer: A Trainer whose validation, test or predict loop is starting.
        step_name: "validation_step", "test_step" or "predict_step".
        limit: How many batches in a row may be dropped.
        splitting: How to cut a batch; None to drop it.
        events: The events of earlier loops, by whether they were drops. They thin out the warnings.
        room: For this loop's copies.
        patches: Where the wrappers are registered.
    """

    def __init__(
        self,
        trainer: Trainer,
        step_name: str,
        limit: MemoryLimit,
        splitting: Splitting | None,
        events: Counter[bool],
        room: Room,
        patches: Patches,
    ) -> None:
        self._trainer, self._module, self._loop = trainer, trainer.lightning_module, trainer._active_loop
        self._name, self._limit, self._splitting, self._events = step_name, limit, splitting, events
        self._logs, self._log_order, self._notices = DeferredLogs(), LogOrder(trainer.world_size), Notices()
        self._attempts = Attempts(self._module, self._logs, room)
        self._loaders: dict[int, tuple[Weigher, Splitter | None]] = {}
        self._loader = self._batch_index = self._dropped_in_a_row = 0
        self._dropped = Counter[str]()
        is_sharded, device = strategies.is_sharded(trainer.strategy), trainer.strategy.root_device
        self._runner: Runner = LoneRunner(self._attempts, device, trainer.world_size)
        # DDP's ranks can each split alone, but would wait for the metrics of a batch that only one has dropped.
        if is_sharded or (trainer.world_size > 1 and splitting is None and not why_no_stand_ins(device)):
            self._runner = self._joint_runner(patches)
        patches.wrap(trainer.strategy, step_name, self._around_strategy if is_sharded else self._inside_strategy)
        if trainer._results is not None:
            patches.wrap(trainer._results, "log", self._logs.intercept)

    def begin_batch(self, batch_index: int, loader: int) -> None:
        self._batch_index, self._loader = batch_index, loader

    def end(self) -> None:
        if self._dropped:
            where = f" on rank {self._trainer.global_rank}" if self._trainer.world_size > 1 else ""
            amount = " and ".join(f"{count} {unit}" for unit, count in self._dropped.items())
            warn(
                f"{self._limit.who} dropped {amount}{where} in `{self._name}` for lack of memory. This "
                "loop's metrics and predictions cover only the others. Use smaller batches there."
            )

    def _joint_runner(self, patches: Patches) -> JointRunner:
        trainer, strategy = self._trainer, self._trainer.strategy
        ranks = gloo_ranks(trainer, self._limit.who)
        lockstep, rollback = make_lockstep(strategy, ranks, patches), make_rollback(strategy, list)
        runner = JointRunner(self._module, self._attempts, ranks, lockstep, rollback, strategy.root_device)

        def meet_first(place: Place, original: Callable[[], object]) -> object:
            runner.meet(place)
            return original()

        # Ranks wait for each other's metrics in both.
        patches.wrap(self._loop, "on_run_end", partial(meet_first, Place.END_OF_LOOP))
        if self._name != "predict_step":
            patches.wrap(self._loop, "_store_dataloader_outputs", partial(meet_first, Place.END_OF_LOADER))
        return runner

    def _around_strategy(self, original: Callable[..., object], *args: object) -> object:
        """A sharded model gathers its parameters in the strategy's wrapper, so each attempt goes through that."""

        def step(*arguments: object) -> object:
            with keeping_forward(self._module):
                return original(*arguments)

        return self._step(step, *args)

    def _inside_strategy(self, original: Callable[..., object], *args: object) -> object:
        """DDP shares its buffers in its wrapper, which must happen once."""
        # Only for the call, since Lightning reads the method's signature before it.
        with Patches() as patches:
            patches.wrap(self._module, self._name, self._step)
            return original(*args)

    def _step(self, original: Callable[..., object], batch: object, *rest: object) -> object:
        weigher, splitter = self._tools()
        self._attempts.begin_batch()
        whole, before = weigher.whole(batch), self._attempts.snapshot()
        if splitter is not None:
            splitter.begin_batch()
        try:
            results = self._runner.run(lambda data: original(data, *rest), whole, splitter)
        except CannotSplitError as obstacle:
            before.state.restore()  # some chunks may have come through
            self._drop(whole, str(obstacle))
            return None
        except Exception:
            if self._attempts.has_split:
                log.warning(
                    f"The error below came after OOMSplit had cut a batch of {whole.samples} in `{self._name}`. If the "
                    "step needs a whole batch, as with a state for each row, use smaller batches there."
                )
            raise
        self._dropped_in_a_row = 0
        if splitter is not None and self._runner.error is not None:
            splitter.note_recovery()
            self._announce(whole, f"the batch ran in {len(results)} chunks", dropped=False)
        output, calls = (results[0].output, results[0].calls) if len(results) == 1 else self._merged(results, batch)
        self._logs.release(self._log_order.sorted(calls, [result.calls for result in results]), local_only=False)
        return output

    def _merged(self, results: list[Result], batch: object) -> tuple[object, list[LogCall]]:
        whole, opening = Whole(results), f"After a split in `{self._name}`,"
        merged = whole.output(is_prediction=self._name == "predict_step"), whole.calls()
        try:
            if self._splitting and self._splitting.cut is None:  # a user's own may put the rows in any order
                whole.write_into(batch)
        except Exception as error:  # it takes memory, and the hooks seldom need it
            self._notices.warn_once(
                "unwritten",
                f"{opening} what the step has stored in its batch could not be put together: {error!r}. If a hook "
                "reads it from the batch, return it and read it from the outputs.",
            )
        for guess, names in whole.guesses.items():
            listed = truncate_list([f"`{name}`" if name else "the output" for name in names], 4)
            self._notices.warn_once(guess.name, f"{opening} {'each of ' * (len(names) > 1)}{listed} {guess.value}.")
        if overwritten := self._attempts.overwritten([result.chunk.samples for result in results]):
            self._notices.warn_once(
                "overwritten",
                f"{opening} `self.{overwritten[0]}` has only one chunk's rows, since each chunk stored its own in the "
                "same place. If they are read after the step, append them to a list or return them.",
            )
        return merged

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
        is_counted = self._tools()[0].can_count(whole.data)
        self._dropped.update({"samples": whole.samples} if is_counted else {"batches of unknown size": 1})
        self._dropped_in_a_row += 1
        opening = f"{self._limit.who} stops the run: a batch ran out of memory in `{self._name}`, and {reason}."
        if not self._runner.may_drop:
            raise RuntimeError(
                f"{opening} It can't be dropped on one rank, since the others would wait for its metrics. Use smaller "
                "batches there."
            ) from self._runner.error
        if self._dropped_in_a_row >= self._limit.max_consecutive:
            raise RuntimeError(
                f"{opening} That makes `max_consecutive={self._limit.max_consecutive}` in a row. Use smaller batches."
            ) from self._runner.error
        if self._runner.error is not None:
            where = " on all ranks" if self._trainer.world_size > 1 else ""
            self._announce(whole, f"the batch was dropped{where} because {reason}", dropped=True)

    def _announce(self, whole: Chunk, outcome: str, *, dropped: bool) -> None:
        self._events[dropped] += 1
        where = f"in `{self._name}` (batch {self._batch_index}) on rank {self._trainer.global_rank}"
        tensors = truncate_list(shapes(whole.data), 4) or "no tensors in the batch"
        message = f"Out of memory {where}, with {tensors}: {outcome}."
        announce(message, self._events[dropped])
        if names := [f"`self.{name}`" for name in self._attempts.leftovers]:
            self._notices.warn_once(
                "leftovers",
                f"An attempt at `{self._name}` that ran out of memory had changed {truncate_list(names, 4)}. If "
                "the step reads that before it sets it, or adds to it, the results are wrong: change it at the end of "
                "the step, or put it back in a `finally` block.",
            )
