"""Running a pass in which ranks wait for each other, so that all ranks finish it or all abandon it.

1. Each rank enters every collective in its journal before it issues it.
2. A rank that fails stops all ranks. Their next collective raises an exception and is not issued.
3. Each rank issues, with zeros, the collectives that a peer has issued and it has not. That frees the peers.
4. All ranks agree on what happened. Zeros may have reached any of them, so none may keep anything of the pass.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_gradkit.distributed.collectives import Call, Collective, stand_in, why_no_stand_ins
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.exchange import cut
from lightning_gradkit.distributed.interception import interceptor
from lightning_gradkit.distributed.journal import Journal
from lightning_gradkit.distributed.stores import RankStores
from lightning_gradkit.distributed.sync import RankStatus
from lightning_gradkit.ops.memory import emptied, is_out_of_memory, release_memory, synchronize
from lightning_gradkit.utils.patches import Patches

T = TypeVar("T")

PATIENCE = timedelta(minutes=5)
PARTED = "the ranks' chunks use different layers, as routed rows do, which FSDP can't run"
_NO_STATUS = RankStatus()


class Outcome(IntEnum):
    """How a pass ended on one rank."""

    FINISHED = 0
    STOPPED = 1
    WITHDREW = 2
    OUT_OF_MEMORY = 3
    ERROR = 4


class StoppedError(MemoryError):
    """Raised in place of a collective, once another rank has failed.

    It is a `MemoryError`, so that whatever tidies up after a lack of memory does so on this rank too.
    """


class WithdrawalError(Exception):
    """A rank raises this when it has nothing to run the pass on."""


@dataclass
class Abandoned:
    """A pass that all ranks gave up.

    Attributes:
        outcomes: How it ended on each rank.
        own: How it ended on this one.
        error: What ended it here.
        fault: The first error, on any rank, that was not a lack of memory: its rank, type and message.
    """

    outcomes: list[Outcome]
    own: Outcome
    error: Exception
    fault: tuple[int, str] | None

    def ranks(self, outcome: Outcome) -> list[int]:
        return [rank for rank, each in enumerate(self.outcomes) if each is outcome]

    def raise_fault(self) -> None:
        """End the run, if there is a fault. A rank that has the same kind of error raises its own."""
        if self.fault is None:
            return
        rank, cause = self.fault
        if self.own is Outcome.ERROR or cause.partition(":")[0] == type(self.error).__name__:
            raise self.error
        raise RuntimeError(f"The run ends because rank {rank} raised {cause}.")


class Lockstep:
    """Every rank must build this, and make the same calls to `run` and `between_sections`.

    Args:
        ranks: The ranks, on a gloo group.
        device: Where this rank computes.
        patches: Closing it closes this rank's store and removes the kernels.
        patience: How long after a failure the ranks may take to agree, before the run ends on all of them.

    Attributes:
        statuses: After a pass that came through, what each rank's `status_of` made of it.
        small_collectives: How many this rank has issued on so few values that they may be counts.
    """

    def __init__(
        self, ranks: ControlGroup, device: torch.device, patches: Patches, patience: timedelta = PATIENCE
    ) -> None:
        if reason := why_no_stand_ins(device):
            raise ValueError(f"This run can't recover from a lack of memory: {reason}, or remove OOMSplit and OOMSkip.")
        self._ranks, self._device, self._patience = ranks, device, patience
        self._stores = RankStores(ranks.rank, ranks.texts)
        patches.callback(self._stores.close)
        patches.enter_context(interceptor.installed())
        self._journal = Journal(ranks.rank, self._stores)
        self._issued: Counter[str] = Counter()
        self._outcomes: list[Outcome] | None = None
        self._unprotected: BaseException | None = None
        self._in_section = False
        self.statuses: list[RankStatus] = []
        self.small_collectives = 0

    @property
    def stopped(self) -> bool:
        """Whether some rank has failed in the running section."""
        return self._in_section and self._journal.stopped

    def run(self, work: Callable[[], T], status_of: Callable[[T], RankStatus] = lambda _: _NO_STATUS) -> T | Abandoned:
        """The result of `work`, if it came through on all ranks.

        What `work` allocates must be reachable from its own frames alone, so that a failure frees it.
        """
        self._outcomes = self._unprotected = None
        try:
            return self._whole(work, status_of)
        except Exception as caught:
            if caught is self._unprotected:
                raise
            error = caught
        outcome = self._classify(error)
        if outcome is not Outcome.ERROR:
            emptied(error)
        try:
            outcomes = self._outcomes or self._recover(outcome, error)
        except Exception as obstacle:
            raise self._end_run(obstacle) from (None if isinstance(error, StoppedError) else error)
        self._next_section(after_stop=True)
        synchronize(self._device)
        fault = None
        if Outcome.ERROR in outcomes:
            rank = outcomes.index(Outcome.ERROR)
            fault = rank, self._ranks.texts(_summary(error))[rank]
        return Abandoned(outcomes, outcome, error, fault)

    @contextmanager
    def between_sections(self) -> Iterator[None]:
        """Inside `work`, enter the block only if all ranks have come this far. A failure in it is not recovered."""
        if not self._in_section:
            yield
            return
        self._end_section()
        with self._listening(in_section=False):
            try:
                yield
            except Exception as error:
                self._unprotected = error
                raise

    def meet_at(self, place: int) -> None:
        """Inside `work`, wait for all ranks. If one is at another place, or at the end, all raise `PARTED`."""
        if self._in_section:
            self._end_section(place=place)

    @contextmanager
    def _listening(self, *, in_section: bool) -> Iterator[None]:
        self._in_section = in_section
        try:
            with interceptor.listening(self._on_collective if in_section else None):
                yield
        finally:
            self._in_section = not in_section

    def _whole(self, work: Callable[[], T], status_of: Callable[[T], RankStatus]) -> T:
        with self._listening(in_section=True):
            result = work()
        self._end_section(status_of(result))
        return result

    def _on_collective(self, call: Call, issue: Callable[[], Any]) -> Any:
        collective = self._journal.record(call)
        if collective is None:
            raise StoppedError
        result = issue()
        self._issued[collective.group] += 1
        self.small_collectives += collective.may_share_a_count
        return result

    def _end_section(self, status: RankStatus = _NO_STATUS, place: int = 0) -> None:
        if self._journal.stopped:
            raise StoppedError
        outcomes, places = self._agree(Outcome.FINISHED, status, place)
        if any(outcomes):
            self._outcomes = outcomes
            raise StoppedError
        self._next_section(after_stop=False)
        if len(places) > 1:
            raise RuntimeError(PARTED)

    def _next_section(self, *, after_stop: bool) -> None:
        self._issued.clear()
        self._journal.next_section(after_stop=after_stop)

    def _agree(
        self, outcome: Outcome, status: RankStatus = _NO_STATUS, place: int = 0
    ) -> tuple[list[Outcome], set[float]]:
        """Every row has a status, since a rank that has failed can't know which section its peers are ending."""
        rows = self._ranks.table([outcome, place, *status])
        self.statuses = [RankStatus(*row[2:]) for row in rows]
        return [Outcome(int(row[0])) for row in rows], {row[1] for row in rows}

    def _classify(self, error: Exception) -> Outcome:
        if isinstance(error, WithdrawalError):
            return Outcome.WITHDREW
        if is_out_of_memory(error) and not isinstance(error, StoppedError):
            return Outcome.OUT_OF_MEMORY
        # Zeros can cause any error on a stopped rank. A real one comes back in the retry.
        return Outcome.STOPPED if self._journal.stopped else Outcome.ERROR

    def _recover(self, outcome: Outcome, error: Exception) -> list[Outcome]:
        late = f"the ranks did not come together within {self._patience.total_seconds():.0f} seconds"
        timer = threading.Timer(self._patience.total_seconds(), self._release_all, [late])
        timer.daemon = True
        timer.start()
        try:
            if self._stores.own.check(["fatal"]):
                raise StoppedError
            if outcome is not Outcome.STOPPED:
                self._journal.stop_all(f"Rank {self._ranks.rank} raised {_summary(error)}")
            plan = self._journal.plan(self._patience)
            if plan.obstacle:
                raise _ObstacleError(plan.obstacle)
            for index, issued in plan.pending:
                name = next(iter(issued.values())).group
                if index >= self._issued[name]:
                    self._stand_in(issued, self._journal.group(name))
            synchronize(self._device)  # NCCL's `wait` does not hold the host, so the timer would miss a stuck one
            return self._agree(outcome)[0]
        finally:
            timer.cancel()
            timer.join()

    def _stand_in(self, issued: dict[int, Collective], group: dist.ProcessGroup) -> None:
        try:
            work = stand_in(issued, group, self._device)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            emptied(error)
            release_memory(self._device, thorough=True)
            work = stand_in(issued, group, self._device)
        work.wait()

    def _end_run(self, obstacle: Exception) -> RuntimeError:
        self._release_all(str(obstacle) if isinstance(obstacle, _ObstacleError) else _summary(obstacle))
        cause = self._journal.cause or "A rank failed"
        return RuntimeError(f"{cause}. The run can't go on, because {self._stores.own.get('fatal').decode()}.")

    def _release_all(self, obstacle: str) -> None:
        """Tell all ranks why the run ends, then make every collective that waits for this rank fail."""
        if not self._stores.own.check(["fatal"]):
            for rank in sorted(range(self._ranks.size), key=lambda rank: rank != self._ranks.rank):
                with suppress(OSError, RuntimeError):  # That rank may be gone.
                    self._stores.of(rank).compare_set("fatal", "", obstacle)
        cut({dist.distributed_c10d._get_default_group(), self._ranks.group, *self._journal.groups})


class _ObstacleError(Exception):
    pass


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:500]}".rstrip(".: ")
