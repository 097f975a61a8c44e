"""Noticing that a DDP pass makes collectives of its own, without risk in the pass that first does so.

Under plain DDP, a rank recovers alone, and the ranks make no plan before a pass. So the first collective
inside a pass finds the ranks unprepared. It is issued only once all its members have reached it. From
the next batch on, the ranks run in lockstep.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from lightning_gradkit.distributed.collectives import POINT_TO_POINT, Call
from lightning_gradkit.distributed.exchange import cut
from lightning_gradkit.distributed.interception import interceptor
from lightning_gradkit.distributed.lockstep import StoppedError

_POLL_SECONDS = 0.001


class Handshake:
    """Watches the passes of plain DDP. It touches the store only after a collective or a failure.

    Args:
        store: A part of the job's store that no other run uses.
        timeout: How long a collective may wait for its members.

    Attributes:
        seen: Whether a pass on this rank has come to a collective.
    """

    def __init__(self, store: Store, timeout: timedelta) -> None:
        self._store, self._timeout = store, timeout
        self._batch = 0
        self._calls: Counter[str] = Counter()
        self._in_forward = self._is_watching = self.seen = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds one micro-batch. Every rank must call this."""
        self._batch += 1
        self._is_watching = True
        try:
            with interceptor.listening(self._on_collective, self._is_users_own):
                yield
        except Exception as error:
            # A rank that waited in `recv` learns only that its connection was closed.
            is_cut_off = isinstance(error, RuntimeError) and self.seen
            if is_cut_off and self._store.check(["unmatched"]) and self._any_has_left():
                raise _unmatched() from error
            with suppress(RuntimeError):  # the store may have gone with another rank
                self._store.set("left", str(self._batch))
            raise
        finally:
            self._is_watching = False

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Surrounds `training_step`, without what DDP does before and after it."""
        self._in_forward = True
        try:
            yield
        finally:
            self._in_forward = False

    def leave(self) -> None:
        """Tell the ranks that this one will not come to the collectives of this batch."""
        if self._is_watching:
            self._store.set("left", str(self._batch))
            if self._store.check(["unmatched"]):
                raise _unmatched()

    def _is_users_own(self) -> bool:
        """DDP reduces from hooks on the nodes that accumulate gradients, and from a callback after the last node."""
        if self._in_forward or torch._C._current_graph_task_id() == -1:
            return self._in_forward
        node = torch._C._current_autograd_node()
        return node is not None and not hasattr(node, "variable")

    def _on_collective(self, call: Call, issue: Callable[[], Any]) -> Any:
        self.seen = True
        if call.operator.name not in POINT_TO_POINT:
            if not self._all_arrive(call.group):
                raise StoppedError
            return issue()
        self._store.set("unmatched", "")
        if self._any_has_left():
            raise _unmatched()
        return issue()

    def _any_has_left(self) -> bool:
        return self._store.check(["left"]) and int(self._store.get("left")) == self._batch

    def _all_arrive(self, group: dist.ProcessGroup) -> bool:
        name = f"{group.group_name}/{dist.get_global_rank(group, 0)}"
        self._calls[name] += 1
        key = f"{self._batch}/{name}/{self._calls[name]}"
        verdict = f"{key}/verdict"
        # The first verdict holds for all members. A rank that has left may be retrying, and does not count.
        if self._any_has_left():
            return False
        if self._store.add(key, 1) == group.size():
            self._store.compare_set(verdict, "", "go")
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not self._store.check([verdict]):
            if self._any_has_left():
                self._store.compare_set(verdict, "", "stop")
            elif time.monotonic() > deadline:
                raise RuntimeError(f"After {self._timeout}, some ranks have not joined this one's collective.")
            time.sleep(_POLL_SECONDS)
        return self._store.get(verdict) == b"go"


def _unmatched() -> RuntimeError:
    cut(list(dist.distributed_c10d._world.pg_map))
    return RuntimeError(
        "A rank ran out of memory in a pass that calls `send` or `recv`, which no rank can stand in for, so the run "
        "can't go on. Use collectives, such as `all_gather`, or smaller batches."
    )
