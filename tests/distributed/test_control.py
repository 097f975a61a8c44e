import os
import sys
from pathlib import Path

import pytest

from lightning_gradkit.distributed.control import ControlGroup
from tests.ranks import TIMEOUT, on_ranks

pytestmark = pytest.mark.integration
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has SCHED_BATCH")


def gloo_ranks(rank, size=2):
    return ControlGroup(size, rank).on_cpu(TIMEOUT, "A test")


def policies():
    return {
        int(thread.name): ((thread / "comm").read_text().strip(), os.sched_getscheduler(int(thread.name)))
        for thread in Path("/proc/self/task").iterdir()
    }


def test_every_rank_gets_every_ranks_numbers_and_text_in_order():
    texts = ["", "größer ", "x" * 100_000]

    def exchange(rank):
        ranks = gloo_ranks(rank, 3)
        return ranks.table([rank, 2**53 - rank, rank == 1, 1e-300]), ranks.texts(texts[rank]), ranks.texts("")

    numbers = [[rank, 2**53 - rank, rank == 1, 1e-300] for rank in range(3)]
    assert on_ranks(3, exchange) == [(numbers, texts, [""] * 3)] * 3


@linux_only
def test_only_the_network_thread_of_our_own_group_is_scheduled_differently():
    def changes(rank):
        before = policies()
        gloo_ranks(rank).table([rank])
        return [(thread in before, *now) for thread, now in policies().items() if now[1] != os.SCHED_OTHER]

    assert on_ranks(2, changes) == [[(False, "gloo_tcp_loop", os.SCHED_BATCH)]] * 2


@linux_only
def test_a_policy_that_the_job_was_given_stays(monkeypatch):
    def changed(rank):
        gloo_ranks(rank).table([rank])  # or one rank may leave before the other has connected
        return calls

    calls = []
    monkeypatch.setattr(os, "sched_getscheduler", lambda _: os.SCHED_FIFO)
    monkeypatch.setattr(os, "sched_setscheduler", lambda *call: calls.append(call[:2]))
    assert on_ranks(2, changed) == [[], []]


@linux_only
def test_the_ranks_connect_where_a_sandbox_forbids_scheduling(monkeypatch):
    def forbidden(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", forbidden)
    assert on_ranks(2, lambda rank: gloo_ranks(rank).table([rank])) == [[[0], [1]]] * 2
