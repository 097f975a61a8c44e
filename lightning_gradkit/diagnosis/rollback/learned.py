"""Finding the state that an optimizer keeps among its settings, such as a count of steps or Prodigy's `d`."""

from typing import Any

from torch.optim import Optimizer

from lightning_gradkit.model.training_state import with_inner

_Marks = dict[str, tuple[object, int]]


class LearnedSettings:
    """A scheduler or the user changes settings between steps. What changes during an update is the optimizer's own.

    Attributes:
        keys: Those that some update has changed. The rate is never one.
    """

    def __init__(self) -> None:
        self.keys: set[str] = set()
        self._before: list[tuple[dict[str, Any], _Marks]] = []

    def before_update(self, optimizer: Optimizer) -> None:
        if not type(optimizer).__module__.startswith("torch.optim"):
            self._before = [(group, _marks(group)) for each in with_inner([optimizer]) for group in each.param_groups]

    def after_update(self) -> None:
        before, self._before = self._before, []
        for group, marks in before:
            for key, (value, version) in _marks(group).items():
                if key not in marks or marks[key][0] is not value or marks[key][1] != version:
                    self.keys.add(key)


def _marks(group: dict[str, Any]) -> _Marks:
    return {key: (value, getattr(value, "_version", 0)) for key, value in group.items() if key not in ("params", "lr")}
