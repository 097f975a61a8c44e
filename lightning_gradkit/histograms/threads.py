"""A few threads for host work that uses one core at a time and releases the GIL."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import TypeVar

import numpy as np
import torch

from lightning_gradkit.ops.tensors import CHUNK

# Each thread holds up to 3 MB.
MOST_THREADS = 4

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
        self._scratch += [np.empty(CHUNK, np.int64) for _ in range(len(self._scratch), threads)]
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
