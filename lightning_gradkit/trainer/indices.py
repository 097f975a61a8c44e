"""Which items of the user's dataset a training batch was made from."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_gradkit.utils.patches import Patches

# An index for each row, one for a batch that is a single item of the dataset, or None.
Indices = list[int] | int | None


class _Recording:
    """Stands in for the sampler of one loader's iterator, and keeps what it gave last, by position in the epoch."""

    def __init__(self, sampler: Any, most: int) -> None:
        self._sampler = sampler
        self.drawn: deque[tuple[int, object]] = deque(maxlen=most)

    def __iter__(self) -> Iterator[object]:
        self.drawn.clear()
        return map(self._note, enumerate(self._sampler))

    def __len__(self) -> int:
        return len(self._sampler)

    def _note(self, entry: tuple[int, object]) -> object:
        position, drawn = entry
        # A sampler may fill the same list again for its next batch.
        self.drawn.append((position, drawn.copy() if isinstance(drawn, list) else drawn))
        return drawn


class DatasetIndices:
    """Listens to the sampler, which runs in the main process whatever the number of workers.

    It must be built before Lightning sets up the data, since workers begin to draw at once.
    """

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer = trainer
        self._loader_patches = patches.enter_context(Patches())
        patches.wrap(trainer.strategy, "process_dataloader", self._process)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of its owner follows no loader."""
        return type(None), ()

    def latest(self) -> Indices:
        """Those of the batch that the loop has fetched last."""
        fetcher: Any = self._trainer.fit_loop._data_fetcher
        combined = getattr(fetcher.iterator, "_iterator", None)
        if combined is None or len(combined.iterables) != 1 or not combined.iterators:
            return None
        iterator = combined.iterators[0]
        recording = getattr(iterator, "_index_sampler", None)
        if not isinstance(recording, _Recording):
            return None
        position = iterator._num_yielded - 1 - len(getattr(fetcher, "batches", ()))
        return _plain(next((drawn for at, drawn in recording.drawn if at == position), None))

    def _process(self, original: Callable[[object], object], given: object) -> object:
        loader = original(given)
        if self._trainer.training and isinstance(loader, DataLoader) and _is_in_sampler_order(loader):
            self._loader_patches.close()  # which lets go of a loader that has been replaced
            self._loader_patches.wrap(loader, "_get_iterator", lambda make: _recorded_iterator(loader, make))
            if loader._iterator is not None:  # persistent workers, from before this run
                self._loader_patches.set(loader._iterator, "_index_sampler", _recording(loader))
        return loader


def _is_in_sampler_order(loader: DataLoader[Any]) -> bool:
    is_stock = type(loader).__iter__ is DataLoader.__iter__ and type(loader)._get_iterator is DataLoader._get_iterator
    return is_stock and not isinstance(loader.dataset, IterableDataset) and getattr(loader, "in_order", True)


def _recording(loader: DataLoader[Any]) -> _Recording:
    return _Recording(loader._index_sampler, (loader.prefetch_factor or 0) * loader.num_workers + 3)


def _recorded_iterator(loader: DataLoader[Any], make: Callable[[], object]) -> object:
    """The iterator keeps the stand-in, and the loader gets its own sampler back."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler, vars(loader)[name] = vars(loader)[name], _recording(loader)
    try:
        return make()
    finally:
        vars(loader)[name] = sampler


def _plain(drawn: Any) -> Indices:
    """None for keys that are not whole numbers."""
    drawn = drawn.tolist() if hasattr(drawn, "tolist") else drawn
    try:
        return list(map(operator.index, drawn)) if isinstance(drawn, Iterable) else operator.index(drawn)
    except TypeError:
        return None
