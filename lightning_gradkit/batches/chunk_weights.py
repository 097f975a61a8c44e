"""Weights that tie a submodule's rows together: a codebook that it updates, or those that its first batch sets."""

import torch
from torch import Tensor, nn

from lightning_gradkit.model.weights import Slot, Slots, WeightSnapshot, affordable, has_moved, norms_of
from lightning_gradkit.ops.copies import SparingCopier

ROUNDING = 1e-5


class WrittenWeights:
    """It is made before a call.

    Args:
        module: The submodule.
        with_trained: Whether to follow the weights that require a gradient too.
    """

    def __init__(self, module: nn.Module, *, with_trained: bool) -> None:
        slots = Slots.of(module, None)
        # `max_norm` renormalises the rows that it reads, to the same values in any order.
        limited = {each.weight for each in module.modules() if _is_table(each) and each.max_norm}
        wanted = [*slots.untrained, *(slots.trained if with_trained else ())]
        self._slots, _ = affordable([each for each in wanted if each.parameter not in limited])
        self._snapshot, self._norms = WeightSnapshot(self._slots, SparingCopier()), norms_of(self._slots)
        self._written: dict[Slot, Tensor] = {}

    def end_call(self) -> bool:
        """Returns whether the call has written into any."""
        columns = zip(self._slots, self._norms, norms_of(self._slots), strict=True)
        moved = {slot: slot.parameter for slot, old, new in columns if has_moved(old, new)}
        self._written = {slot: now.detach().clone() for slot, now in moved.items() if now is not None}
        return bool(self._written)

    def written_again(self) -> list[str]:
        """Those that further calls have changed by more than normalising a weight for a second time does."""
        return [slot.name for slot, values in self._written.items() if not _is_close(slot.parameter, values)]

    def restore(self) -> None:
        if self._written:
            self._snapshot.restore()


def counts_over_the_batch(module: nn.Module) -> bool:
    return any(_is_table(each) and each.scale_grad_by_freq for each in module.modules())


def _is_close(now: Tensor | None, then: Tensor) -> bool:
    if now is None or now.shape != then.shape:
        return False
    return now.detach().allclose(then, rtol=max(ROUNDING, 2 * torch.finfo(then.dtype).eps), atol=0, equal_nan=True)


def _is_table(module: nn.Module) -> bool:
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag))
