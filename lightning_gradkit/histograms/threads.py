"""A few threads for host work that uses one core at a time and releases the GIL."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from queue import Empty, SimpleQueue
from typing import TypeVar

import numpy as np
import torch

MOST_THREADS = 4
# The values that a thread works on at a time. Their indices take 1 MB of its scratch, or 2 MB for fp64.
PACK = 1 << 19

Item = TypeVar("Item")
Result = TypeVar("Result")


class ThreadPool:
    """Threads and their scratch memory, shared by the jobs of one `with` block. Neither costs anything until used."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(MOST_THREADS - 1)
        self._scratch: list[np.ndarray] = []

    def __enter__(self) -> "ThreadPool":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def share(
        self, work: Callable[[Iterable[Item], np.ndarray], Result], items: Sequence[Item], values: int
    ) -> list[Result]:
        """Run `work(items, scratch)` in each thread, this one included. Whichever is free takes the next item.

        `values` is the size of the job. A thread takes longer to start than less than a pack takes to count.
        """
        threads = max(1, min(torch.get_num_threads(), MOST_THREADS, len(items) // 2, values // PACK))
        self._scratch += [np.empty(PACK, np.int32) for _ in range(len(self._scratch), threads)]
        waiting: SimpleQueue[Item] = SimpleQueue()
        for item in items:
            waiting.put(item)
        others = [self._pool.submit(_alone, work, _drain(waiting), scratch) for scratch in self._scratch[1:threads]]
        return [_alone(work, _drain(waiting), self._scratch[0]), *(other.result() for other in others)]


def _alone(work: Callable[..., Result], *arguments: object) -> Result:
    """Run `work` with torch's operators kept to this thread, or each of our threads would start a team of its own.

    OpenMP holds that number for each thread. `torch.set_num_threads` would change the whole process.
    """
    if (openmp := _openmp()) is None:
        return work(*arguments)
    torch.get_num_threads()  # torch sets a thread's number at its first call
    before = openmp.omp_get_max_threads()
    openmp.omp_set_num_threads(1)
    try:
        return work(*arguments)
    finally:
        openmp.omp_set_num_threads(before)


@cache
def _openmp() -> ctypes.CDLL | None:
    """torch's own library, where its OpenMP runtime can be reached through it. On Windows it can't."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "omp_set_num_threads") else None


def _drain(waiting: SimpleQueue[Item]) -> Iterator[Item]:
    try:
        while True:
            yield waiting.get_nowait()
    except Empty:
        return
