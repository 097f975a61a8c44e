"""Noticing state that `training_step` moves, and so moves once for each micro-batch where a big batch moves it once."""

from itertools import accumulate

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.model.groups import plain_name
from lightning_gradkit.model.parameters import trained_by
from lightning_gradkit.model.weights import Slot, has_moved, has_norm
from lightning_gradkit.ops.foreach import is_plain
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import main_device
from lightning_gradkit.utils.messages import Notices, truncate_list

# The first window may initialise a buffer, and a teacher stands still until its student has moved.
WINDOWS = (4, 32)
# The smallest tensors are read, up to this many values. A teacher moves its biases too.
MOST_VALUES = 1 << 24
# Power iteration only comes closer to the same vectors.
_SPECTRAL = ("_u", "_v")


class Drift(Stage):
    """Looks at one pass in each of two windows, which waits for the device, and warns once.

    It is for rank 0, since DDP writes that rank's buffers into the others' as a pass begins.
    """

    def __init__(self, backend: Backend, notices: Notices) -> None:
        self._backend, self._notices = backend, notices
        self._windows = self._position = 0
        self._suspects: list[str] = []
        self._before: dict[tuple[str, int], float] = {}

    def before_forward(self, batch: MicroBatch) -> None:
        self._windows += batch.opens_window
        self._position = 0 if batch.opens_window else self._position + 1
        # The second pass has no `zero_grad` hook in it, and the first has shown which weights get a gradient.
        is_due = self._suspects or (self._position == 1 and self._windows in WINDOWS)
        self._before = self._norms() if is_due else {}

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        if not self._before:
            return
        before, self._before = self._before, {}
        moved = [key[0] for key, now in self._norms().items() if has_moved(before.get(key, now), now)]
        suspects, self._suspects = self._suspects, []
        if suspects:
            moved = [name for name in moved if name in suspects]
        elif not self._backend.progress.accumulating:  # to move only in a window's last pass is exact, so ask the next
            self._suspects, moved = moved, []
        if moved:
            self._notices.warn_once(
                "coupled_rows",
                f"`training_step` changes {truncate_list(moved, 3)} in each micro-batch, where one big batch would do "
                "so once. If the loss reads that, as it does a teacher, a queue or a running centre, accumulation "
                "gives another gradient. Make the change in `on_before_optimizer_step`, or accept it by giving "
                "GradientAccumulation a `weight_by`, such as 'samples'.",
            )

    def _norms(self) -> dict[tuple[str, int], float]:
        """By name and size, since a cache may grow. A queue of unit vectors would keep its 2-norm."""
        trained = {id(each) for each in trained_by(self._backend.optimizers) if each.grad is not None}
        found = [
            (plain_name(f"{path}.{name}").lstrip("."), tensor.detach())
            for path, module in self._backend.model.named_modules()
            if not (isinstance(module, Metric) or hasattr(module, "track_running_stats"))
            for name, tensor in _tensors_of(module)
            if tensor is not None and id(tensor) not in trained and _may_drift(name, tensor)
        ]
        found.sort(key=lambda each: each[1].numel())
        totals = accumulate(tensor.numel() for _, tensor in found)
        tensors = {(name, t.numel()): t for (name, t), total in zip(found, totals, strict=True) if total <= MOST_VALUES}
        values = list(tensors.values())
        norms = tensor_norms(values, 1.0, main_device(values)).tolist() if values else []
        return dict(zip(tensors, norms, strict=True))


def _tensors_of(module: nn.Module) -> list[tuple[str, Tensor | None]]:
    return [*module._buffers.items(), *((name, Slot(module, name).parameter) for name, _ in module._parameters.items())]


def _may_drift(name: str, tensor: Tensor) -> bool:
    """A single number is a counter or a schedule, as a rule. FSDP frees the memory of what it has gathered."""
    if not is_plain(tensor) or tensor.is_meta or not has_norm(tensor) or name.endswith(_SPECTRAL):
        return False
    return tensor.numel() > 1 and tensor.untyped_storage().nbytes() > 0
