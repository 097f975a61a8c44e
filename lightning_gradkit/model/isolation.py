"""Running a model without changing it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_gradkit.model.attributes import AttributeSnapshot
from lightning_gradkit.model.buffers import BufferCopier, BufferSnapshot, all_modules
from lightning_gradkit.model.randomness import RandomState, accelerators_of
from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.ops.foreach import is_plain


@contextmanager
def untouched(model: nn.Module, trained: Iterable[Tensor] | None = None) -> Iterator[None]:
    """Restore buffers, metrics, random state, plain attributes, and the weights that a forward pass may move.

    Args:
        model: The model.
        trained: The parameters that only an optimizer moves. The default is all that require a gradient.
    """
    snapshot, random_state = ModuleState(model).snapshot(), RandomState(accelerators_of(model))
    weights = WeightSnapshot(untrained(model, trained))
    try:
        with _same_attributes(all_modules(model)), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        weights.restore()
        snapshot.restore()
        random_state.restore()


@contextmanager
def same_attributes(model: nn.Module) -> Iterator[None]:
    """Restore each module's plain attributes, such as counters and lists, but not the state of its metrics."""
    with _same_attributes([module for module in all_modules(model) if not isinstance(module, Metric)]):
        yield


@contextmanager
def _same_attributes(modules: Sequence[nn.Module]) -> Iterator[None]:
    snapshot = AttributeSnapshot(modules)
    try:
        yield
    finally:
        snapshot.restore()


def untrained(model: nn.Module, trained: Iterable[Tensor] | None) -> list[Tensor]:
    """The parameters that `training_step` itself may move, as it does those of a momentum teacher."""
    parameters = [p for p in model.parameters() if not nn.parameter.is_lazy(p) and is_plain(p.detach())]
    known = {id(p) for p in (filter(lambda p: p.requires_grad, parameters) if trained is None else trained)}
    return [p for p in parameters if id(p) not in known]


class WeightSnapshot:
    """Some parameters' values. They are kept as buffers are, so a large one is copied only if it is written to."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._holder = nn.Module()
        self._holder._buffers.update({str(index): p.data for index, p in enumerate(parameters)})
        self._snapshot = BufferSnapshot([self._holder], BufferCopier())

    def restore(self) -> None:
        self._snapshot.restore()
        # An update may also be written `p.data = ...`, which leaves the old memory as it was.
        for parameter, data in zip(self._parameters, self._holder._buffers.values(), strict=True):
            if data is not None and not parameter.is_set_to(data):
                parameter.data = data
