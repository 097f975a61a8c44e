"""Autocast by CUDA's lists of operators, as torch's installed header gives them."""

import re
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _is_cast(value):
    return isinstance(value, Tensor) and value.is_sim and value.is_floating_point() and value.dtype is not torch.float64


def _cast_to(dtype, args, kwargs):
    return tree_map_only(_is_cast, lambda tensor: tensor.to(dtype), (args, kwargs))


def _narrow(args, kwargs):
    return _cast_to(torch.get_autocast_dtype("sim"), args, kwargs)


def _widest(args, kwargs):
    has_wide = any(_is_cast(each) and each.dtype is torch.float32 for each in tree_leaves(args))
    return _cast_to(torch.float32, args, kwargs) if has_wide else _narrow(args, kwargs)


def _wide_result(args, kwargs):
    has_dtype = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
    return args, kwargs if has_dtype or not _is_cast(args[0]) else {**kwargs, "dtype": torch.float32}


_POLICIES = {
    "LOWER_PRECISION_FP": _narrow,
    "FP32": partial(_cast_to, torch.float32),
    "FP32_SET_OPT_DTYPE": _wide_result,
    "PROMOTE": _widest,
}


def _run(op, policy, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        args, kwargs = policy(args, kwargs)
        return op(*args, **kwargs)


def autocast_kernels():
    header = Path(torch.__file__).with_name("include").joinpath("ATen", "autocast_mode.h").read_text()
    for title, policy in _POLICIES.items():
        entries = header.partition(f"#define AT_FORALL_{title}(_)")[2].partition("\n\n")[0]
        assert entries, f"torch's header has no list {title}"
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", entries):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            yield op, partial(_run, op, policy)
