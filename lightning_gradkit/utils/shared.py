"""Changes to the whole process, which Trainers in several threads may need at once."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning_gradkit.utils.patches import Patches

_lock = threading.RLock()
_users = Counter[str]()
_changes: dict[str, Patches] = defaultdict(Patches)


@contextmanager
def shared_change(name: str, make: Callable[[Patches], None]) -> Iterator[None]:
    """The first to enter makes the change, and the last to leave undoes it."""
    try:
        with _lock:
            _users[name] += 1
            if _users[name] == 1:
                make(_changes[name])
        yield
    finally:
        with _lock:
            _users[name] -= 1
            if not _users[name]:
                _changes[name].close()
