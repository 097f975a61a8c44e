"""Whether the `batch_size` that a step gives to `self.log` is a fixed number, or counts rows or tokens."""

from collections.abc import Sequence
from typing import Any


class LoggedSize:
    """What the calls under one name have shown."""

    def __init__(self) -> None:
        self._first: int | None = None
        self._varies = self._was_fixed = False

    def note(self, given: object) -> None:
        """A tensor is a count, and reading it would wait for its device."""
        if type(given) is not int:
            self._varies = True
        elif self._first is None:
            self._first = given
        else:
            self._varies |= given != self._first

    def is_fixed(self, given: Sequence[Any], sizes: Sequence[int], samples: int) -> bool:
        """From what some chunks of a batch gave, and their rows."""
        number = given[0]
        if len(set(given)) > 1:
            return False
        if number == samples or (number == 1 and max(sizes) > 1):
            self._was_fixed = True
        elif self._varies or not number or set(sizes) == {number}:
            return False
        # Chunks of one size have equal counts too, of tokens or of pairs.
        self._was_fixed |= len(set(sizes)) > 1 or bool(number % sizes[0] and sizes[0] % number)
        return self._was_fixed
