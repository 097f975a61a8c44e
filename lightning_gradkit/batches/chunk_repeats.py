"""Whether backward's pass over a chunk gives what the forward pass gave."""

from collections.abc import Callable

from torch import Tensor, nn

from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.ops.outputs import differ, rounding_step, values_of

# So many of each tensor's values are kept until backward, at most.
MOST_VALUES = 4096


class Repeats:
    """Compares the outputs of the passes over each chunk of one call. That waits for the device.

    Args:
        module: The submodule.
        report: Is told, after each later pass, whether it gave another result than the first.
    """

    def __init__(self, module: nn.Module, report: Callable[[bool], None]) -> None:
        self._module, self._report = module, report
        self._first: dict[int, list[Tensor]] = {}

    def note(self, chunk: int, output: object) -> None:
        self._first[chunk] = _sample(output)

    def compare(self, chunk: int, output: object) -> None:
        if (first := self._first.get(chunk)) is not None:  # a submodule may take a gradient before it returns
            self._report(differ(first, _sample(output), step=rounding_step(self._module, first)))


def _sample(output: object) -> list[Tensor]:
    """An odd step does not keep meeting the same few features."""
    values = values_of(tensor for _, tensor in tensors_in(output))
    return [each.flatten()[:: -(-each.numel() // MOST_VALUES) | 1].clone() for each in values]
