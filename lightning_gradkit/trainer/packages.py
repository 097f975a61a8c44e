"""Base classes that both `lightning.pytorch` and `pytorch_lightning` accept as their own."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING


@contextmanager
def _leaving_messages_alone() -> Iterator[None]:
    """Whichever of the two packages is imported last takes over the log messages and the warnings of both."""
    from lightning_utilities.core import rank_zero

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

        class Callback(_Callback, pytorch_lightning.Callback):
            """A callback for either package."""

        class Precision(_Precision, pytorch_lightning.plugins.Precision):
            """A precision plugin for either package."""
