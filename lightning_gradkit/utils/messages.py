"""How the pack talks to the user."""

import logging
import warnings
from collections.abc import Sequence

log = logging.getLogger("lightning_gradkit")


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


def truncate_list(names: Sequence[str], most: int = 8) -> str:
    """Join the first few names and count the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
