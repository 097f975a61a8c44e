"""Buffers that are set from outside, as masks, flags and a loss's weights are. A change to one is meant."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_gradkit.batches.names import Names
from lightning_gradkit.model.training_state import BUFFERS, model_tensors
from lightning_gradkit.ops.tensors import HALF_DTYPES, not_finite

_LOSS_WEIGHTS = Names(
    r"(\w+_)?(w|weights?|lambdas?|lambd|lmbda|lam|alpha|beta|gamma|coefs?|coeff\w*|temperature|temp|tau|margin)\d*(_\w+)?"
    r"|(kl|kld|reg|aux|adv|\w*loss)_?(scale|factor|weight|strength)"
)
_STATISTICS = Names(r"\w+_(sum|avg|ema|mean|count|max|min|var|std)")
# A buffer is set again if it comes back to within this share of what a rollback has undone.
BACK = 0.1
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64, *HALF_DTYPES}


class LossWeights:
    """Tells a loss's weight from a statistic that bad data may spoil: by its name, or since it is set again.

    That counts in the step after a rollback, and between epochs. At other times a bad row may have come back.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # Each buffer that the latest rollback has changed, with its values before and after.
        self._undone: dict[str, tuple[Tensor, Tensor]] = {}
        self._is_first_step = False
        self._not_back_at_epoch_end: set[str] = set()
        self._set_again: set[str] = set()

    def note_rollback(self, saved: Mapping[str, Tensor]) -> list[str]:
        """The model is about to get these tensors. Returns the buffers that this changes."""
        changed = self._changed(saved)
        alike = (key for key, live in changed.items() if live.shape == saved[key].shape)
        self._undone = {key: (_wide(changed[key]), _wide(saved[key])) for key in alike}
        self._is_first_step, self._not_back_at_epoch_end = True, set()
        return list(self._undone)

    def after_step(self) -> None:
        if self._is_first_step:
            self._is_first_step = False
            self._set_again.update(self._back(or_beyond=False))

    def after_last_batch(self) -> None:
        self._not_back_at_epoch_end = self._undone.keys() - self._set_again - self._back(or_beyond=True)

    def before_forward(self) -> None:
        """A schedule has gone on by an epoch, so it may have gone further."""
        if self._not_back_at_epoch_end:
            self._set_again |= self._not_back_at_epoch_end & self._back(or_beyond=True)
            self._not_back_at_epoch_end = set()

    def changed(self, saved: Mapping[str, Tensor]) -> list[str]:
        return [key for key in self._changed(saved) if key in self._set_again or _is_named_as_weight(key)]

    def _back(self, *, or_beyond: bool) -> set[str]:
        tensors, back = model_tensors(self._model) if self._undone else {}, set()
        for key, (before, restored) in self._undone.items():
            if (now := _wide(tensors.get(key, restored))).shape == before.shape:
                undone, missing = before - restored, before - now
                if missing.norm() < BACK * undone.norm() or (or_beyond and (missing * undone).sum() < 0):
                    back.add(key)
        return back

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


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.float64, copy=True)


def _are_equal(live: Tensor, saved: Tensor) -> bool:
    return torch.equal(live.cpu(), saved.to("cpu", live.dtype))


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype in _DTYPES


def _is_switch(tensor: Tensor) -> bool:
    return _is_ordinary(tensor) and bool(((tensor == 0) | (tensor == 1)).all())
