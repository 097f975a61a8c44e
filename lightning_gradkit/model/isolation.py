"""Running a model without changing it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_gradkit.model.attributes import AttributeSnapshot
from lightning_gradkit.model.buffers import all_modules
from lightning_gradkit.model.randomness import Randomness
from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.model.weights import Slots, WeightSnapshot, affordable, has_moved, norms_of
from lightning_gradkit.ops.copies import SparingCopier
from lightning_gradkit.utils.messages import warn


@contextmanager
def untouched(model: nn.Module, trained: Iterable[Tensor] | None = None) -> Iterator[None]:
    """Restore buffers, metrics, random state, plain attributes, and the weights that a forward pass may move.

    Args:
        model: The model.
        trained: The parameters that only an optimizer moves. The default is all that require a gradient.
    """
    snapshot, random_state = ModuleState(model).snapshot(), Randomness(model).state()
    slots = Slots.of(model, trained)
    kept, too_large = affordable(slots.untrained)
    weights, norms = WeightSnapshot(kept, SparingCopier(), [*too_large, *slots.trained]), norms_of(too_large)
    try:
        with _same_attributes(all_modules(model)), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        weights.restore()
        snapshot.restore()
        random_state.restore()
    for slot, before, now in zip(too_large, norms, norms_of(too_large), strict=True):
        if has_moved(before, now):
            warn(
                f"An extra forward pass, for a check or a diagnosis, has changed `{slot.name}`, and the model has too "
                "many frozen weights to keep a copy of each. Update such weights in `on_train_batch_end`."
            )
            break


@contextmanager
def same_attributes(model: nn.Module) -> Iterator[None]:
    """Restore each module's plain attributes, such as counters and lists, but not the state of its metrics."""
    with _same_attributes([each for each in all_modules(model) if not isinstance(each, (Metric, MetricCollection))]):
        yield


@contextmanager
def _same_attributes(modules: Sequence[nn.Module]) -> Iterator[None]:
    snapshot = AttributeSnapshot(modules)
    try:
        yield
    finally:
        snapshot.restore()
