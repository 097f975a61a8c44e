"""What a `training_step` that an error cut short leaves in a model, and would have tidied up itself."""

from collections.abc import Callable, Iterator
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_gradkit.model.attributes import MOST_SEARCHED, TORCHS_OWN, is_total
from lightning_gradkit.ops.foreach import clone_all
from lightning_gradkit.ops.graph import has_graph

_Holder = dict[Any, Any]
_SEQUENCES = (list, tuple)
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
        custom: The modules that are not torch's own.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.tables = [module._parameters for module in modules if len(module._parameters)]
        self.custom = [module for module in modules if not type(module).__module__.startswith("torch.nn.")]


class Leftovers:
    """Made before a pass. It holds no tensor of the model's but parameters, and is cheap enough for every pass.

    Counters and flags stay as the pass leaves them, since they may record something that it did once and for all.
    For that reason, what it has unfrozen stays so, and if it has set a flag, so does what it has frozen.
    """

    def __init__(self, places: Places) -> None:
        self._training = list(filter(attrgetter("training"), places.modules))
        self._trainable = [p for table in places.tables for p in table.values() if p is not None and p.requires_grad]
        self._holders = [(holder, self._starts(holder)) for holder in _holders(places.custom)]
        scalars = [(starts, key) for _, starts in self._holders for key in starts if type(starts[key]) is Tensor]
        for (starts, key), copy in zip(scalars, clone_all([starts[key] for starts, key in scalars]), strict=True):
            starts[key] = copy

    def clear(self) -> Doubt | None:
        """Turn on again what the pass turned off, and take back the auxiliary losses that it collected."""
        flags, counters = self._changed(_is_flag), self._changed(lambda _, value: type(value) is int)
        is_all_on = all(each.training for each in self._training) and all(p.requires_grad for p in self._trainable)
        if not flags:
            self._switch_on()
        for holder, starts in self._holders:
            for key in [key for key, value in holder.items() if key not in TORCHS_OWN and _has_graph(value)]:
                _take_back(holder, key, starts)
        names = flags or counters
        return Doubt(names[0], is_left_off=bool(flags)) if names and not is_all_on else None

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

    @staticmethod
    def _starts(holder: _Holder) -> _Holder:
        """The entries that a loss could be added to, as they are now. A range stands for a sequence."""
        starts: _Holder = {}
        for key in holder.keys() - TORCHS_OWN:
            kind = type(value := holder[key])
            if kind in _SEQUENCES:
                starts[key] = range(len(value))
            elif isinstance(value, _PLAIN) or (kind is Tensor and value.numel() <= MOST_SEARCHED and is_total(value)):
                starts[key] = value
        return starts


def _holders(modules: list[nn.Module]) -> Iterator[_Holder]:
    """The modules' attributes, and the small dicts among them."""
    for attributes in map(vars, modules):
        yield attributes
        for name in attributes.keys() - TORCHS_OWN:
            if isinstance(value := attributes[name], dict) and len(value) <= MOST_SEARCHED:
                yield value


def _is_flag(key: object, value: object) -> bool:
    return isinstance(value, (bool, str, Enum)) and key != "_current_fx_name"


def _has_graph(value: Any) -> bool:
    """Of a list, only the latest entries are looked at."""
    return any(map(has_graph, tree_leaves(value[-MOST_SEARCHED:]) if type(value) in _SEQUENCES else [value]))


def _take_back(holder: _Holder, key: object, starts: _Holder) -> None:
    value, start = holder[key], starts.get(key)
    if key in starts and not isinstance(start, range):
        holder[key] = start
    elif type(value) is list:
        del value[len(start or ()) :]
    elif type(value) is tuple:
        holder[key] = value[: len(start)] if start is not None else value
    elif not value.dim():
        holder[key] = value.detach()
