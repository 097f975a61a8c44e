"""The simulated device's operators: the CPU's kernels, under CUDA's rules for devices, launches and waits."""

import re
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated.autocast import autocast_kernels
from tests.simulated.device import drawing_on, note, on_host, touch

aten = torch.ops.aten
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
WAITS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "_unique2", "histc"}
METADATA_ONLY = {"set_", "resize_", "record_stream", "is_set_to"}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_dense(tensor):
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _same_layout(one, other):
    strides = zip(one.shape, one.stride(), other.stride(), strict=False)
    return one.shape == other.shape and all(size == 1 or a == b for size, a, b in strides)


def _fuses(name, args):
    """CUDA's rule for a foreach operator's fast path. Off it, the operator takes a launch for each tensor."""
    first = args[0][0]
    lists = [arg for arg in args if isinstance(arg, list) and isinstance(arg[0], Tensor)]
    factors = [arg for arg in args if isinstance(arg, Tensor) and arg.is_sim]
    for tensors in [*lists, factors]:
        dtype = tensors[0].dtype if name == "_foreach_copy_" and tensors else first.dtype
        if not all((t.device, t.dtype) == (first.device, dtype) and _is_dense(t) for t in tensors):
            return False
    if name == "_foreach_norm" and (first.is_complex() or args[1:2] not in ((), (1,), (2,), (float("inf"),))):
        return False
    return all(_same_layout(a, b) for tensors in lists[1:] for a, b in zip(lists[0], tensors, strict=True))


def _check_devices(op, name, tensors, written):
    """A CPU tensor may join in only as a scalar that is read, or as an index."""
    devices = {t.device for t in tensors if t.is_sim or t.dim() or id(t) in written or name in ("cat", "equal")}
    if name in ("index", "index_put", "index_put_", "_index_put_impl_") and tensors[0].is_sim:
        devices.discard(torch.device("cpu"))
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {sorted(map(str, devices))}")


def _account(op, name, args, tensors, written):
    for tensor in tensors:
        touch(tensor, id(tensor) in written, name)
    if name.startswith("_foreach"):
        for index, _ in enumerate(args[0]):
            _check_devices(op, name, _tensors([a[index] if isinstance(a, list) else a for a in args]), written)
        note("launch", name, 1 if _fuses(name, args) else len(args[0]))
        return
    _check_devices(op, name, tensors, written)
    masked = name == "index" and any(t.dtype is torch.bool for t in tensors[1:])
    note("wait" if name in WAITS or masked else "launch", name)


