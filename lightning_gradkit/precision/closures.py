"""The closure that an optimizer gets in place of the user's, which has run before the masters came in."""

from collections.abc import Callable

from torch.optim import Optimizer

from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.model.training_state import with_inner


class SpentClosure:
    """Gives the loss, and refuses an optimizer that expects the gradient at another point.

    Args:
        optimizer: With the masters in place.
        loss: What the user's closure gave.
        precision: The plugin's.
        have_moved: Compares the masters with the weights. It sees a write through `.data`, but waits for the device.
    """

    def __init__(self, optimizer: Optimizer, loss: object, precision: str, have_moved: Callable[[], bool]) -> None:
        self._optimizer, self._loss, self._precision, self._have_moved = optimizer, loss, precision, have_moved
        self._masters = [each for each in parameters_of(optimizer) if each.grad is not None]
        self._versions, self._calls = self._read(), 0

    def __call__(self) -> object:
        self._calls += 1
        has_changed = self._read() != self._versions or (self._calls > 1 and self._have_moved())
        # A wrapper of several optimizers may hand the closure to each.
        if has_changed and not 1 < self._calls < len(with_inner([self._optimizer])):
            raise ValueError(
                f"{type(self._optimizer).__name__} moves the weights and then evaluates the loss, which "
                f"{self._precision!r} does not allow. Use 'bf16-mixed', '32-true' or another optimizer."
            )
        return self._loss

    def _read(self) -> list[int]:
        return [each._version for each in self._masters if each.grad is not None]
