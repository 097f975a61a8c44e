"""The model as the engine sees it under ZeRO: for each parameter, a flat *shard* that has a `.grad`."""

from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_gradkit.ops.gradients import scale_all_
from lightning_gradkit.ops.shards import Sharding
from lightning_gradkit.ops.tensors import assign_gradient
from lightning_gradkit.trainer.deepspeed.partitions import Partitions
from lightning_gradkit.utils.patches import Patches


class _ShardedModel(nn.Module):
    """Gives the shards under their parameters' names."""

    def __init__(self, model: nn.Module, shards: dict[int, Tensor]) -> None:
        super().__init__()
        named = model.named_parameters(remove_duplicate=False)
        self._named = [(name, shards.get(id(parameter), parameter)) for name, parameter in named]

    @override
    def named_parameters(self, *args: object, **kwargs: object) -> Iterator[tuple[str, Any]]:
        return iter(self._named)


class _UseWatch:
    """Knows which parameters no backward pass on this rank has reached. The others soon lose their hooks."""

    def __init__(self, parameters: Sequence[Tensor], patches: Patches) -> None:
        self._reached: set[int] = set()
        self._hooks = {
            index: patches.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._note, index)))
            for index, parameter in enumerate(parameters)
            if parameter.requires_grad
        }

    def unused(self) -> Container[int]:
        """Their positions."""
        while self._reached:
            self._hooks.pop(self._reached.pop()).remove()
        return self._hooks

    def _note(self, index: int, parameter: Tensor) -> None:
        self._reached.add(index)


class Shards:
    """A shard is a view of this rank's master weights. It has a gradient from `attach` to `release`.

    That gradient is a view of DeepSpeed's own too, until `make_copies`. Then only `store` hands edits back.

    Args:
        model: The module that DeepSpeed wraps.
        partitions: Where DeepSpeed keeps its values.
        world_size: The number of ranks.
        patches: Where hooks are registered.

    Attributes:
        model: A module with shards in place of parameters, for their names.
        optimizer: Lists the shards that are trained. It never steps.
        sharding: How they are spread; None for one rank.
    """

    def __init__(self, model: nn.Module, partitions: Partitions, world_size: int, patches: Patches) -> None:
        self._partitions = partitions
        self._trained = [partitions.weight(parameter).detach().requires_grad_() for parameter in partitions.parameters]
        for shard in self._trained:
            # A rule may replace a bf16 gradient by another. Older torch has no such setting, and refuses that.
            shard.grad_dtype = None  # type: ignore[attr-defined, unused-ignore]
        shards = dict(zip(map(id, partitions.parameters), self._trained, strict=True))
        for parameter in model.parameters():
            if id(parameter) not in shards and (weight := partitions.frozen_weight(parameter)) is not None:
                shards[id(parameter)] = weight
        self.model = _ShardedModel(model, shards)
        self.optimizer = Optimizer(self._trained, {})
        ids = frozenset(map(id, shards.values()))
        # One rank holds each value of a shard, and every rank holds any other tensor.
        self.sharding = Sharding(world_size, dict.fromkeys(ids, 1)) if world_size > 1 else None
        self._own: list[tuple[Tensor, Tensor]] = []
        self._scale: float | None = None
        self._use = _UseWatch(partitions.parameters, patches)

    def attach(self) -> None:
        unused = self._use.unused()
        self._own, self._scale = [], None
        for index, (shard, gradient) in enumerate(zip(self._trained, self._partitions.gradients(), strict=True)):
            # DeepSpeed gives zeros to an unused parameter. The stages know it by None, as under other strategies.
            if index in unused and not gradient.any():
                shard.grad = None
            else:
                assign_gradient(shard, gradient)
            self._own.append((shard, gradient))

    def make_copies(self, scale: float = 1.0) -> None:
        """Go on with fp32 copies, divided by the loss scale. In fp16 itself, small values would round to zero."""
        if self._scale is not None:
            return
        self._scale = scale
        for shard in self._trained:
            if shard.grad is not None:
                assign_gradient(shard, shard.grad.to(torch.float32, copy=True))
        if scale != 1:
            scale_all_([shard.grad for shard in self._trained], 1 / scale)

    def store(self) -> None:
        """Write back, at the loss scale, the copies and any gradient that a rule has replaced."""
        for shard, own in self._own:
            if (gradient := shard.grad) is None:
                own.zero_()
            elif gradient.data_ptr() != own.data_ptr():
                torch.mul(gradient, self._scale or 1.0, out=own)

    def reload(self) -> None:
        """Take up what the user's code may have changed through DeepSpeed's API."""
        scale = self._scale
        self.attach()
        if scale is not None:
            self.make_copies(scale)

    def release(self) -> None:
        """DeepSpeed frees gradients as it steps, which a view would prevent."""
        for shard in self._trained:
            shard.grad = None
        self._own, self._scale = [], None
