"""How the pack talks to the user."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

log = logging.getLogger("lightning_gradkit")

T = TypeVar("T")

_EARLIER = "Before the run was resumed: "


class GradKitWarning(UserWarning):
    """The category of every warning that the pack gives."""


def warn(message: str) -> None:
    warnings.warn(message, GradKitWarning, stacklevel=2)


def announce(message: str, occurrence: int) -> None:
    """Log every occurrence of an event, and warn of the 1st, 2nd, 4th, 8th and so on."""
    log.info(message)
    if occurrence & (occurrence - 1) == 0:
        repeated = f" That makes {occurrence} such events; the next warning comes at {2 * occurrence}."
        warn(message + (repeated if occurrence > 1 else ""))


def attempt(what: str, measure: Callable[[], T]) -> T | None:
    """A rank's own part of a measurement, or None and a warning. It must join the other ranks all the same."""
    try:
        return measure()
    except Warning:  # the user has asked for warnings to be errors
        raise
    except Exception as error:
        warn(f"{what} could not be measured, because of {type(error).__name__}. Training goes on.")
        return None


def truncate_list(names: Sequence[str], most: int = 8) -> str:
    """Join the first few names and count the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


class Notices:
    """Warnings about a run as a whole. Each is given once, and kept for the report."""

    def __init__(self) -> None:
        self.messages: dict[str, str] = {}
        self._given: set[str] = set()

    def load(self, messages: Mapping[str, str]) -> None:
        """Take over those of an earlier run. A cause that is still there is warned of again."""
        self.messages = {topic: _EARLIER + text.removeprefix(_EARLIER) for topic, text in messages.items()}

    def withdraw(self, topic: str) -> None:
        """What was said has turned out to be no fault, and stays out of the report."""
        self.messages.pop(topic, None)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            self.messages[topic] = message
            warn(message)
