"""Getting on with gloo's own threads on a busy machine. Only Linux shows them."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_THREADS = Path("/proc/self/task")
_NETWORK_THREAD = "gloo_tcp_loop"
_WORKER_THREAD = "pt_gloo_runloop"
_PAUSE, _MOST_PAUSES = 0.002, 1000


@contextmanager
def no_preemption() -> Iterator[None]:
    """Gloo groups made in the block get a network thread that waits its turn on a busy core.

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


def let_workers_finish() -> None:
    """A worker frees a collective's tensors after the caller has gone on. If Python is exiting by then, it aborts."""
    for _ in range(_MOST_PAUSES):
        time.sleep(_PAUSE)
        if not any(map(_is_busy_worker, _THREADS.glob("*"))):
            return


def _is_busy_worker(thread: Path) -> bool:
    with suppress(OSError):  # it has ended
        return f"({_WORKER_THREAD}) R " in (thread / "stat").read_text(errors="replace")
    return False
