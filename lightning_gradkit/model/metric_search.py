"""Finding a model's torchmetrics, also where they are no submodules."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from torch import nn
from torchmetrics import Metric, MetricCollection, MetricTracker

from lightning_gradkit.model.attributes import MOST_OBJECTS, TORCHS_OWN

# As in `self.metrics["train"]["head"]["accuracy"]`.
DEEPEST = 3


class Metrics(NamedTuple):
    """`loose` has those that lie in the first module's plain dicts and lists, with their submodules."""

    single: list[Metric]
    collections: list[MetricCollection]
    loose: list[nn.Module]

    @classmethod
    def of(cls, modules: Sequence[nn.Module]) -> "Metrics":
        loose = _loose_in(modules[0])
        found = {id(each): each for each in (*modules, *loose)}.values()
        collections = [each for each in found if isinstance(each, MetricCollection)]
        return cls([each for each in found if isinstance(each, Metric)], collections, loose)

    def are_replaced(self, model: nn.Module) -> bool:
        """As by a hook that makes them anew for each epoch, or increments a tracker."""
        return list(map(id, self.loose)) != list(map(id, _loose_in(model)))


def _loose_in(model: nn.Module) -> list[nn.Module]:
    values = (value for name, value in vars(model).items() if name not in TORCHS_OWN)
    return [each for value in values for holder in _holders_in(value) for each in holder.modules()]


def _holders_in(value: object) -> Iterator[nn.Module]:
    level = [value]
    for _ in range(DEEPEST):
        containers = (each for each in level if isinstance(each, (dict, list, tuple)))
        members = (member for each in containers for member in (each.values() if isinstance(each, dict) else each))
        if not (level := list(islice(members, MOST_OBJECTS))):
            return
        yield from (each for each in level if isinstance(each, (Metric, MetricCollection, MetricTracker)))
