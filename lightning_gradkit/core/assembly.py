"""Choosing the accumulator and the runner for what the callbacks have asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.batches.layout import BatchReader
from lightning_gradkit.batches.splitting import Splitter
from lightning_gradkit.batches.weighing import Weigher
from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.attempts import Attempts
from lightning_gradkit.core.backend import Backend, Progress
from lightning_gradkit.core.drops import MemoryLimit
from lightning_gradkit.core.dry_runs import DryRuns, OnInexact
from lightning_gradkit.core.joint_attempts import JointAttempts
from lightning_gradkit.core.joint_retries import JointSkippingRunner, JointSplittingRunner
from lightning_gradkit.core.retries import SkippingRunner, SplittingRunner
from lightning_gradkit.core.runner import ChunkRunner, MicroBatchRunner, PlainRunner
from lightning_gradkit.core.schedule import ByBatches, BySize, Schedule, WindowPolicy
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.sync import GradSync
from lightning_gradkit.utils.patches import Patches


@dataclass(frozen=True)
class TargetSize:
    """A window of so many samples or tokens. `counting` gives the size of a batch."""

    size: int
    counting: Counting


@dataclass(frozen=True)
class Accumulation:
    """What `GradientAccumulation` asks for."""

    window: Schedule | TargetSize
    counting: Counting


@dataclass(frozen=True)
class Splitting:
    """What `OOMSplit` asks for."""

    min_chunk_size: int | None = None
    cut: Callable[[Any], Any] | None = None
    count_samples: Callable[[Any], int] | None = None
    on_inexact: OnInexact = OnInexact.WARN


@dataclass(frozen=True)
class Plan:
    """All that the callbacks ask of the engine itself, as opposed to the stages that they add."""

    accumulation: Accumulation | None = None
    recovery: MemoryLimit | None = None
    splitting: Splitting | None = None
    # Whether the user has told `OOMSplit` that the loss is a sum; None if they have said nothing.
    summed: bool | None = None
    # The windows of a run without `GradientAccumulation`.
    default_policy: type[WindowPolicy] = WindowPolicy
    is_guarded: bool = False
    # Whether a window may be run a second time, without its bad samples.
    reruns: bool = False
    # Ways to make a whole batch need less memory, tried before it is split. Each says whether it has changed anything.
    remedies: tuple[Callable[[], bool], ...] = ()

    @property
    def needs_window(self) -> bool:
        """Whether micro-batches have to be weighed, because their sizes differ or some may be dropped."""
        return self.accumulation is not None or self.recovery is not None or self.reruns

    @property
    def counting(self) -> Counting:
        if self.accumulation is not None:
            return self.accumulation.counting
        return Counting("batches", summed=bool(self.summed))


def make_weigher(plan: Plan, reader: BatchReader, stats: RunStats) -> Weigher:
    splitting = plan.splitting or Splitting()
    window = plan.accumulation.window if plan.accumulation else None
    return Weigher(
        plan.counting,
        reader,
        stats.notices,
        count_samples=splitting.count_samples,
        is_explicit=plan.accumulation is not None,
        detects_sums=plan.summed is None,
        accumulates=isinstance(window, TargetSize) or (window is not None and max(window.sizes.values()) > 1),
    )


def make_policy(
    plan: Plan, progress: Progress, reader: BatchReader, control: ControlGroup, copies: int = 1
) -> WindowPolicy:
    """`copies` is how many ranks work on each batch."""
    if plan.accumulation is None:
        return plan.default_policy(progress)
    window = plan.accumulation.window
    if isinstance(window, Schedule):
        return ByBatches(progress, window)
    return BySize(progress, window.size, lambda batch: window.counting.of_batch(batch, reader) or 0.0, control, copies)


def make_runner(
    plan: Plan,
    backend: Backend,
    accumulator: Accumulator,
    sync: GradSync,
    weigher: Weigher,
    reader: BatchReader,
    stats: RunStats,
    patches: Patches,
) -> MicroBatchRunner:
    if plan.recovery is None:
        return PlainRunner(_make_chunks(plan, backend, accumulator, sync), weigher, sync)
    attempts = make_attempts(plan, backend, accumulator, sync, patches)
    return recovering_runner(plan, backend, accumulator, sync, weigher, reader, stats, attempts)


def make_attempts(plan: Plan, backend: Backend, accumulator: Accumulator, sync: GradSync, patches: Patches) -> Attempts:
    chunks = _make_chunks(plan, backend, accumulator, sync)
    return Attempts(chunks, backend, accumulator, sync, patches, keeps_input=plan.splitting is not None)


def recovering_runner(
    plan: Plan,
    backend: Backend,
    accumulator: Accumulator,
    sync: GradSync,
    weigher: Weigher,
    reader: BatchReader,
    stats: RunStats,
    attempts: Attempts,
) -> MicroBatchRunner:
    """For ranks that can each recover alone."""
    chunks = _make_chunks(plan, backend, accumulator, sync)
    if plan.splitting is None:
        return SkippingRunner(chunks, attempts, weigher, sync)
    splitter = _make_splitter(plan.splitting, backend, weigher, reader)
    dry_runs = DryRuns(chunks, backend, splitter, stats, plan.splitting.on_inexact)
    return SplittingRunner(chunks, attempts, weigher, sync, accumulator, splitter, dry_runs, plan.remedies)


def make_joint_runner(
    plan: Plan,
    backend: Backend,
    attempts: JointAttempts,
    weigher: Weigher,
    reader: BatchReader,
    stats: RunStats,
    control: ControlGroup,
) -> MicroBatchRunner:
    """For ranks that wait for each other inside a pass."""
    if plan.splitting is None:
        return JointSkippingRunner(attempts, weigher)
    splitter = _make_splitter(plan.splitting, backend, weigher, reader)
    on_inexact = plan.splitting.on_inexact
    return JointSplittingRunner(attempts, weigher, splitter, control, stats.notices, on_inexact, plan.remedies)


def _make_chunks(plan: Plan, backend: Backend, accumulator: Accumulator, sync: GradSync) -> ChunkRunner:
    return ChunkRunner(backend, accumulator, sync, drops_stand_ins=plan.accumulation is not None or sync.world_size > 1)


def _make_splitter(splitting: Splitting, backend: Backend, weigher: Weigher, reader: BatchReader) -> Splitter:
    # BatchNorm1d raises an error on a single sample.
    least = 2 if any(isinstance(module, nn.BatchNorm1d) for module in backend.model.modules()) else 1
    return Splitter(reader, weigher, splitting.min_chunk_size or least, splitting.cut, splitting.count_samples)
