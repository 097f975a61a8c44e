"""Finding a model's torchmetrics, also where they are no submodules."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from torch import nn
from torchmetrics import Metric, MetricCollection, MetricTracker

from lightning_gradkit.model.attributes import MOST_OBJECTS, TORCHS_OWN

# As in `self.metrics["train"]["head"]["accuracy"]`.
DEEPEST = 3
# A snapshot of metrics has the attributes of these, which must go back along with the states or not at all.
METRICS = (Metric, MetricCollection)


class Metrics(NamedTuple):
    """`are_loose` says that some lie in plain containers, which a hook may make anew."""

    single: list[Metric]
    collections: list[MetricCollection]
    are_loose: bool

    @classmethod
    def of(cls, modules: Sequence[nn.Module]) -> "Metrics":
        """Plain dicts and lists are searched in the first module only."""
        attributes = vars(modules[0]).items() if modules else ()
        held = (value for name, value in attributes if name not in TORCHS_OWN)
        loose = [each for value in held for holder in _holders_in(value) for each in holder.modules()]
        found = {id(each): each for each in (*modules, *loose)}.values()
        collections = [each for each in found if isinstance(each, MetricCollection)]
        return cls([each for each in found if isinstance(each, Metric)], collections, bool(loose))


def _holders_in(value: object) -> Iterator[nn.Module]:
    level = [value]
    for _ in range(DEEPEST):
        containers = (each for each in level if isinstance(each, (dict, list, tuple)))
        members = (member for each in containers for member in (each.values() if isinstance(each, dict) else each))
        if not (level := list(islice(members, MOST_OBJECTS))):
            return
        yield from (each for each in level if isinstance(each, (*METRICS, MetricTracker)))
