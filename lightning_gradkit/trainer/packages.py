"""Base classes that both `lightning.pytorch` and `pytorch_lightning` accept as their own."""

import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

# The package whose logger gets the messages of each top-level package.
_SPEAKERS = {
    "lightning": "lightning.pytorch",
    "lightning_fabric": "pytorch_lightning",
    "pytorch_lightning": "pytorch_lightning",
}
_USER_HAS_CHOSEN = "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules


class _CallersLogger:
    """Stands in for the logger that the two packages share, where the user's import of one is still to come."""

    def __getattr__(self, name: str) -> object:
        frames = traceback.walk_stack(sys._getframe())
        callers = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
        package = next((_SPEAKERS[caller] for caller in callers if caller in _SPEAKERS), "lightning.pytorch")
        return getattr(logging.getLogger(f"{package}.utilities.rank_zero"), name)


@contextmanager
def _leaving_messages_alone() -> Iterator[None]:
    """Whichever of the two packages is imported last takes over the log messages and the warnings of both."""
    before = rank_zero.log, rank_zero.rank_zero_deprecation_category, warnings.formatwarning
    try:
        with warnings.catch_warnings():
            yield
    finally:
        rank_zero.log, rank_zero.rank_zero_deprecation_category, warnings.formatwarning = before


with _leaving_messages_alone() if "pytorch_lightning" in sys.modules else nullcontext():
    from lightning.pytorch import Callback as _Callback
    from lightning.pytorch.plugins import Precision as _Precision

if TYPE_CHECKING:
    Callback = _Callback
    Precision = _Precision
else:
    try:
        with _leaving_messages_alone():
            import pytorch_lightning
    except ImportError:
        Callback, Precision = _Callback, _Precision
    else:
        if not _USER_HAS_CHOSEN:
            rank_zero.log = _CallersLogger()

        class Callback(_Callback, pytorch_lightning.Callback):
            """A callback for either package."""

        class Precision(_Precision, pytorch_lightning.plugins.Precision):
            """A precision plugin for either package."""
