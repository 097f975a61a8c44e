"""Keeping the network thread of a gloo group from interrupting a thread that it then has to wait for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_THREADS = Path("/proc/self/task")
_NETWORK_THREAD = "gloo_tcp_loop"


@contextmanager
def no_preemption() -> Iterator[None]:
    """Gloo groups made in the block get a network thread that waits its turn on a busy core. Only Linux has that.

    The thread spins while a connection is locked. A reply often wakes it on the core of the sender, who still holds
    that lock, and then both lose a time slice of about 3 ms. `SCHED_BATCH` keeps its share of the CPU as it is.
    """
    earlier = set(_THREADS.glob("*"))
    yield
    for thread in set(_THREADS.glob("*")) - earlier:
        with suppress(OSError):  # it has ended, or a sandbox forbids the call
            name, number = (thread / "comm").read_text(errors="replace").strip(), int(thread.name)
            if name == _NETWORK_THREAD and os.sched_getscheduler(number) == os.SCHED_OTHER:
                os.sched_setscheduler(number, os.SCHED_BATCH, os.sched_param(0))
