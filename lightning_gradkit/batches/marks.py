"""What a pass does to its batch's tensors themselves, which a copy of the containers does not keep out."""

from lightning_gradkit.batches.trees import tensors_in


class TensorMarks:
    """Made before a pass."""

    def __init__(self, batch: object) -> None:
        self._marks = [(t, t._version, t.requires_grad) for _, t in tensors_in(batch) if not t.is_inference()]
        self._were_written = False

    @property
    def were_written(self) -> bool:
        return self._were_written or any(tensor._version != version for tensor, version, _ in self._marks)

    def restore_flags(self) -> None:
        """After `x.requires_grad = True`, a part of `x` would be no leaf, and torch would refuse that line for it."""
        for tensor, _, required_grad in self._marks:
            if tensor.requires_grad and tensor.is_leaf and not required_grad:
                tensor.requires_grad, tensor.grad = False, None

    def keep_only(self, batch: object) -> None:
        """Let go of the tensors that are not in this batch."""
        staying, self._were_written = {id(tensor) for _, tensor in tensors_in(batch)}, self.were_written
        self._marks = [mark for mark in self._marks if id(mark[0]) in staying]
