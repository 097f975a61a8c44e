"""Giving both passes over a chunk the same inputs, although a submodule may write into them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.batches.marks import TensorMarks
from lightning_gradkit.batches.trees import Tree, tensors_in
from lightning_gradkit.ops.tensors import is_expanded

# A call's arguments, by position or by name.
Inputs = dict[Any, object]
Run = Callable[[Inputs], object]
# Tensors of the caller's, each with the copy that the submodule has written into.
Writes = list[tuple[Tensor, Tensor]]


class ChunkInputs:
    """The inputs of one call's chunks. Each pass gets a copy of its chunk, which lives no longer than the pass."""

    def __init__(self, name: str, parts: Sequence[Inputs]) -> None:
        self._name, self._parts = name, list(parts)
        uses = Counter(key for part in parts for key in _by_id(part))
        # What all chunks share must stay one object, by which `merged` knows it in their outputs.
        self._shared = {key for key, count in uses.items() if count > 1}
        self._marks = TensorMarks(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def run(self, index: int, run: Run) -> tuple[object, Writes]:
        part = self._parts[index]
        if torch.is_inference_mode_enabled():  # nothing counts writes there, and no second pass follows
            return run(part), []
        own = {key: each for key, each in _by_id(part).items() if key not in self._shared and not is_expanded(each)}
        copies = {key: each.clone() for key, each in own.items()}
        versions = {key: each._version for key, each in copies.items()}
        output = run(Tree(part, copies).copy())
        return output, [(own[key], each) for key, each in copies.items() if each._version != versions[key]]

    def write_back(self, writes: Writes) -> None:
        """The caller may read what was written, as a U-Net's skip connection does. Backward gets the earlier values."""
        if writes := [(target, written) for target, written in writes if target.shape == written.shape]:
            self._parts = Tree(self._parts, {id(target): target.clone() for target, _ in writes}).copy()
            for target, written in writes:
                target.copy_(written)
            self._marks = TensorMarks(self._parts)

    def require_unchanged(self) -> None:
        if self._marks.were_written:
            raise RuntimeError(
                f"ChunkedForward can't compute `{self._name}` again for backward, since one of its inputs has been "
                "changed in place. Write `x = x + f(x)` for `x += f(x)`, or pass it `x.clone()`."
            )


def _by_id(inputs: object) -> dict[int, Tensor]:
    return {id(tensor): tensor for _, tensor in tensors_in(inputs)}
