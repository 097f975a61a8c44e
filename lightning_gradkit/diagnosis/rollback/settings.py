"""Buffers that are set from outside, as masks, flags and a loss's weights are. A change to one is meant."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from lightning_gradkit.batches.names import Names
from lightning_gradkit.model.training_state import BUFFERS, model_tensors
from lightning_gradkit.ops.tensors import HALF_DTYPES, not_finite

_LOSS_WEIGHTS = Names(
    r"(\w+_)?(w|weights?|lambdas?|lambd|lmbda|lam|alpha|beta|gamma|coefs?|coeff\w*|temperature|temp|tau|margin)\d*(_\w+)?"
    r"|(kl|kld|reg|aux|adv|\w*loss)_?(scale|factor|weight)"
)
_STATISTICS = Names(r"(\w+_)?(sum|avg|ema|running|mean|count)(_\w+)?")
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64, *HALF_DTYPES}
# Steps in which a rise that is back straight after a rollback comes to its verdict.
AT_ONCE = 12


class LossWeights:
    """Tells a loss's weight from a statistic that bad data may spoil: by its name, or since it is set again."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._undone: dict[str, Tensor] = {}
        self._undone_at = 0
        self._known: set[str] = set()

    def note_rollback(self, saved: Mapping[str, Tensor], step: int) -> list[str]:
        """The model is about to get these tensors. Returns the buffers that this changes."""
        changed = self._changed(saved)
        self._undone, self._undone_at = {key: live.to("cpu", copy=True) for key, live in changed.items()}, step
        return list(changed)

    def changed(self, saved: Mapping[str, Tensor], step: int, *, is_sudden: bool) -> list[str]:
        """A gentle rise may come back with a count that the model itself keeps."""
        changed, is_soon = self._changed(saved), step <= self._undone_at + AT_ONCE
        undone = changed.keys() & self._undone.keys() if is_sudden else ()
        again = {key for key in undone if is_soon or _are_equal(changed[key], self._undone[key])}
        return [key for key in changed if key in self._known or key in again or _is_named_as_weight(key)]

    def confirm(self, keys: Iterable[str]) -> None:
        """A trial has put a rise down to these, so their next change needs no rollback."""
        self._known.update(keys)

    def _changed(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Among the buffers of the model itself and of its loss modules."""
        holders = {path for path, module in self._model.named_modules() if not path or _is_loss(module)}
        return {
            key: live
            for key, live in model_tensors(self._model).items()
            if key.startswith(BUFFERS) and key in saved and _is_ordinary(live)
            if key.removeprefix(BUFFERS).rpartition(".")[0] in holders
            if not (_are_equal(live, saved[key]) or not_finite(live))
        }


def flipped_switches(model: nn.Module, saved: Mapping[str, Tensor]) -> list[str]:
    """The buffers that have changed since, and hold only 0 and 1, as a mask or `fake_quant_enabled` does."""
    return [
        name
        for name, live in model_tensors(model).items()
        if name.startswith(BUFFERS) and (old := saved.get(name)) is not None and old.shape == live.shape
        if _is_switch(old) and _is_switch(now := live.cpu()) and not torch.equal(now, old)
    ]


def _is_loss(module: nn.Module) -> bool:
    return any("Loss" in each.__name__ for each in type(module).__mro__)


def _is_named_as_weight(key: str) -> bool:
    name = key.removeprefix(BUFFERS).rpartition(".")[2]
    return name in _LOSS_WEIGHTS and name not in _STATISTICS


def _are_equal(live: Tensor, saved: Tensor) -> bool:
    return torch.equal(live.cpu(), saved.to("cpu", live.dtype))


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype in _DTYPES


def _is_switch(tensor: Tensor) -> bool:
    return _is_ordinary(tensor) and bool(((tensor == 0) | (tensor == 1)).all())
