"""Weights that tie a submodule's rows together: a codebook that it updates, or those that its first batch sets."""

import math

from torch import nn

from lightning_gradkit.model.weights import Slots, WeightSnapshot, affordable, has_moved, norms_of
from lightning_gradkit.ops.copies import SparingCopier

# Normalising a weight for a second time changes its norm by less.
ROUNDING = 1e-6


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
        self._have_moved = False

    def moved(self) -> list[str]:
        """Since the last time that this was asked."""
        before, self._norms = self._norms, norms_of(self._slots)
        columns = zip(self._slots, before, self._norms, strict=True)
        names = [slot.name for slot, old, new in columns if _has_changed(old, new)]
        self._have_moved |= bool(names)
        return names

    def restore(self) -> None:
        if self._have_moved:
            self._snapshot.restore()


def counts_over_the_batch(module: nn.Module) -> bool:
    return any(_is_table(each) and each.scale_grad_by_freq for each in module.modules())


def _has_changed(norm_before: float, norm_now: float) -> bool:
    return has_moved(norm_before, norm_now) and not math.isclose(norm_before, norm_now, rel_tol=ROUNDING)


def _is_table(module: nn.Module) -> bool:
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag))
