"""Whether the `batch_size` that a step gives to `self.log` is a fixed number, or counts rows or tokens."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any


class Steadiness(Enum):
    """What the calls under one name have given so far.

    Attributes:
        STEADY: One number, but only in chunks.
        PROVEN: One number, in a whole batch too.
    """

    VARIES = auto()
    STEADY = auto()
    PROVEN = auto()


class LoggedSizes:
    def __init__(self) -> None:
        self._known: dict[tuple[str, str], tuple[int | None, Steadiness]] = {}

    def note(self, hook: str, name: str, given: object) -> Steadiness:
        """A tensor is a count, and reading it would wait for its device."""
        number = given if type(given) is int else None
        first, found = self._known.setdefault((hook, name), (number, Steadiness.STEADY))
        if number is None or number != first:
            found = Steadiness.VARIES
            self._known[hook, name] = None, found
        return found

    def note_whole(self, hook: str, name: str, given: object) -> None:
        if type(given) is int and self._known.get((hook, name)) == (given, Steadiness.STEADY):
            self._known[hook, name] = given, Steadiness.PROVEN


def is_fixed(given: Sequence[Any], sizes: Sequence[int], samples: int, steadiness: Steadiness) -> bool:
    """From what some chunks of a batch gave, and their rows."""
    if len(set(given)) > 1:
        return False
    if given[0] == samples or (given[0] == 1 and max(sizes) > 1):
        return True
    if steadiness is Steadiness.VARIES or set(sizes) == {given[0]}:
        return False
    # Equal chunks of a fixed width have equal counts too.
    return steadiness is Steadiness.PROVEN or len(set(sizes)) > 1 or bool(given[0] % sizes[0])
