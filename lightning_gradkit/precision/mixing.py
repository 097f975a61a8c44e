"""Extending autocast to the operators that refuse half and fp32 tensors together.

Lightning's true half modes make new tensors and buffers half, so code that runs there never mixes the two. Ours keep
those in fp32. Each kernel here casts only where torch would raise, and other operators pay nothing. As with torch's own
kernels, autocast is off inside, so `tensordot` of two fp32 tensors on a CPU stays fp32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_gradkit.ops.tensors import HALF_DTYPES
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.shared import shared_change

# These have an in-place form too, whose name ends in an underscore.
_WRITING = (
    "index_add", "index_copy", "index_put", "index_reduce", "masked_scatter", "put", "scatter.src", "scatter_add",
    "scatter_reduce.two", "lerp.Scalar", "lerp.Tensor", "addmm", "addmv", "baddbmm",
)  # fmt: skip
_READING = (
    "mv", "dot", "vdot", "tensordot", "bilinear", "linalg_cross", "linalg_multi_dot", "_sparse_mm",
    "isclose", "allclose", "meshgrid", "meshgrid.indexing",
)  # fmt: skip
# A CPU takes half input with fp32 weights, but not the reverse.
_NORMS = ("layer_norm", "group_norm")

Target = Callable[[torch.dtype], torch.dtype | None]


def allow_mixing(device_type: str, patches: Patches) -> None:
    """Until `patches` closes, an in-place operator takes its target's dtype under autocast, and the others fp32."""
    patches.enter_context(shared_change(f"mixing on {device_type}", partial(_register, device_type)))


def _register(device_type: str, patches: Patches) -> None:
    targets: dict[str, Target] = {
        **dict.fromkeys((*_WRITING, *_READING), lambda _: torch.float32),
        **dict.fromkeys((*map(_in_place, _WRITING), "embedding_bag.padding_idx"), lambda first: first),
        **dict.fromkeys(_NORMS, lambda first: None if first in HALF_DTYPES else first),
    }
    key = f"Autocast{torch._C._dispatch_key_for_device(device_type)}"
    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)
    for name, target in targets.items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(operator, partial(_kernel, device_type, operator, target), key)


def _in_place(name: str) -> str:
    packet, dot, overload = name.partition(".")
    return f"{packet}_{dot}{overload}"


def _kernel(device_type: str, operator: Any, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    # torch takes a scalar weight in any dtype, and rounding it would turn 0.999 into 1.
    count = 2 if operator.__name__.startswith("lerp") and not getattr(args[2], "ndim", 0) else len(args)
    dtypes = [each.dtype for each in tree_leaves(args[:count]) if _may_mix(each)]
    if len(set(dtypes)) == 2 and torch.float32 in dtypes and (dtype := target(dtypes[0])) is not None:
        args = (*tree_map_only(_may_mix, lambda each: each.to(dtype), args[:count]), *args[count:])
    with torch.autocast(device_type, enabled=False):
        return operator(*args, **kwargs)


def _may_mix(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (*HALF_DTYPES, torch.float32)
