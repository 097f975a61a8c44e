"""fp32 master weights behind a half-precision model.

The optimizer keeps the model's own parameters, so `zero_grad`, `toggle_optimizer` and
`add_param_group` mean what they always do. The masters take their place only while it steps or
loads its state. From unscaling on, a parameter's `.grad` is the fp32 gradient of its master.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_gradkit.model.groups import plain_name
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.model.training_state import with_inner
from lightning_gradkit.ops.foreach import Pack, copy_all_, is_plain, kinds, pack_size, packs
from lightning_gradkit.ops.tensors import CHUNK, assign_gradient, flat_view, gradient_dtype, is_cpu, main_device

_BATCH_NORM = nn.modules.batchnorm._NormBase


def is_normalisation(module: nn.Module) -> bool:
    """Torch's layers, and by name those of other libraries, such as LlamaRMSNorm."""
    named = type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
    return named or isinstance(module, (_BATCH_NORM, nn.LayerNorm, nn.GroupNorm))


def stays_fp32(module: nn.Module, device: torch.device) -> bool:
    """Outside autocast, only an accelerator's BatchNorm kernels take half input with fp32 weights."""
    return is_normalisation(module) if device.type == "cpu" else isinstance(module, _BATCH_NORM)


class MasterWeights:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._masters: dict[Tensor, Tensor] = {}
        self._names: dict[str, Tensor] = {}
        # Those that may have been edited since their masters were last compared with them.
        self._unchecked: dict[Tensor, None] = {}
        # The names of the state that an optimizer keeps in half precision even for an fp32 master.
        self._half_by_choice: set[str] = set()

    def convert(self, model: nn.Module, device: torch.device | None = None) -> None:
        """Make the weights half. Their present values become the masters, also for a `fit` that comes later."""
        self._names = {plain_name(name): parameter for name, parameter in model.named_parameters()}
        self._masters = {p: self._masters[p] for p in self._names.values() if p in self._masters}
        device = device or main_device(model.parameters())
        kept = {p for module in model.modules() if stays_fp32(module, device) for p in module.parameters(recurse=False)}
        for parameter in self._names.values():
            if parameter in kept or not parameter.is_floating_point() or parameter.dtype == self.dtype:
                continue
            if not is_lazy(parameter):
                self._masters[parameter] = parameter.detach().to("cpu", torch.float32)
            parameter.grad = None
            parameter.data = parameter.data.to(self.dtype)

    def bind(self, optimizers: Iterable[Optimizer], *, share: bool) -> None:
        """Keep masters only for what is trained, on its device, and with `share` take rank 0's, as DDP does."""
        trained = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        self._masters = {p: master.to(p.device) for p, master in self._masters.items() if p in trained}
        if share:
            for master in self._masters.values():
                torch.distributed.broadcast(dense := master.contiguous(), src=0)  # NCCL takes no other
                master.copy_(dense)

    def has(self, parameter: Tensor) -> bool:
        return parameter in self._masters

    @contextmanager
    def loading(self, optimizer: Optimizer) -> Iterator[None]:
        """For `load_state_dict`. An optimizer of another model is left alone."""
        known = {*self._names.values(), *self._masters}
        halves = [p for p in parameters_of(optimizer) if p.dtype == self.dtype and p in known and not is_lazy(p)]
        for parameter in halves:
            self._aligned_master(parameter)
        with self._swapped(optimizer) if halves else nullcontext():
            yield

    @torch.no_grad()
    def in_fp32(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Each one's master, or for a half one that has none, a copy."""
        parameters = list(parameters)
        self._adopt_edits([each for each in parameters if each.dtype == self.dtype and each in self._masters])
        return [self.weight_of(each).float() if each.dtype == self.dtype else each for each in parameters]

    def release(self) -> None:
        self.narrow_gradients(self._names.values())
        self._unchecked = {}
        self._masters = {parameter: master.cpu() for parameter, master in self._masters.items()}

    def weight_of(self, parameter: Tensor) -> Tensor:
        if self._unchecked:
            self._adopt_edits(list(self._unchecked))
        return (self._masters.get(parameter, parameter) if parameter.dtype == self.dtype else parameter).detach()

    @torch.no_grad()
    def widen_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Make the gradients fp32. A step has begun, so whoever reads a master next has it brought up to date."""
        self._unchecked.update(dict.fromkeys(p for p in parameters if p.dtype == self.dtype and not is_lazy(p)))
        narrow = [p for p in parameters if p.grad is not None and p.grad.dtype is self.dtype]
        _cast_gradients(narrow, lambda _: torch.float32)

    @torch.no_grad()
    def narrow_gradients(self, parameters: Iterable[Tensor]) -> None:
        wide = [p for p in parameters if p.grad is not None and p.grad.dtype != gradient_dtype(p)]
        _cast_gradients(wide, gradient_dtype)

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        halves = [p for p in parameters_of(optimizer) if p.dtype == self.dtype and p.grad is not None]
        self._adopt_edits(halves)
        masters = [self._master(parameter) for parameter in halves]
        for parameter, master in zip(halves, masters, strict=True):
            master.grad = parameter.grad.float()  # type: ignore[union-attr]
        try:
            with self._swapped(optimizer), torch.no_grad():
                yield
        finally:
            for master in masters:
                master.grad = None
            with torch.no_grad():
                copy_all_(halves, masters)

    def have_moved(self) -> bool:
        """Within `stepping`, whether a master no longer rounds to its weight."""
        stepped = ((p, master) for p, master in self._masters.items() if master.grad is not None)
        moved = [(master.detach().to(p.dtype) - p.detach()).nan_to_num().any() for p, master in stepped]
        return any(torch.stack(kind.tensors).any() for kind in kinds(moved))

    @contextmanager
    def moving(self, optimizer: Optimizer) -> Iterator[None]:
        """For a method of the optimizer that changes the weights without gradients. Evaluation may be the caller."""
        with torch.inference_mode(False), torch.no_grad():
            halves = [p for p in parameters_of(optimizer) if p.dtype == self.dtype and not is_lazy(p)]
            self._adopt_edits(list(dict.fromkeys([*self._unchecked, *halves])))
            with self._swapped(optimizer):
                yield
            # Through `.data`, since a call that changes nothing may come between forward and backward.
            copy_all_([half.data for half in halves], [self._master(half) for half in halves])

    def state_dict(self) -> dict[str, Tensor]:
        halves = {name: p for name, p in self._names.items() if p.dtype == self.dtype}
        return {name: self._masters[p].detach() for name, p in halves.items() if p in self._masters}

    def load_state_dict(self, masters: Mapping[str, Tensor]) -> None:
        for parameter, master in _paired(self._names.items(), masters):
            if parameter.dtype == self.dtype:
                self._masters[parameter] = master.to(parameter.device, copy=True)
        unround(self._names.items(), masters)  # a layer may have been half on the device that saved it

    def _master(self, parameter: Tensor) -> Tensor:
        if parameter not in self._masters or self._masters[parameter].shape != parameter.shape:
            self._masters[parameter] = parameter.detach().float()
        return self._masters[parameter]

    def _aligned_master(self, parameter: Tensor) -> Tensor:
        """The master, on its parameter's device and in its memory order, either of which a module may change."""
        master = self._master(parameter)
        if (master.device, master.stride()) != (parameter.device, parameter.stride()):
            master = self._masters[parameter] = torch.empty_like(parameter, dtype=torch.float32).copy_(master)
        return master

    @torch.no_grad()
    def _adopt_edits(self, parameters: list[Tensor]) -> None:
        """Compare values, since a write through `.data`, as in WGAN's clamp, leaves no other trace."""
        self._unchecked = {}
        for device, _, halves, _ in kinds(parameters):
            masters = [self._aligned_master(parameter) for parameter in halves]
            size = CHUNK if is_cpu(device) else pack_size(halves, 13)
            dense = [half if flat_view(half) is not None else half.clone() for half in halves]
            for narrow, wide in zip(packs(dense, size), packs(masters, size), strict=True):
                _adopt_pack(narrow, wide)

    @contextmanager
    def _swapped(self, optimizer: Optimizer) -> Iterator[None]:
        halves = [parameter for parameter in parameters_of(optimizer) if parameter.dtype == self.dtype]
        halves = [parameter for parameter in halves if not is_lazy(parameter)]
        masters = {parameter: self._master(parameter) for parameter in halves}
        # An optimizer may ask a parameter for its class, its attributes, or whether it is frozen.
        dressed = [(p, master) for p, master in masters.items() if type(master) is Tensor and _is_ordinary(type(p))]
        try:
            for parameter, master in dressed:
                master.requires_grad = parameter.requires_grad
                master.__class__, master.__dict__ = type(parameter), vars(parameter)
            self._replace(optimizer, masters)
            yield
        finally:
            for _, master in dressed:
                master.__class__, master.__dict__ = Tensor, {}
                master.requires_grad = False
            self._replace(optimizer, {master: parameter for parameter, master in masters.items()})

    def _replace(self, outermost: Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
        for optimizer in with_inner([outermost]):
            self._replace_in(optimizer, replacements)

    def _replace_in(self, optimizer: Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
        for old in [key for key in optimizer.state if key in replacements]:
            state: dict[str, Any] = optimizer.state.pop(old)
            halves = {name for name, value in state.items() if isinstance(value, Tensor) and value.dtype == self.dtype}
            if old.dtype != self.dtype:
                self._half_by_choice |= halves
            for name in halves - self._half_by_choice:  # Adagrad fills its state when built
                state[name] = state[name].float()
            optimizer.state[replacements[old]] = state


@torch.no_grad()
def unround(parameters: Iterable[tuple[str, Tensor]], masters: Mapping[str, Tensor]) -> None:
    """Give fp32 parameters that were loaded from half weights their masters' values, except where they were edited."""
    for parameter, stored in _paired(parameters, masters):
        if parameter.dtype is torch.float32 and is_plain(parameter):
            master = stored.to(parameter.device)
            is_rounded = (parameter == master.half()) | (parameter == master.bfloat16())
            parameter.copy_(master.where(is_rounded, parameter))


def _is_ordinary(cls: type[Tensor]) -> bool:
    """Whether its instances hold their values as a plain tensor does."""
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__ and cls.__basicsize__ == Tensor.__basicsize__


def _paired(parameters: Iterable[tuple[str, Tensor]], masters: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    for name, parameter in parameters:
        master = masters.get(plain_name(name))
        if master is not None and not is_lazy(parameter) and master.shape == parameter.shape:
            yield parameter, master


def _adopt_pack(halves: Pack, masters: Pack) -> None:
    half, master = halves.joined(), masters.joined()
    rounded = master.to(half.dtype)
    if is_cpu(master.device) and torch.equal(rounded, half):
        return
    torch.where(rounded == half, master, half, out=master)
    if len(masters.pieces) > 1:
        torch._foreach_copy_(masters.pieces, masters.split(master))


def _cast_gradients(parameters: list[Tensor], dtype_of: Callable[[Tensor], torch.dtype]) -> None:
    """A few at a time, so that the model's gradients never exist twice."""
    budget, filled = pack_size(parameters, 2), 0
    batch: list[Tensor] = []
    for parameter in parameters:
        if parameter.grad is not None and not is_plain(parameter.grad):
            assign_gradient(parameter, parameter.grad.to(dtype_of(parameter)))
            continue
        if filled + parameter.numel() > budget:
            _cast_together(batch, dtype_of)
            batch, filled = [], 0
        batch.append(parameter)
        filled += parameter.numel()
    _cast_together(batch, dtype_of)


def _cast_together(parameters: list[Tensor], dtype_of: Callable[[Tensor], torch.dtype]) -> None:
    old = [parameter.grad for parameter in parameters if parameter.grad is not None]
    new = [torch.empty_like(gradient, dtype=dtype_of(p)) for p, gradient in zip(parameters, old, strict=True)]
    copy_all_(new, old)
    for parameter, gradient in zip(parameters, new, strict=True):
        assign_gradient(parameter, gradient)
