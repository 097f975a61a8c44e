"""Finding an index that is out of range before an accelerator's kernel does.

The CPU raises an error for one. On CUDA it is a device-side assert, which no process survives. Part of a batch
meets one if labels or offsets are places in the whole batch.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.ops.dispatch import OperatorMode, arguments_of
from lightning_gradkit.ops.foreach import is_plain


class CheckedIndices(OperatorMode):
    """For an uncompiled pass. Each indexing waits for the device, and raises IndexError as the CPU would."""

    @override
    def call(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name.startswith(("index", "gather", "scatter", "embedding", "_embedding_bag", "nll_loss", "multi_margin")):
            for index, size in _limits(name, arguments_of(operator, args, kwargs)):
                if index.numel() and (greatest := int(index.max())) >= size:
                    raise IndexError(f"index {greatest} is out of bounds for a dimension of size {size} in `{name}`")
        return operator(*args, **kwargs)


def _limits(name: str, given: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """Each tensor of indices, with the size of the dimension that it points into."""
    table = given.get("self", given.get("weight"))
    if not isinstance(table, Tensor) or not all(is_plain(each) for each in given.values() if isinstance(each, Tensor)):
        return
    if name == "embedding" or name.startswith("_embedding_bag"):
        yield given["indices"], len(table)
    elif name == "multi_margin_loss":
        yield given["target"], table.size(-1)
    elif name.startswith("nll_loss"):
        target = given["target"]
        yield target.masked_fill(target == given["ignore_index"], 0), table.size(min(1, table.dim() - 1))
    elif "dim" in given and "index" in given and table.dim():
        yield given["index"], table.size(given["dim"])
    elif isinstance(given.get("indices"), (list, tuple)):
        dim = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < table.dim():
                yield index, table.size(dim)
            dim += index.dim() if is_mask else 1
