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
    """`loose` has those that lie in plain dicts and lists, by the attribute of the first module that holds them."""

    single: list[Metric]
    collections: list[MetricCollection]
    loose: dict[str, list[nn.Module]]

    @classmethod
    def of(cls, modules: Sequence[nn.Module]) -> "Metrics":
        attributes = vars(modules[0]).items()
        loose = {name: held for name, value in attributes if name not in TORCHS_OWN and (held := [*_holders_in(value)])}
        inner = (each for held in loose.values() for holder in held for each in holder.modules())
        found = {id(each): each for each in (*modules, *inner)}.values()
        collections = [each for each in found if isinstance(each, MetricCollection)]
        return cls([each for each in found if isinstance(each, Metric)], collections, loose)

    def are_replaced(self, model: nn.Module) -> bool:
        """As by a hook that makes them anew for each epoch."""
        pairs = ((held, _holders_in(vars(model).get(name))) for name, held in self.loose.items())
        return any(list(map(id, held)) != list(map(id, present)) for held, present in pairs)


def _holders_in(value: object) -> Iterator[nn.Module]:
    level = [value]
    for _ in range(DEEPEST):
        containers = (each for each in level if isinstance(each, (dict, list, tuple)))
        members = (member for each in containers for member in (each.values() if isinstance(each, dict) else each))
        if not (level := list(islice(members, MOST_OBJECTS))):
            return
        yield from (each for each in level if isinstance(each, (Metric, MetricCollection, MetricTracker)))
