"""Keeping a batch for later without keeping an accelerator's memory."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.batches.trees import Tree, tensors_in
from lightning_gradkit.ops.foreach import is_plain
from lightning_gradkit.ops.tensors import is_expanded


class Parked:
    """A batch whose tensors have been copied to the host. Those that can't come back as they were stay where they are.

    Attributes:
        batch: The same containers, with the copies in them.
    """

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self._homes: dict[int, torch.device] = {}
        with suppress(Exception):  # a container that can't be copied must not end a healthy step
            self._move({id(tensor): tensor for _, tensor in tensors_in(batch) if _can_move(tensor)})

    def fetched(self, part: Any) -> Any:
        """The batch, or anything that holds some of it, with new copies on the devices that the tensors came from."""
        if not self._homes:
            return part
        found = {id(t): t for _, t in tensors_in(part) if id(t) in self._homes}
        return _swapped(part, {key: tensor.to(self._homes[key]) for key, tensor in found.items()})

    def _move(self, tensors: dict[int, Tensor]) -> None:
        copies = {key: tensor.cpu() for key, tensor in tensors.items()}
        homes = {id(copies[key]): tensor.device for key, tensor in tensors.items()}
        moved = _swapped(self.batch, copies)
        # A TensorDict that has a device moves whatever it is given there.
        if homes.keys() <= {id(tensor) for _, tensor in tensors_in(moved)}:
            self.batch, self._homes = moved, homes


def _swapped(batch: Any, others: dict[int, Tensor]) -> Any:
    return Tree(batch, others).copy() if others else batch


def _can_move(tensor: Tensor) -> bool:
    return is_plain(tensor) and not (tensor.is_cpu or tensor.is_meta or tensor.requires_grad or is_expanded(tensor))
