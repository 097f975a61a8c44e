"""A model's modules, followed through a run in which some may be added or replaced."""

from itertools import chain
from operator import is_

from torch import nn

from lightning_gradkit.model.buffers import all_modules


class ModuleTree:
    """It is asked in every step, when the model is no longer in the cache, so it touches as little as it can."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._walk()

    def modules(self) -> list[nn.Module]:
        """The same list comes back until they change. A Metric's `==` is no test, so identity is compared."""
        children = self._present_children()
        if any(self._empty) or len(children) != len(self._children) or not all(map(is_, children, self._children)):
            self._walk()
        return self._modules

    def _walk(self) -> None:
        self._modules = all_modules(self._model)
        # A container may replace its table of children, but only after it has had some.
        self._parents = [module for module in self._modules if type(module._modules) is not dict or module._modules]
        self._empty = [table for module in self._modules if type(table := module._modules) is dict and not table]
        self._children = self._present_children()

    def _present_children(self) -> list[nn.Module | None]:
        return list(chain.from_iterable([parent._modules.values() for parent in self._parents]))
