"""A few threads for host work that uses one core at a time and releases the GIL."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import TypeVar

import numpy as np
import torch

MOST_THREADS = 4
# The values that a thread works on at a time. Their fp32 indices take 1 MB of its scratch, or 4 MB as `intp`.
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

    def share(self, work: Callable[[Iterable[Item], np.ndarray], Result], items: Sequence[Item]) -> list[Result]:
        """Run `work(items, scratch)` in each thread, this one included. Whichever is free takes the next item."""
        threads = max(1, min(torch.get_num_threads(), MOST_THREADS, len(items) // 2))
        self._scratch += [np.empty(PACK, np.int64) for _ in range(len(self._scratch), threads)]
        waiting: SimpleQueue[Item] = SimpleQueue()
        for item in items:
            waiting.put(item)
        others = [self._pool.submit(work, _drain(waiting), scratch) for scratch in self._scratch[1:threads]]
        return [work(_drain(waiting), self._scratch[0]), *(other.result() for other in others)]


def _drain(waiting: SimpleQueue[Item]) -> Iterator[Item]:
    try:
        while True:
            yield waiting.get_nowait()
    except Empty:
        return
