"""Copies of what torchmetrics have collected."""

import math
from collections.abc import Callable
from functools import cache
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric

from lightning_gradkit.model.attributes import AttributeSnapshot
from lightning_gradkit.model.metric_groups import Ungrouped
from lightning_gradkit.model.metric_search import Metrics

# What `Metric.forward` sets, and sets back only if it comes through.
_BOOKKEEPING = (
    *("_update_count", "_computed", "_forward_cache"),
    *("_to_sync", "_should_unsync", "_enable_grad", "compute_on_cpu"),
)
_TOTALS = (Number, Tensor, np.ndarray, list, dict, type(None))
# A larger tensor or array among those is taken for a constant table.
MOST_VALUES = 1 << 20


class ListCopies:
    """Copies of list states, in time that does not grow with an epoch's length.

    `metric(preds, target)` empties the metric's own list, so a length alone would not do.
    """

    def __init__(self) -> None:
        self._copies: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def of(self, metric: Metric, name: str) -> list[Any]:
        """A list with the state's items. Later calls may add to it, and never change those."""
        live, copies = getattr(metric, name), self._copies.setdefault(metric, {})
        copy: list[Any] = copies.get(name, [])
        # Equal flags and small numbers are one object, so their identity shows nothing.
        if 0 < len(copy) <= len(live) and live[len(copy) - 1] is copy[-1] and not isinstance(copy[-1], (Number, str)):
            copy += live[len(copy) :]
        else:
            copy = copies[name] = list(live)
        return copy


class MetricSnapshot:
    """The metrics' states, and the totals that a wrapper or a user's own metric keeps without `add_state`."""

    def __init__(self, found: Metrics, copied: Callable[[list[Tensor]], list[Tensor]], lists: ListCopies) -> None:
        self.metrics = metrics = found.single
        states = [(metric, name, getattr(metric, name)) for metric in metrics for name in metric._defaults]
        self._lists = [(m, name, lists.of(m, name), len(value)) for m, name, value in states if isinstance(value, list)]
        self._slots = [(metric, name, value.device) for metric, name, value in states if not isinstance(value, list)]
        self._values = copied([value for _, _, value in states if not isinstance(value, list)])
        self._bookkeeping = [
            (metric, {name: vars(metric)[name] for name in _BOOKKEEPING if name in vars(metric)}) for metric in metrics
        ]
        self._totals = [_Totals(each) for each in metrics if _may_have_totals(each)]
        self._ungrouped = [Ungrouped(each) for each in found.collections if not each._groups_checked]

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
                with torch.inference_mode(False):  # training may write into what an evaluation has put back
                    setattr(metric, name, value.to(device, copy=True))
        for metric, bookkeeping in self._bookkeeping:
            if id(metric) in chosen:
                vars(metric).update(bookkeeping)
        for collection in self._ungrouped:
            collection.restore(chosen)


class _Totals:
    """A metric's own attributes that are no states."""

    def __init__(self, metric: Metric) -> None:
        self.metric, holder = metric, nn.Module()
        self._saved, self._parts = _totals_of(metric), len(metric._modules)
        sizes = {name: math.prod(v.shape) for name, v in self._saved.items() if _is_array(v)}
        vars(holder).update({name: value for name, value in self._saved.items() if sizes.get(name, 0) <= MOST_VALUES})
        self._contents = AttributeSnapshot([holder])

    def restore(self) -> None:
        self._contents.restore()
        attributes = vars(self.metric)
        # A submodule that it has built since stays, and so must what it has set along with that.
        has_grown = len(self.metric._modules) > self._parts
        for name, value in self._saved.items():
            if name in attributes and not (has_grown and value is None):
                attributes[name] = value


def updates_of(metric: Metric) -> int:
    """Since its `reset`. A wrapper leaves the count to the metrics in it, and `Running` has one of its own."""
    parts = (
        [each for each in metric.modules() if isinstance(each, Metric)]
        if isinstance(metric, WrapperMetric)
        else [metric]
    )
    return int(sum(each._update_count + vars(each).get("_num_vals_seen", 0) for each in parts))


def _totals_of(metric: Metric) -> dict[str, Any]:
    own = ((name, value) for name, value in vars(metric).items() if name not in _common_names())
    return {name: value for name, value in own if isinstance(value, _TOTALS) and name not in metric._defaults}


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, Tensor) and not value.is_nested)


def _may_have_totals(metric: Metric) -> bool:
    return isinstance(metric, WrapperMetric) or not type(metric).__module__.startswith("torchmetrics.")


class _Bare(Metric):
    def update(self) -> None: ...

    def compute(self) -> None: ...


@cache
def _common_names() -> frozenset[str]:
    return frozenset(vars(_Bare()))
