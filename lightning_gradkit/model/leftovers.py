"""What a `training_step` that an error cut short leaves in a model, and would have tidied up itself."""

from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric, MetricCollection

from lightning_gradkit.model.attributes import MOST_SEARCHED, TORCHS_OWN, is_total
from lightning_gradkit.model.feature_lists import FeatureLists
from lightning_gradkit.ops.foreach import clone_all
from lightning_gradkit.ops.graph import has_graph

_Holder = dict[Any, Any]
_SEQUENCES = (list, tuple, deque)
_PLAIN = (int, float, str, Enum, type(None))


class Doubt(NamedTuple):
    """A pass turned something off and changed an attribute, so it may have meant that to last."""

    attribute: str
    is_left_off: bool


class Places:
    """Where to look in a model.

    Attributes:
        modules: All its modules.
        tables: The tables of those that have parameters.
        custom: The modules that are not torch's own, nor metrics.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.tables = [module._parameters for module in modules if len(module._parameters)]
        self.custom = [
            module
            for module in modules
            if not (type(module).__module__.startswith("torch.nn.") or isinstance(module, (Metric, MetricCollection)))
        ]


class Leftovers:
    """Made before a pass. It holds no tensor of the model's but parameters, and is cheap enough for every pass.

    Counters and flags stay as the pass leaves them, since they may record something that it did once and for all.
    For that reason, what it has unfrozen stays so, and if it has set a flag, so does what it has frozen.
    """

    def __init__(self, places: Places) -> None:
        self._places, self._first_new_hook = places, RemovableHandle.next_id
        self._training = list(filter(attrgetter("training"), places.modules))
        self._trainable = [p for table in places.tables for p in table.values() if p is not None and p.requires_grad]
        self._holders: list[tuple[_Holder, _Holder]] = []
        self._features = [FeatureLists(module) for module in places.custom if self._note(vars(module), TORCHS_OWN)]
        scalars = [(starts, key) for _, starts in self._holders for key in starts if type(starts[key]) is Tensor]
        for (starts, key), copy in zip(scalars, clone_all([starts[key] for starts, key in scalars]), strict=True):
            starts[key] = copy

    def clear(self) -> Doubt | None:
        """Turn on again what the pass turned off, and take back the auxiliary losses that it collected."""
        flags, counters = self._changed(_is_flag), self._changed(lambda _, value: type(value) is int)
        is_all_on = all(each.training for each in self._training) and all(p.requires_grad for p in self._trainable)
        if not flags:
            self._switch_on()
            for lists in self._features:
                lists.empty()
        for holder, starts in self._holders:
            for key, value in list(holder.items()):
                if key not in TORCHS_OWN and _has_graph(value):
                    _take_back(holder, key, starts)
        names = flags or counters
        return Doubt(names[0], is_left_off=bool(flags)) if names and not is_all_on else None

    def newly_hooked(self) -> nn.Module | None:
        """A module on which the pass has put a forward hook, unless a flag or a kept handle says that it is to last."""
        kept = {each.id for holder, _ in self._holders for each in holder.values() if type(each) is RemovableHandle}
        hooked = (
            module
            for module in self._places.modules
            if max({*module._forward_hooks, *module._forward_pre_hooks} - kept, default=-1) >= self._first_new_hook
        )
        return None if self._changed(_is_flag) else next(hooked, None)

    def lowered(self, settings: Mapping[str, int]) -> str | None:
        """One of these attributes of the model, which still had its given value, and has fallen as no counter does."""
        for holder, starts in self._holders[:1]:
            for name, value in settings.items():
                if starts.get(name) is value and type(now := holder.get(name)) is int and now < value - 1:
                    return name
        return None

    def _changed(self, is_wanted: Callable[[object, object], bool]) -> list[str]:
        return [
            str(key)
            for holder, starts in self._holders
            for key, value in holder.items()
            if key not in TORCHS_OWN and is_wanted(key, value)
            if type(start := starts.get(key)) is not type(value) or start != value
        ]

    def _switch_on(self) -> None:
        for module in self._training:
            module.training = True
        for parameter in self._trainable:
            if not parameter.requires_grad:
                parameter.requires_grad_()

    def _note(self, holder: _Holder, ignored: frozenset[str] | None = None) -> bool:
        """Keep the entries that a loss could be added to, as they are now. A range stands for a sequence.

        A module's attributes come with torch's own, which are `ignored`. The small dicts among them are noted too.
        Returns whether there is an empty sequence.
        """
        starts: _Holder = {}
        self._holders.append((holder, starts))
        has_empty = False
        for key in holder.keys() - ignored if ignored else holder:
            kind = type(value := holder[key])
            if kind in _SEQUENCES:
                starts[key] = range(len(value))
                has_empty = has_empty or not value
            elif isinstance(value, _PLAIN) or (kind is Tensor and value.numel() <= MOST_SEARCHED and is_total(value)):
                starts[key] = value
            elif ignored and isinstance(value, dict) and len(value) <= MOST_SEARCHED:
                has_empty |= self._note(value)
        return has_empty


def _is_flag(key: object, value: object) -> bool:
    return isinstance(value, (bool, str, Enum)) and key != "_current_fx_name"


def _latest(value: Any) -> list[object]:
    """What is in a value. Of a sequence, only the latest entries are looked at."""
    return tree_leaves(list(islice(reversed(value), MOST_SEARCHED))) if type(value) in _SEQUENCES else [value]


def _has_graph(value: object) -> bool:
    return any(map(has_graph, _latest(value)))


def _take_back(holder: _Holder, key: object, starts: _Holder) -> None:
    value, start = holder[key], starts.get(key)
    if key in starts and not isinstance(start, range):
        holder[key] = start
    elif type(value) in (list, deque):
        for _ in range(len(value) - len(start or ())):
            value.pop()
    elif type(value) is tuple:
        holder[key] = value[: len(start)] if start is not None else value
    elif not value.dim():
        holder[key] = value.detach()
