"""Base classes that both `lightning.pytorch` and `pytorch_lightning` accept as their own."""

from typing import TYPE_CHECKING

from lightning.pytorch import Callback as _Callback
from lightning.pytorch.plugins import Precision as _Precision

if TYPE_CHECKING:
    Callback = _Callback
    Precision = _Precision
else:
    try:
        import pytorch_lightning
    except ImportError:
        Callback, Precision = _Callback, _Precision
    else:

        class Callback(_Callback, pytorch_lightning.Callback):
            """A callback for either package."""

        class Precision(_Precision, pytorch_lightning.plugins.Precision):
            """A precision plugin for either package."""
