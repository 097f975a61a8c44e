"""Keeping an optimizer's own tensors in fp32, although it is built on half weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.foreach import is_plain
from lightning_gradkit.precision.masters import MasterWeights
from lightning_gradkit.utils.patches import Patches


def load_onto_masters(strategy: Any, masters: MasterWeights, patches: Patches) -> None:
    """Loading casts the state to the parameters' dtype. The optimizer may be one that the Trainer has yet to see."""
    original = Optimizer.load_state_dict

    def load_state_dict(optimizer: Optimizer, state_dict: Any) -> None:
        with masters.loading(optimizer):
            original(optimizer, state_dict)

    def resume(load: Callable[..., None], checkpoint: object) -> None:
        """An optimizer may have a `load_state_dict` of its own."""
        with ExitStack() as swaps:
            for optimizer in strategy.optimizers:
                swaps.enter_context(masters.loading(optimizer))
            load(checkpoint)

    patches.set(Optimizer, "load_state_dict", load_state_dict)
    patches.wrap(strategy, "load_optimizer_state_dict", resume)


def widen_copies_of_weights(optimizer: Optimizer, masters: MasterWeights, model: nn.Module) -> None:
    """Such as Lookahead's slow weights, which it clones when it is built. A view of the model's own stays one."""
    shapes = {each.shape for each in parameters_of(optimizer) if masters.has(each)}
    memory = {each.data_ptr() for each in (*model.parameters(), *model.buffers()) if is_plain(each)}
    own = [value for name, value in vars(optimizer).items() if name not in ("param_groups", "state")]
    for tensor in _tensors_in(own):
        is_like_a_weight = type(tensor) is Tensor and tensor.dtype == masters.dtype and tensor.shape in shapes
        if is_like_a_weight and tensor.data_ptr() not in memory:
            tensor.data = tensor.data.float()


def _tensors_in(value: object, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (list, tuple, Mapping)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each, depth - 1)
