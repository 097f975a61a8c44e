"""The names of the parameters that each optimizer updates, and which of them ever get a gradient."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradkit.model.groups import Patterns, matches, plain_name, resolve_groups
from lightning_gradkit.model.roles import BY_ROLE, role_groups
from lightning_gradkit.ops.shards import Sharding
from lightning_gradkit.ops.tensors import local
from lightning_gradkit.utils.messages import warn


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_by(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """The parameters that one of them holds, and that require a gradient."""
    return [parameter for each in optimizers for parameter in parameters_of(each) if parameter.requires_grad]


class ParameterIndex:
    """Follows the model when parameters or parameter groups are added in mid-run."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layouts = WeakKeyDictionary[Optimizer, tuple[list[int], list[Tensor], tuple[str, ...]]]()
        self.refresh()

    def refresh(self) -> None:
        self.by_name: dict[str, Tensor] = {}
        self.aliases: dict[str, str] = {}
        self._names: dict[int, str] = {}
        for raw_name, parameter in self._model.named_parameters(remove_duplicate=False):
            name = self._names.setdefault(id(parameter), plain_name(raw_name))
            self.by_name[name] = parameter
            self.aliases[plain_name(raw_name)] = name

    def layout(self, optimizer: Optimizer) -> tuple[list[Tensor], tuple[str, ...]]:
        """The optimizer's parameters and their names. The same tuple comes back until they change."""
        parameters = parameters_of(optimizer)
        ids = list(map(id, parameters))
        known = self._layouts.get(optimizer)
        if known is None or known[0] != ids:
            if any(key not in self._names for key in ids):
                self.refresh()
            parameters = list(dict.fromkeys(parameters))
            names = tuple(self._names.get(id(p), f"unnamed.{index}") for index, p in enumerate(parameters))
            known = self._layouts[optimizer] = (ids, parameters, names)
        return known[1], known[2]

    def groups(self, argument: str, patterns: Patterns | None) -> dict[str, list[str]]:
        """Parameter names by group. A tied parameter answers to each of its names."""
        # A model that has a module of that very name keeps it as a pattern.
        if patterns == {BY_ROLE: [BY_ROLE]} and not any(matches(BY_ROLE, name) for name in self.aliases):
            return role_groups(self._model)
        found = resolve_groups(argument, patterns, list(self.by_name if patterns is None else self.aliases))
        return {group: list(dict.fromkeys(self.aliases[name] for name in names)) for group, names in found.items()}

    def sizes(self, sharding: Sharding | None, device: torch.device) -> dict[str, int]:
        """The number of values in each whole parameter. Under sharding, every rank must call this."""
        parameters = list(self.by_name.values())
        sizes = [0 if nn.parameter.is_lazy(p) else local(p).numel() for p in parameters]
        if sharding is not None:
            sizes = sharding.whole_sums(torch.tensor(sizes, dtype=torch.float64, device=device), parameters).tolist()
        return dict(zip(self.by_name, map(round, sizes), strict=True))


class Grouping:
    """One callback's groups, as positions among an optimizer's parameters."""

    def __init__(self, parameters: ParameterIndex, patterns: Patterns | None, argument: str = "groups") -> None:
        self._resolve = (parameters, argument, patterns)
        self.names = parameters.groups(argument, patterns)
        self._known: dict[str, tuple[Sequence[str], dict[str, list[int]]]] = {}

    def positions(self, names: Sequence[str], optimizer_key: str) -> dict[str, list[int]]:
        """Groups with no parameter in this optimizer are left out."""
        known = self._known.get(optimizer_key)
        if known is None or known[0] is not names:
            if known is not None:
                self.names = _groups_after_change(*self._resolve)
            index = {name: position for position, name in enumerate(names)}
            found = {group: [index[n] for n in members if n in index] for group, members in self.names.items()}
            known = self._known[optimizer_key] = (names, {group: found[group] for group in found if found[group]})
        return known[1]


def _groups_after_change(parameters: ParameterIndex, argument: str, patterns: Patterns | None) -> dict[str, list[str]]:
    """A pattern was right at the start, so the run goes on if its layer has been removed since."""
    try:
        return parameters.groups(argument, patterns)
    except ValueError as error:
        warn(f"The model has changed. {error} Training goes on without that pattern.")
    left = {
        group: [pattern for pattern in members if any(matches(pattern, name) for name in parameters.aliases)]
        for group, members in (patterns or {}).items()
    }
    return parameters.groups(argument, left)


class UnusedParameters:
    """The trainable parameters that no backward pass has reached so far."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._waiting = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self._trainable = dict(self._waiting)
        self.steps = 0

    @property
    def reached(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self._trainable.items() if name not in self._waiting}

    def mark_reached(self, names: Collection[str]) -> None:
        self._waiting = {name: parameter for name, parameter in self._waiting.items() if name not in names}

    def observe(self) -> None:
        self.steps += 1
        if self._waiting:
            self._waiting = {name: parameter for name, parameter in self._waiting.items() if parameter.grad is None}

    def names(
        self, optimizers: Sequence[Optimizer], gather: Callable[[list[str]], list[list[str]]] | None = None
    ) -> list[str]:
        """Those that an optimizer holds; a target network is in none. With `gather`, those unused on every rank."""
        held = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        names = [name for name, p in self._waiting.items() if self.steps and p.requires_grad and p in held]
        everywhere = set(names).intersection(*gather(names) if gather else ())
        return [name for name in names if name in everywhere]
