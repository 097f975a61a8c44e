"""The order in which a whole batch would have logged what its chunks have.

Lightning pairs the ranks' synced values by that order alone. A chunk may lack a name, as that of a class without rows.
"""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from lightning_gradkit.trainer.deferred_logs import LogCall
from lightning_gradkit.utils.messages import Notices, truncate_list


class LogOrder:
    """Goes by the order within each chunk, then by that of the latest batch that ran whole, and last by name."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._notices = ranks, Notices()
        self._whole: list[str] = []

    def sorted(self, calls: list[LogCall], chunks: Sequence[Sequence[LogCall]]) -> list[LogCall]:
        """`calls` are merged from those of the `chunks`."""
        if self._ranks == 1:
            return calls
        orders = [list(dict.fromkeys(call.name for call in each if call.involves_other_ranks)) for each in chunks]
        if len(orders) == 1:
            self._whole = orders[0]
        if all(order == orders[0] for order in orders):
            return calls
        names = {name for order in orders for name in order}
        try:
            order, unsure = _joined([*orders, [name for name in self._whole if name in names]])
        except CycleError:
            order = unsure = sorted(names)
        if unsure:
            self._notices.warn_once(
                "order",
                f"The chunks of a split batch logged different names with `sync_dist`, and do not show in which order "
                f"the whole batch would have: {truncate_list(unsure, 4)}. They are taken in the order of their names. "
                "If the other ranks have another, the values are mixed up. Log every name in every step.",
            )
        return sorted(calls, key=lambda call: order.index(call.name) if call.name in names else -1)


def _joined(orders: list[list[str]]) -> tuple[list[str], list[str]]:
    """One order that agrees with all, and the names whose place they leave open."""
    sorter = TopologicalSorter({name: () for order in orders for name in order})
    for order in orders:
        for earlier, later in pairwise(order):
            sorter.add(later, earlier)
    sorter.prepare()
    found: list[str] = []
    ready: list[str] = []
    unsure: dict[str, None] = {}
    while ready := sorted([*ready, *sorter.get_ready()]):
        unsure |= dict.fromkeys(ready if len(ready) > 1 else ())
        found.append(ready.pop(0))
        sorter.done(found[-1])
    return found, list(unsure)
