"""fp32 master weights behind a half-precision model.

The optimizer keeps the model's own parameters, so `zero_grad`, `toggle_optimizer` and
`add_param_group` mean what they always do. The masters take their place only while it steps or
loads its state. From unscaling on, a parameter's `.grad` is the fp32 gradient of its master.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradkit.model.groups import plain_name
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.tensors import assign_gradient, is_cpu
from lightning_gradkit.utils.patches import Patches

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)


def is_normalisation(module: nn.Module) -> bool:
    """Torch's layers, and by name those of other libraries, such as LlamaRMSNorm."""
    return isinstance(module, _NORMS) or type(module).__name__.endswith(("RMSNorm", "LayerNorm"))


class MasterWeights:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._masters: dict[Tensor, Tensor] = {}
        self._names: dict[str, Tensor] = {}

    def convert(self, model: nn.Module) -> None:
        """Make the weights half. Their present values become the masters, also for a `fit` that comes later."""
        self._names = {plain_name(name): parameter for name, parameter in model.named_parameters()}
        self._masters = {p: self._masters[p] for p in self._names.values() if p in self._masters}
        kept = {p for module in model.modules() if is_normalisation(module) for p in module.parameters(recurse=False)}
        for parameter in self._names.values():
            if parameter in kept or not parameter.is_floating_point() or parameter.dtype == self.dtype:
                continue
            self._masters[parameter] = parameter.detach().to("cpu", torch.float32)
            parameter.grad = None
            parameter.data = parameter.data.to(self.dtype)

    def bind(self, optimizers: Iterable[Optimizer], patches: Patches, *, share: bool) -> None:
        """Keep masters only for what is trained, on its device, and with `share` take rank 0's, as DDP does."""
        optimizers = list(optimizers)
        trained = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        self._masters = {p: master.to(p.device) for p, master in self._masters.items() if p in trained}
        if share:
            for master in self._masters.values():
                torch.distributed.broadcast(master, src=0)
        for optimizer in optimizers:
            # Loading casts the state to the dtype of the parameters.
            loading = Patches()
            enter = optimizer.register_load_state_dict_pre_hook(
                lambda optimizer, _, loading=loading: loading.enter_context(self._swapped(optimizer))  # type: ignore[misc]
            )
            patches.enter_context(enter)
            patches.enter_context(optimizer.register_load_state_dict_post_hook(lambda _, done=loading: done.close()))  # type: ignore[misc]

    def release(self) -> None:
        self.narrow_gradients(self._names.values())
        self._masters = {parameter: master.cpu() for parameter, master in self._masters.items()}

    def weight_of(self, parameter: Tensor) -> Tensor:
        return self._masters.get(parameter, parameter).detach()

    @torch.no_grad()
    def widen_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Make the gradients fp32, and bring the masters up to date with any edit of the half weights."""
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is not None and gradient.dtype == self.dtype:
                assign_gradient(parameter, gradient.float())
                self._adopt_edits(parameter)

    @torch.no_grad()
    def narrow_gradients(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None and parameter.grad.dtype != parameter.dtype:
                parameter.grad = parameter.grad.to(parameter.dtype)

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        pairs = [(p, self._master(p)) for p in parameters_of(optimizer) if p.dtype == self.dtype and p.grad is not None]
        for parameter, master in pairs:
            master.grad = parameter.grad.float()  # type: ignore[union-attr]
        try:
            with self._swapped(optimizer):
                yield
        finally:
            with torch.no_grad():
                for parameter, master in pairs:
                    master.grad = None
                    parameter.copy_(master)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: self._masters[p].detach() for name, p in self._names.items() if p in self._masters}

    def load_state_dict(self, masters: Mapping[str, Tensor]) -> None:
        for name, parameter in self._names.items():
            if name in masters and parameter.dtype == self.dtype and masters[name].shape == parameter.shape:
                self._masters[parameter] = masters[name].to(parameter.device, copy=True)

    def _master(self, parameter: Tensor) -> Tensor:
        if parameter not in self._masters:
            self._masters[parameter] = parameter.detach().float()
        return self._masters[parameter]

    def _adopt_edits(self, parameter: Tensor) -> None:
        """Compare values, since a write through `.data`, as in WGAN's clamp, leaves no other trace."""
        master = self._master(parameter)
        rounded = master.to(self.dtype)
        if not (is_cpu(master.device) and torch.equal(rounded, parameter)):
            torch.where(rounded == parameter, master, parameter.float(), out=master)

    @contextmanager
    def _swapped(self, optimizer: Optimizer) -> Iterator[None]:
        halves = [parameter for parameter in parameters_of(optimizer) if parameter.dtype == self.dtype]
        masters = {parameter: self._master(parameter) for parameter in halves}
        self._replace(optimizer, masters)
        try:
            yield
        finally:
            self._replace(optimizer, {master: parameter for parameter, master in masters.items()})

    def _replace(self, optimizer: Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
        for old in [key for key in optimizer.state if key in replacements]:
            state: dict[str, Any] = optimizer.state.pop(old)
            for name, value in state.items():
                if isinstance(value, Tensor) and value.dtype == self.dtype:  # Adagrad fills its state when built
                    state[name] = value.float()
            optimizer.state[replacements[old]] = state
