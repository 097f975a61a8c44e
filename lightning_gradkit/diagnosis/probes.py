"""Two questions about a model that its gradients can answer. Both leave it as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_gradkit.batches.trees import mapped, tensors_in
from lightning_gradkit.model.groups import plain_name, suggest
from lightning_gradkit.model.isolation import untouched
from lightning_gradkit.model.randomness import Randomness

TRIALS = 4


@dataclass(frozen=True)
class ReceptiveField:
    """The box of input positions that one output position depends on.

    Attributes:
        size: Its extent in each dimension after the batch and the channels.
        start: Its first position in each.
        touches_border: Whether it reaches the edge of the input, and so may be larger on a larger input.
    """

    size: tuple[int, ...]
    start: tuple[int, ...]
    touches_border: bool


def receptive_field(
    model: nn.Module, layer: str, example: Tensor, position: Sequence[int] | None = None
) -> ReceptiveField:
    """Measure which input positions one position of a layer's output depends on.

    The answer is that of the architecture: ReLU and max pooling, which pass gradients only to some
    inputs, are opened up for the measurement.

    Args:
        model: Called as `model(input)`, in eval mode.
        layer: The layer's dotted name.
        example: An input of shape (batch, channels, ...). Only its shape, dtype and device matter.
        position: The output position, without batch and channels. The default is the centre.

    Example:
        >>> model = nn.Sequential(nn.Conv1d(1, 2, 3, stride=2), nn.ReLU(), nn.Conv1d(2, 2, 3))
        >>> receptive_field(model, "2", torch.zeros(1, 1, 32)).size
        (7,)
    """
    modules = {plain_name(name): module for name, module in model.named_modules()}
    if layer not in modules:
        raise ValueError(f"`layer` {layer!r} is not in the model. {suggest(layer, [name for name in modules if name])}")
    if not example.is_floating_point() or example.dim() < 3:
        raise ValueError(
            f"`example` must be a float tensor of shape (batch, channels, ...), but it is {example.dtype} of shape "
            f"{tuple(example.shape)}. For a model of tokens, probe the part after the embedding."
        )
    outputs: list[Any] = []
    reached = torch.zeros(example.shape[2:], dtype=torch.bool, device=example.device)
    with _probing(model), modules[layer].register_forward_hook(lambda *call: outputs.append(mapped(call[2], _copy))):
        model.eval()
        for _ in range(TRIALS):
            probe = torch.randn_like(example).requires_grad_()
            outputs.clear()
            with _OpenGates():
                model(probe.clone())
            unit = _unit(outputs, layer, position)
            if unit.requires_grad:
                (gradient,) = torch.autograd.grad((unit * torch.randn_like(unit)).sum(), probe, allow_unused=True)
                reached |= gradient is not None and (gradient != 0).any(dim=1).any(dim=0)
    if not reached.any():
        raise ValueError(f"No gradient flows from {layer!r} to the input. Look for a `detach` or weights of zero.")
    low, high = reached.nonzero().aminmax(dim=0)
    border = bool((low == 0).any() or (high.cpu() == torch.tensor(reached.shape) - 1).any())
    return ReceptiveField(tuple((high - low + 1).tolist()), tuple(low.tolist()), border)


def find_sample_leaks(model: nn.Module, *inputs: Any, training: bool = False) -> dict[int, list[int]]:
    """Check that each sample's output depends on that sample alone, as a wrong reshape would prevent.

    Float inputs are checked by gradient. Without any, as with token ids, each sample is replaced in
    turn by another and the outputs are compared.

    Args:
        model: Called as `model(*inputs)`.
        inputs: A batch of at least two different samples, along dimension 0.
        training: Probe in training mode, in which BatchNorm mixes samples by design.

    Returns:
        For each output sample that depends on other input samples, those samples. Empty if there is no leak.

    Example:
        >>> find_sample_leaks(nn.Softmax(dim=0), torch.randn(2, 3))
        {0: [1], 1: [0]}
    """
    size = next((len(tensor) for _, tensor in tensors_in(inputs) if tensor.dim()), 0)
    if size < 2:
        raise ValueError(f"`inputs` must hold a batch of at least 2 samples along dimension 0, but it has {size}.")

    def per_sample(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.dim() > 0 and len(leaf) == size

    def run(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        start.restore()
        output = model(*mapped(inputs, lambda leaf: change(leaf) if per_sample(leaf) else leaf))
        found = [tensor for _, tensor in tensors_in(output) if per_sample(tensor) and tensor.is_floating_point()]
        if not found:
            raise ValueError(f"The model gives no float tensor with {size} samples along dimension 0. Wrap it so.")
        return found

    with _probing(model):
        model.train(training)
        start = Randomness(model, *(tensor for _, tensor in tensors_in(inputs))).state()
        kinds = {tensor.is_floating_point() for _, tensor in tensors_in(inputs) if per_sample(tensor)}
        depends = torch.zeros(size, size, dtype=torch.bool)
        if True in kinds:
            depends |= _dependence_by_gradient(run, size)
        if False in kinds:
            depends |= _dependence_by_swapping(run, size)
    depends.fill_diagonal_(False)
    return {index: row.nonzero().view(-1).tolist() for index, row in enumerate(depends) if row.any()}


@contextmanager
def _probing(model: nn.Module) -> Iterator[None]:
    """cuDNN stays out: its RNNs have no backward pass in eval mode, and its convolutions may blur exact zeros."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with untouched(model):
            torch.default_generator.manual_seed(0)  # `torch.manual_seed` would reach devices that are not restored
            yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _dependence_by_gradient(run: Callable[..., list[Tensor]], size: int) -> Tensor:
    probes: list[Tensor] = []

    def track(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        probes.append(tensor.detach().clone().requires_grad_())
        return probes[-1].clone()

    outputs = [output for output in run(track) if output.requires_grad]
    depends = torch.zeros(size, size, dtype=torch.bool)
    for index in range(size if outputs else 0):
        # A random projection, since the plain sum of a softmax or a normalisation has no gradient.
        total: Any = sum((output[index] * torch.randn_like(output[index])).sum() for output in outputs)
        for gradient in torch.autograd.grad(total, probes, retain_graph=True, allow_unused=True):
            if gradient is not None:
                depends[index] |= (gradient.nan_to_num(0.0) != 0).reshape(size, -1).any(dim=1).cpu()
    return depends


@torch.no_grad()
def _dependence_by_swapping(run: Callable[..., list[Tensor]], size: int) -> Tensor:
    plain = run(Tensor.clone)
    depends = torch.zeros(size, size, dtype=torch.bool)
    for index in range(size):
        order = [(index + 1) % size if other == index else other for other in range(size)]
        for before, after in zip(plain, run(lambda tensor, order=order: tensor[order]), strict=True):
            same = torch.isclose(before, after, rtol=1e-4, atol=1e-6, equal_nan=True)
            depends[:, index] |= ~same.reshape(size, -1).all(dim=1).cpu()
    return depends


def _copy(leaf: Any) -> Any:
    """A later in-place layer must not change what the hook has taken."""
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _unit(outputs: list[Any], layer: str, position: Sequence[int] | None) -> Tensor:
    output = next((tensor for _, tensor in tensors_in(outputs)), None)
    if output is None:
        raise ValueError(f"`layer` {layer!r} gave no tensor in this forward pass. Name a layer that the model calls.")
    extent = output.shape[2:]
    position = [length // 2 for length in extent] if position is None else position
    if len(position) != len(extent) or not all(0 <= at < length for at, length in zip(position, extent, strict=True)):
        raise ValueError(f"`position` must lie within the layer's output of {tuple(extent)}, but got {position}.")
    return output.movedim((0, 1), (-2, -1))[tuple(position)]


class _OpenGates(TorchFunctionMode):
    """Stands in for the operations whose gradient hides inputs that could matter."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.rstrip("_") in ("relu", "relu6", "hardtanh"):
            return args[0]
        if name.startswith("adaptive_max_pool") and not name.endswith("indices"):
            return getattr(F, name.replace("max", "avg"))(*args[:2])
        if name in ("max_pool1d", "max_pool2d", "max_pool3d"):
            options = {**dict(zip(("kernel_size", "stride", "padding", "dilation"), args[1:], strict=False)), **kwargs}
            if set(torch.tensor(options.get("dilation", 1)).view(-1).tolist()) == {1}:
                wanted = {
                    key: options[key] for key in ("kernel_size", "stride", "padding", "ceil_mode") if options.get(key)
                }
                return getattr(F, name.replace("max", "avg"))(args[0], **wanted)
        return func(*args, **kwargs)
