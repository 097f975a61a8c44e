"""Taking a window's passes out of torchmetrics, and leaving what hooks and validation have done to them meanwhile."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_gradkit.model.metric_states import MetricSnapshot, updates_of
from lightning_gradkit.ops.tensors import not_finite


class _Start(NamedTuple):
    """The latest state of a metric that holds nothing of the window."""

    metric: Metric
    snapshot: MetricSnapshot
    updates: int


class MetricUndo:
    """Follows one window at a time. Metrics go by their `id`, since their `==` builds another metric."""

    def __init__(self, take_snapshot: Callable[[], MetricSnapshot]) -> None:
        self._take_snapshot = take_snapshot
        self._starts: dict[int, _Start] = {}
        self._updates: dict[int, int] = {}
        self._updated_elsewhere: set[int] = set()
        self._restarts: dict[int, dict[int, _Start]] = {}  # by the batch that they came before
        self._put_off: dict[int, int] = {}  # with their counts of updates
        self._has_validated = False

    def catch_up(self) -> None:
        """Before a batch, undo what was put off, unless the metric has been reset or updated since."""
        waiting, self._put_off = self._put_off, {}
        if waiting:
            _restore(start for key, start in self._starts.items() if waiting.get(key) == updates_of(start.metric))

    def close(self, *, runs_again: bool) -> None:
        self._starts, self._updated_elsewhere, self._has_validated = {}, set(), False
        if not runs_again:
            self._restarts = {}

    def open(self, snapshot: MetricSnapshot) -> None:
        self._starts = {id(metric): _Start(metric, snapshot, updates_of(metric)) for metric in snapshot.metrics}

    def end_batch(self) -> None:
        self._updates = self._counts()

    def note_validation(self) -> None:
        self._has_validated = True

    def note_hooks(self, batch_index: int) -> None:
        """Before a batch in mid-window. A validation may end on the count that it began with, and yet leave a mark."""
        before, now = self._updates, self._counts()
        fresh = {key for key, count in now.items() if count < before[key]}
        if self._has_validated:
            fresh |= {key for key, start in self._starts.items() if start.updates == before[key]}
        self._has_validated = False
        self._updated_elsewhere |= {key for key, count in now.items() if count != before[key]}
        if fresh:
            snapshot = self._take_snapshot()
            self._restarts[batch_index] = {key: _Start(self._starts[key].metric, snapshot, now[key]) for key in fresh}
            self._starts |= self._restarts[batch_index]
            self._updated_elsewhere -= fresh

    def repeat_hooks(self, batch_index: int) -> None:
        """In place of `note_hooks`, when the window runs again without them."""
        starts = {key: start for key, start in self._restarts.get(batch_index, {}).items() if key in self._starts}
        _restore(starts.values())
        self._starts |= starts

    def restore(self, *, only_poisoned: bool, are_needed: bool) -> None:
        """A metric that would be empty waits for `catch_up` if it has lists, whose `compute` would raise.

        With `are_needed`, all such metrics wait.
        """
        kept = self._starts if only_poisoned else self._updated_elsewhere
        wanted = {key: start for key, start in self._starts.items() if key not in kept or _has_turned_bad(start)}
        emptied = {key: start.metric for key, start in wanted.items() if not start.updates}
        waiting = {key for key, metric in emptied.items() if updates_of(metric) and (are_needed or _has_lists(metric))}
        _restore(start for key, start in wanted.items() if key not in waiting)
        if waiting:  # the others too, since a collection forgets its groups only if all its metrics go back at once
            self._put_off |= {key: updates_of(metric) for key, metric in emptied.items()}

    def _counts(self) -> dict[int, int]:
        return {key: updates_of(start.metric) for key, start in self._starts.items()}


def _restore(starts: Iterable[_Start]) -> None:
    chosen: dict[MetricSnapshot, set[int]] = defaultdict(set)
    for start in starts:
        chosen[start.snapshot].add(id(start.metric))
    for snapshot, keys in chosen.items():
        snapshot.restore(keys)


def _has_turned_bad(start: _Start) -> bool:
    return updates_of(start.metric) != start.updates and _is_poisoned(start.metric)


def _has_lists(metric: Metric) -> bool:
    return any(isinstance(default, list) for default in metric._defaults.values())


def _is_poisoned(metric: Metric) -> bool:
    """A maximum starts from -inf."""
    pairs = ((getattr(metric, name), default) for name, default in metric._defaults.items())
    states = (state for state, default in pairs if not _is_at(state, default))
    tensors = (tensor for state in states for tensor in (state if isinstance(state, list) else [state]))
    return any(isinstance(t, Tensor) and t.layout is torch.strided and not_finite(t) for t in tensors)


def _is_at(state: object, default: object) -> bool:
    if not (isinstance(state, Tensor) and isinstance(default, Tensor) and state.layout is torch.strided):
        return False
    return torch.equal(state, default.to(state))
