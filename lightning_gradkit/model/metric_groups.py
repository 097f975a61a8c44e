"""A `MetricCollection` merges, for good, the metrics whose states are equal after its first update.

On a few rows or on NaN, those of different metrics are equal by chance.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torchmetrics import MetricCollection

from lightning_gradkit.model.buffers import all_modules
from lightning_gradkit.model.metric_search import Metrics

# These go back along with the metrics' states, or not at all.
GROUPING = frozenset({"_groups", "_groups_checked", "_state_is_copy"})


class Ungrouped:
    """A collection that has not had that update."""

    def __init__(self, collection: MetricCollection) -> None:
        self._collection = collection
        self._groups = {index: list(names) for index, names in collection._groups.items()}

    def restore(self, chosen: set[int]) -> None:
        """If all of its metrics are among those that have their own states back, by `id`."""
        if chosen.issuperset(map(id, self._collection.children())):
            groups = {index: list(names) for index, names in self._groups.items()}
            vars(self._collection).update(_groups=groups, _groups_checked=False, _state_is_copy=False)


@contextmanager
def without_grouping(model: nn.Module) -> Iterator[None]:
    found = Metrics.of(all_modules(model)).collections
    waiting = [each for each in found if each._enable_compute_groups is True and not each._groups_checked]
    for collection in waiting:
        collection._enable_compute_groups = False
    try:
        yield
    finally:
        for collection in waiting:
            collection._enable_compute_groups = True
            collection._init_compute_groups()  # `add_metrics` has left it none, if the step calls that
