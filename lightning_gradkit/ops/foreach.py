"""Work on many tensors in a number of kernel launches that does not grow with their number.

torch's foreach operators fuse only tensors of one device and dtype, so lists are sorted into kinds first.
Work that has no such operator runs on packs: runs of small tensors, or parts of a large one, joined in
scratch memory of a bounded size.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from lightning_gradkit.ops.tensors import HALF_DTYPES, as_stored, chunks, flat_view, is_cpu
from lightning_gradkit.utils.devices import to_device

LEAST_SCRATCH_BYTES = 8 << 20
# fp32 counts exactly up to here.
LARGEST_PACK = 1 << 24
# From this size on, a kernel of its own costs a tensor less than its share of a pack.
WORTH_A_LAUNCH = 1 << 18
# The values that one block of a foreach kernel works on.
CUDA_BLOCK = 1 << 16
# CUDA's fused copy raises for some others, such as fp8.
_FUSED_DTYPES = {*HALF_DTYPES, torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8, torch.bool}


class Kind(NamedTuple):
    """Tensors of one device and dtype, and their positions in the list that they came from."""

    device: torch.device
    dtype: torch.dtype
    tensors: list[Tensor]
    positions: list[int]


class Pack(NamedTuple):
    """Pieces of tensors, and for each piece the position of the tensor that it is part of."""

    pieces: list[Tensor]
    owners: list[int]

    def joined(self) -> Tensor:
        """All values in one vector, which is a view if there is only one piece."""
        if len(self.pieces) > 1 and set(map(Tensor.dim, self.pieces)) == {1}:
            return torch.cat(self.pieces)  # spares a view of each
        return _flatten_dense_tensors(self.pieces)  # type: ignore[no-any-return]

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a vector like `joined()`, shaped as the pieces."""
        return list(_unflatten_dense_tensors(vector, self.pieces))

    def spread(self, values: Tensor) -> Tensor:
        """From one value for each tensor, a vector that broadcasts against `joined()`."""
        if len(self.pieces) == 1:
            return values[self.owners[0]]
        sizes = [piece.numel() for piece in self.pieces]
        owners, repeats = to_device(torch.tensor([self.owners, sizes], dtype=torch.int32), values.device)
        return values.index_select(0, owners).repeat_interleave(repeats, output_size=sum(sizes))


def kinds(tensors: Sequence[Tensor]) -> list[Kind]:
    """The tensors by device and dtype, in an order that is the same on every rank."""
    if not tensors:
        return []
    groups = torch._C._group_tensors_by_device_and_dtype([list(tensors)], True)
    found = [Kind(*key, lists[0], positions) for key, (lists, positions) in groups.items()]  # type: ignore[arg-type]
    return found if len(found) == 1 else sorted(found, key=lambda kind: kind.positions[0])


