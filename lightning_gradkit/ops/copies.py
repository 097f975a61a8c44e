"""Copies of large tensors that are made again only after something has written to them.

`torch._lazy_clone` leaves a mark on a storage, also when the clone is dropped at once, and the next write removes
it. That shows the writes which leave `_version` alone, such as those through `.data`.

A constant tensor's copy should take no memory where the tensor is. On the host it is the lazy clone itself. For an
accelerator it is a real copy on the host: torch would make the delayed one on the wrong stream, move the tensor under
a CUDA graph, and corrupt both tensors if that copy ran out of memory.
"""

import ctypes
import re
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradkit.ops.foreach import clone_all, is_plain
from lightning_gradkit.ops.room import Kept, Room

# Up to this many values, a share in one fused copy is cheaper than watching for writes.
LARGEST_COPIED = 1 << 14
# A tensor counts as constant again once so many snapshots in a row have found it unchanged.
QUIET_LOOKS = 64


class _Stretch:
    """The time since a storage was last written to.

    Attributes:
        is_busy: Whether the tensor has changed lately, and so is likely to change again.
        copies: Those that some snapshot still holds, by the layout of the view that they are of.
    """

    def __init__(self, *, is_busy: bool) -> None:
        self.looks, self.is_busy = 0, is_busy
        self.copies: WeakValueDictionary[object, Tensor] = WeakValueDictionary()

    def look(self) -> None:
        self.looks += 1
        if self.is_busy and self.looks == QUIET_LOOKS:
            self.is_busy = False
            self.copies.clear()


# A storage has one mark, so all who take snapshots have to share what it has shown.
_STRETCHES = WeakIdKeyDictionary()


class Copier:
    """Gives copies that nobody may write to, since others get the same ones. They may be on the host."""

    def __init__(self, room: Room | None = None) -> None:
        self._latest: list[Tensor] = []  # held so that they outlive a snapshot that is dropped before the next
        self._room, self._has_copied = room or Room(), False

    def copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not tensors:
            return []
        current = [(tensor, current_copy(tensor)) for tensor in tensors if tensor.numel() > LARGEST_COPIED]
        self._latest = [copy for _, copy in current if copy is not None]
        has_room = self._has_room([tensor for tensor, copy in current if copy is None])
        large = [self._copy_of_large(t, has_room=has_room) if t.numel() > LARGEST_COPIED else None for t in tensors]
        self._latest = [copy for copy in large if copy is not None]
        self._has_copied = True
        others = iter(clone_all([tensor for tensor, copy in zip(tensors, large, strict=True) if copy is None]))
        return [next(others) if copy is None else copy for copy in large]

    def _has_room(self, tensors: Sequence[Tensor]) -> bool:
        return self._room.grants(self, Kept.STATE, tensors)

    def _copy_of_large(self, tensor: Tensor, *, has_room: bool) -> Tensor | None:
        """None for one that is copied along with the small ones."""
        has_room |= tensor.is_cpu
        if not _can_watch(tensor):
            return None if has_room or tensor.is_meta or not is_plain(tensor) else tensor.detach().cpu()
        # A buffer that each pass replaces has a new storage each time, and would else make the host wait for it.
        stretch, layout = _look_at(tensor, new_is_busy=self._has_copied and not tensor.is_cpu), _layout(tensor)
        if (copy := stretch.copies.get(layout)) is None:
            copy = stretch.copies[layout] = _new_copy(tensor.detach(), is_beside=stretch.is_busy and has_room)
        return copy


class SparingCopier(Copier):
    """For when an accelerator is short of memory: it gets no copy of a large tensor."""

    def _has_room(self, tensors: Sequence[Tensor]) -> bool:
        return False


def current_copy(tensor: Tensor) -> Tensor | None:
    """The copy that a `Copier` has given out, if the tensor is sure to have its values still."""
    if tensor.numel() <= LARGEST_COPIED or not _can_watch(tensor) or not _is_marked(tensor):
        return None
    stretch = _STRETCHES.get(tensor.untyped_storage())
    return None if stretch is None else stretch.copies.get(_layout(tensor))


def bytes_to_copy(tensor: Tensor) -> int:
    """What a copy takes while nothing writes to the tensor."""
    return 0 if tensor.is_cpu and _can_watch(tensor) else tensor.nbytes


def mend_failed_copy(error: BaseException) -> None:
    """Call it with each lack of memory that the run survives, before anything is written or freed.

    torch counts the tensors that share memory, and lowers the count before it allocates a delayed copy. If that fails,
    one tensor's memory is later written or freed under the other. A clone that never dies puts the count right. If
    another allocation of the same size had failed, the memory is only never given back.
    """
    if not (failed := re.search(r"DefaultCPUAllocator: .* allocate (\d+) bytes", str(error))):
        return
    for storage, stretch in list(_STRETCHES.items()):
        shared = (copy for copy in stretch.copies.values() if _is_marked(copy))
        if storage.nbytes() == int(failed[1]) and (copy := next(shared, None)) is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch._lazy_clone(copy)))


def _new_copy(tensor: Tensor, *, is_beside: bool) -> Tensor:
    if is_beside:
        with suppress(RuntimeError):  # it does not fit after all, so it goes where a constant's does
            return tensor.clone()
    return torch._lazy_clone(tensor) if tensor.is_cpu else tensor.cpu()


def _look_at(tensor: Tensor, *, new_is_busy: bool) -> _Stretch:
    storage = tensor.untyped_storage()
    stretch: _Stretch | None = _STRETCHES.get(storage)
    if stretch is None or not _is_marked(tensor):
        is_busy = new_is_busy if stretch is None else stretch.looks < QUIET_LOOKS
        stretch = _STRETCHES[storage] = _Stretch(is_busy=is_busy)
        torch._lazy_clone(tensor.detach())
    stretch.look()
    return stretch


def _is_marked(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined, no-any-return]


def _layout(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _can_watch(tensor: Tensor) -> bool:
    """Whether torch would see every write. It can't see those of NumPy, other processes or a user's CUDA graph."""
    if not is_plain(tensor) or tensor.device.type in ("meta", "mps", "xla"):
        return False
    if tensor.is_cuda and torch.cuda.graph.default_capture_stream is not None:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not (tensor.is_cpu and (storage.is_shared() or tensor.is_pinned()))