def run(op, *args, **kwargs):
    """Run the CPU's kernel on the device's memory."""
    schema, name = op._schema, op.__name__.partition(".")[0]
    given = {**dict(zip((a.name for a in schema.arguments), args, strict=False)), **kwargs}
    outputs = [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if name == "native_batch_norm" and given["training"]:  # its schema hides that it writes the statistics
        outputs += [given["running_mean"], given["running_var"]]
    tensors, written = _tensors(given), {id(t): t for t in _tensors(outputs)}
    device = next((t.device for t in tensors if t.is_sim), None) or given["device"]
    _account(op, name, args, tensors, written)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    stand_ins = {
        id(t): on_host(t, id(t) in written) if t.numel() or t.is_cpu else torch.empty(t.shape, dtype=t.dtype)
        for t in tensors
    }
    host_args, host_kwargs = tree_map_only(Tensor, lambda t: stand_ins[id(t)], (args, kwargs))
    if "device" in host_kwargs:
        host_kwargs["device"] = "cpu"
    if any(str(a.type) == "Tensor" and isinstance(given.get(a.name), (int, float)) for a in schema.arguments):
        op = op.overloadpacket  # a wrapped number has come back as a plain one
    with torch.no_grad(), torch.autocast("cpu", enabled=False), drawing_on(device) if is_random else nullcontext():
        try:
            result = op(*host_args, **host_kwargs)
        except (IndexError, RuntimeError) as error:
            if re.search("(?i)(index|target).* out of (bounds|range)", str(error)):
                note("assert", name)
            raise
    bring_back = partial(_bring_back, name, {id(stand_ins[key]): tensor for key, tensor in written.items()})
    if name.startswith("_foreach") and result:
        return [bring_back(t.device, value) if t.is_sim else value for value, t in zip(result, args[0], strict=True)]
    return tree_map_only(Tensor, partial(bring_back, device), result)


def _bring_back(name, targets, device, value):
    target = targets.get(id(value))
    if target is not None and target.shape == value.shape:
        return target
    fresh = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    on_host(fresh).copy_(value)
    touch(fresh, True, name)
    return fresh if target is None else target.set_(fresh)


def _copy(source, target):
    touch(source, False, "copy_")
    touch(target, True, "copy_")
    on_host(target).copy_(on_host(source, write=False))
    return target


def copy_from(source, target, non_blocking=False):
    _copy(source, target)
    if source.is_sim and target.is_sim:
        note("launch", "copy_")
    else:
        note("transfer" if non_blocking else "wait", "to_device" if target.is_sim else "to_host")
    return target


def copy_all(targets, sources, non_blocking=False):
    fused = _fuses("_foreach_copy_", (targets, sources))
    if fused:
        note("launch", "_foreach_copy_")
    for target, source in zip(targets, sources, strict=True):
        _copy(source, target) if fused else target.copy_(source, non_blocking)


def resize(tensor, size, memory_format=None):
    fresh = torch.empty(size, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format)
    return tensor if tensor.shape == fresh.shape else tensor.set_(fresh)


def count_nonzero(tensor, dims):
    """CUDA makes a whole int64 copy."""
    return (tensor != 0).to(torch.long).sum(dims or None)


def vector_norm(tensor, *args, dtype=None):
    """CUDA makes a whole float64 copy. It widens half values to fp32 without one."""
    return run(
        aten.linalg_vector_norm.default, tensor.to(dtype) if dtype is torch.float64 else tensor, *args, dtype=dtype
    )


def foreach_norm(tensors, p=2, dtype=None):
    if _fuses("_foreach_norm", (tensors, p)):
        return run(aten._foreach_norm.Scalar, tensors, p, dtype)
    return [torch.linalg.vector_norm(tensor, p, dtype=dtype) for tensor in tensors]


def foreach_max(tensors):
    """CUDA pads each tensor with zeros to as many blocks as the longest has."""
    results, blocks = run(aten._foreach_max.default, tensors), [-(-tensor.numel() // 65536) for tensor in tensors]
    for result, count in zip(results, blocks, strict=True):
        if count < max(blocks):
            on_host(result).clamp_(min=0)
    return results


def same_dtype_norm(op, weight_position, *args):
    """Unlike the CPU's, CUDA's layer and group norms take no fp32 weights with half input."""
    weight = args[weight_position]
    if weight is not None and weight.dtype != args[0].dtype:
        raise RuntimeError(f"expected scalar type {args[0].dtype} but found {weight.dtype}")
    return run(op, *args)


def _register():
    operators, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    own = {
        "_copy_from": copy_from,
        "_foreach_copy_": copy_all,
        "_foreach_max": foreach_max,
        "_foreach_norm.Scalar": foreach_norm,
        "_has_compatible_shallow_copy_type": lambda *_: True,
        "count_nonzero.dim_IntList": count_nonzero,
        "linalg_vector_norm": vector_norm,
        "native_group_norm": partial(same_dtype_norm, aten.native_group_norm.default, 1),
        "native_layer_norm": partial(same_dtype_norm, aten.native_layer_norm.default, 2),
        "record_stream": lambda *_: None,
        "resize_": resize,
    }
    for name, kernel in own.items():
        operators.impl(name, kernel, "PrivateUse1")
    operators.impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        base, _, overload = name.partition(".")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        if space != "aten" or has("PrivateUse1") or has("CompositeImplicitAutograd"):
            continue
        if has("CPU") or (base.startswith("_foreach") and "out" not in overload):
            op = getattr(getattr(aten, base), overload or "default")
            # Views only edit metadata, so the CPU's own kernels serve.
            free = op.is_view or base in METADATA_ONLY
            operators.impl(name, partial(op.redispatch, CPU_KEYS) if free else partial(run, op), "PrivateUse1")
    for op, kernel in autocast_kernels():
        operators.impl(op, kernel, "AutocastPrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return operators, fallbacks


# A library takes its kernels away when it is collected.
LIBRARIES = _register()
