"""Finding the tensors that leave a submodule by another way than its output, and so are not joined."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_gradkit.batches.chunk_inputs import Inputs, Run
from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.ops.graph import has_graph


class Escapes(TorchFunctionMode):
    """Notes each tensor that is made under it. Once the pass has been dropped, those that are left have escaped."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[weakref.ref[Tensor]] = []
        self._left_in_inputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") != "__get__":  # `.grad` and `._base` hand out older tensors
            given = set(map(id, (*args, *(kwargs or {}).values())))
            results = result if isinstance(result, (tuple, list)) else [result]
            self._made += [weakref.ref(each) for each in results if isinstance(each, Tensor) and id(each) not in given]
        return result

    def run(self, run: Run, inputs: Inputs) -> object:
        """A chunk's containers are copies, so what is stored in them would be lost unless it is also returned."""
        given = [each for _, each in tensors_in(inputs)]
        output = run(inputs)
        known = {*map(id, given), *(id(each) for _, each in tensors_in(output))}
        self._left_in_inputs += [each for _, each in tensors_in(inputs) if id(each) not in known and has_graph(each)]
        return output

    def first(self, counts: Callable[[Tensor], bool]) -> Tensor | None:
        if self._first(counts) is not None:
            gc.collect()  # it may only be in a cycle
        return self._first(counts)

    def _first(self, counts: Callable[[Tensor], bool]) -> Tensor | None:
        return next((each for ref in self._made if (each := ref()) is not None and counts(each)), None)


def may_be_features(tensor: Tensor) -> bool:
    """Where no graph tells them apart, a frozen teacher's features differ from statistics by their shape."""
    return tensor.is_floating_point() and tensor.dim() > 1