def pack_size(tensors: Sequence[Tensor], bytes_per_value: int) -> int:
    """How many values a pack may hold, if work on it takes `bytes_per_value` of scratch memory.

    The scratch is 2 bytes for each value of the largest tensor. A model of many tensors gets a quarter
    of a byte for each of its values if that is more, so that the number of packs has a ceiling.
    """
    sizes = list(map(Tensor.numel, tensors))
    scratch = max(LEAST_SCRATCH_BYTES, 2 * max(sizes, default=0), sum(sizes) // 4)
    return min(scratch // bytes_per_value, LARGEST_PACK)


def packs(tensors: Sequence[Tensor], size: int) -> Iterator[Pack]:
    """Views that cover the tensors, in packs of at most `size` values."""
    pack, filled = Pack([], []), 0
    for owner, tensor in enumerate(tensors):
        for piece in (tensor,) if 0 < tensor.numel() <= size and tensor.is_contiguous() else chunks(tensor, size):
            count = piece.numel()
            if 2 * count > size:
                yield Pack([piece], [owner])
                continue
            if filled + count > size:
                yield pack
                pack, filled = Pack([], []), 0
            pack.pieces.append(piece)
            pack.owners.append(owner)
            filled += count
    if pack.pieces:
        yield pack


def copy_all_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, which is on the same device."""
    for kind in kinds(targets):
        for same in kinds([sources[position] for position in kind.positions]):
            own = [kind.tensors[position] for position in same.positions]
            if kind.dtype in _FUSED_DTYPES:
                torch._foreach_copy_(own, same.tensors)
            else:
                for target, source in zip(own, same.tensors, strict=True):
                    target.copy_(source)


def maxima(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The greatest value of each tensor. They share a device and a dtype, and none is empty.

    CUDA's fused maximum pads each tensor with zeros to as many blocks as the longest has, so only tensors
    with equal numbers of blocks go into one call.
    """
    by_blocks: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        by_blocks.setdefault(-(-tensor.numel() // CUDA_BLOCK), []).append(index)
    found: dict[int, Tensor] = {}
    for indices in by_blocks.values():
        found.update(zip(indices, torch._foreach_max([tensors[index] for index in indices]), strict=True))
    return [found[index] for index in range(len(tensors))]


def clone_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Detached copies. Sparse, quantized and subclassed tensors are copied one by one."""
    if not tensors:
        return []
    plain = [index for index, tensor in enumerate(tensors) if is_plain(tensor)]
    with torch.no_grad():
        copies = {index: torch.empty_like(tensors[index]) for index in plain}
        copy_all_(list(copies.values()), [tensors[index] for index in plain])
    return [copies[index] if index in copies else tensor.detach().clone() for index, tensor in enumerate(tensors)]


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor."""
    dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return dense and type(tensor) in (Tensor, torch.nn.Parameter)


def multiply_all_(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    """Multiply dense tensors by one factor."""
    for device, dtype, given, _ in kinds(tensors):
        same = list(map(as_stored, given)) if dtype.is_complex else given
        if is_cpu(device):
            # The CPU kernel would round a Python number to a half tensor's dtype, and wrap it anew for each tensor.
            wide = torch.scalar_tensor(float(factor), dtype=torch.float32 if dtype in HALF_DTYPES else dtype)
            # The norm has just read the last tensors, and the optimizer will begin with the first, so both are cached.
            torch._foreach_mul_(same[::-1], wide)
        elif not isinstance(factor, Tensor):
            torch._foreach_mul_(same, factor)
        elif dtype is torch.float16:
            # The loss scaler's kernel takes an fp32 factor, which may lie outside fp16's range.
            wide = to_device(factor, device, torch.float32)
            torch._amp_foreach_non_finite_check_and_unscale_(same, torch.empty_like(wide), wide)
        else:
            torch._foreach_mul_(same, to_device(factor, device, dtype))


def multiply_each_(tensors: Sequence[Tensor], factors: Tensor, rows: Sequence[int]) -> None:
    """Multiply the i-th dense tensor by `factors[rows[i]]`."""
    for device, dtype, same, positions in kinds(tensors):
        own_rows = [rows[position] for position in positions]
        if is_cpu(device):
            numbers = factors.tolist()
            for tensor, row in zip(same, own_rows, strict=True):
                if numbers[row] != 1:
                    tensor.mul_(numbers[row])
        else:
            _multiply_on_device(same, to_device(factors, device, torch.promote_types(dtype, torch.float32)), own_rows)


def _multiply_on_device(tensors: list[Tensor], factors: Tensor, rows: list[int]) -> None:
    """No foreach operator takes a factor for each tensor from the device, so small tensors go in packs."""
    small: list[Tensor] = []
    small_rows: list[int] = []
    for tensor, row in zip(tensors, rows, strict=True):
        if tensor.numel() >= WORTH_A_LAUNCH or not (tensor.is_contiguous() or flat_view(tensor) is not None):
            # A factor of one dimension is not rounded to a half tensor's dtype first.
            tensor.mul_(factors[row : row + 1] if tensor.dim() else factors[row])
        else:
            small.append(tensor)
            small_rows.append(row)
    for pieces, owners in packs(small, pack_size(tensors, 3 * factors.element_size())):
        pack = Pack(pieces, [small_rows[owner] for owner in owners])
        spread = pack.spread(factors).reshape(-1)
        torch._foreach_copy_(pieces, pack.split(pack.joined().mul_(spread)))
