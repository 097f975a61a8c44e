"""Copies of what torchmetrics have collected."""

from collections.abc import Callable, Sequence
from functools import cache
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric

from lightning_gradkit.model.attributes import AttributeSnapshot

# What `Metric.forward` sets, and sets back only if it comes through.
_BOOKKEEPING = (
    *("_update_count", "_computed", "_forward_cache"),
    *("_to_sync", "_should_unsync", "_enable_grad", "compute_on_cpu"),
)
_TOTALS = (Number, Tensor, np.ndarray, list, dict, type(None))


class ListCopies:
    """Copies of list states, in time that does not grow with an epoch's length.

    `metric(preds, target)` empties the metric's own list, so a length alone would not do.
    """

    def __init__(self) -> None:
        self._copies: dict[tuple[int, str], list[Any]] = {}

    def of(self, metric: Metric, name: str) -> list[Any]:
        """A list with the state's items. Later calls may add to it, and never change those."""
        live, copy = getattr(metric, name), self._copies.get((id(metric), name))
        if copy and len(copy) <= len(live) and live[0] is copy[0] and live[len(copy) - 1] is copy[-1]:
            copy += live[len(copy) :]
        else:
            copy = self._copies[id(metric), name] = list(live)
        return copy


class MetricSnapshot:
    """The metrics' states, and the totals that a wrapper or a user's own metric keeps without `add_state`."""

    def __init__(
        self, metrics: Sequence[Metric], copied: Callable[[list[Tensor]], list[Tensor]], lists: ListCopies
    ) -> None:
        states = [(metric, name, getattr(metric, name)) for metric in metrics for name in metric._defaults]
        self._lists = [(m, name, lists.of(m, name), len(value)) for m, name, value in states if isinstance(value, list)]
        self._slots = [(metric, name, value.device) for metric, name, value in states if not isinstance(value, list)]
        self._values = copied([value for _, _, value in states if not isinstance(value, list)])
        self._bookkeeping = [
            (metric, {name: vars(metric)[name] for name in _BOOKKEEPING if name in vars(metric)}) for metric in metrics
        ]
        self._totals = [_Totals(each) for each in metrics if _may_have_totals(each)]

    def restore(self, chosen: set[int]) -> None:
        """The metrics whose `id` is among those."""
        for totals in self._totals:
            if id(totals.metric) in chosen:
                totals.restore()
        for metric, name, items, length in self._lists:
            if id(metric) in chosen:
                setattr(metric, name, items[:length])
        for (metric, name, device), value in zip(self._slots, self._values, strict=True):
            if id(metric) in chosen:
                setattr(metric, name, value)  # first, which frees the memory that the copy needs
                setattr(metric, name, value.to(device, copy=True))
        for metric, bookkeeping in self._bookkeeping:
            if id(metric) in chosen:
                vars(metric).update(bookkeeping)


class _Totals:
    """A metric's own attributes that are no states."""

    def __init__(self, metric: Metric) -> None:
        self.metric, holder = metric, nn.Module()
        self._saved = {
            name: value
            for name, value in vars(metric).items()
            if isinstance(value, _TOTALS) and not (name in _common_names() or name in metric._defaults)
        }
        vars(holder).update(self._saved)
        self._contents = AttributeSnapshot([holder])

    def restore(self) -> None:
        self._contents.restore()
        attributes = vars(self.metric)
        attributes.update({name: value for name, value in self._saved.items() if name in attributes})


def _may_have_totals(metric: Metric) -> bool:
    return isinstance(metric, WrapperMetric) or not type(metric).__module__.startswith("torchmetrics.")


class _Bare(Metric):
    def update(self) -> None: ...

    def compute(self) -> None: ...


@cache
def _common_names() -> frozenset[str]:
    return frozenset(vars(_Bare()))
