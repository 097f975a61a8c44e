"""The gradients of one optimizer step, measured once and shared by all who ask."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from lightning_gradkit.ops.norms import tensor_norms, total_norm
from lightning_gradkit.ops.shards import Sharding
from lightning_gradkit.ops.tensors import as_real, chunks, is_cpu, local, stored_values, wide_dtype


class Gradients:
    """The unscaled, fully accumulated gradients of some parameters.

    Norms are those of the whole tensors, also where this rank holds only shards. They are float64
    tensors on the parameters' device, so using them does not wait for an accelerator.

    Attributes:
        parameters: The parameters, including any whose `.grad` is None.
        names: Their dotted names.
        limit: The limit on their total norm, if a clipping rule has set one.
    """

    limit: Tensor | float | None = None

    def __init__(
        self,
        parameters: Sequence[Tensor],
        names: Sequence[str],
        sharding: Sharding | None = None,
        weight_of: Callable[[Tensor], Tensor] = Tensor.detach,
    ) -> None:
        self.parameters = parameters
        self.names = names
        self.sharding = sharding
        self.weight_of = weight_of
        self.device = parameters[0].device if parameters else torch.device("cpu")
        self._factors: list[Tensor] = []
        self._norms: dict[float, Tensor] = {}
        self._totals: dict[float, Tensor] = {}
        self._parent: tuple[Gradients, Tensor] | None = None

    def norms(self, p: float = 2.0) -> Tensor:
        """The p-norm of each parameter's gradient."""
        if p not in self._norms:
            if self._parent is not None and p in self._parent[0]._norms:
                self._norms[p] = self._parent[0]._norms[p][self._parent[1]]
            else:
                self._norms[p] = self.norms_of([parameter.grad for parameter in self.parameters], p)
        return self._norms[p]

    def norm(self, p: float = 2.0) -> Tensor:
        """The p-norm of all the gradients together."""
        if p not in self._totals:
            self._totals[p] = total_norm(self.norms(p), p)
        return self._totals[p]

    def scale_(self, factor: Tensor | float) -> None:
        """Multiply the gradients by one factor, or by a vector with a factor for each parameter."""
        factor = torch.as_tensor(factor, dtype=wide_dtype(self.device), device=self.device)
        host = is_cpu(self.device)
        self._factors.append(factor.min() if factor.dim() else factor)
        if factor.dim():
            for parameter, each in zip(self.parameters, factor.tolist() if host else factor, strict=True):
                if parameter.grad is not None and not (host and each == 1):
                    _writable(parameter.grad).mul_(each)
        elif host and factor.item() == 1:
            return
        else:
            scale_all_([parameter.grad for parameter in self.parameters], factor.item() if host else factor)
        self._rescale_norms(factor.abs())

    def clamp_(self, limit: float) -> None:
        """Limit every value to the range from `-limit` to `limit`."""
        values = []
        for parameter in self.parameters:
            if parameter.grad is not None:
                if parameter.grad.is_sparse:
                    parameter.grad.data = parameter.grad.coalesce()
                values.append(as_real(_writable(parameter.grad)))
        if values:
            torch._foreach_clamp_min_(values, -limit)
            torch._foreach_clamp_max_(values, limit)
        self.forget_norms()

    @cached_property
    def weights(self) -> list[Tensor]:
        """The values that the optimizer updates: fp32 masters where the model's weights are half."""
        return [self.weight_of(parameter) for parameter in self.parameters]

    def subset(self, indices: Sequence[int]) -> "Gradients":
        """A view of some of the gradients, which keeps this object's norms current."""
        part = Gradients(
            [self.parameters[i] for i in indices], [self.names[i] for i in indices], self.sharding, self.weight_of
        )
        part._parent = (self, torch.tensor(indices, dtype=torch.long).to(self.device, non_blocking=True))
        part._factors = self._factors
        return part

    def uncached(self) -> "Gradients":
        """A view for code that may edit `.grad` directly, whose norms are measured anew on every call."""
        self.forget_norms()
        return _UncachedGradients(self)

    def set_limit(self, limit: Tensor | float | None) -> None:
        """Note the limit that a rule has put on the total norm, for the loggers."""
        self.limit = limit

    def least_factor(self) -> Tensor | None:
        """The smallest factor that `scale_` has applied, here or in a subset."""
        return torch.stack(self._factors).min() if len(self._factors) > 1 else next(iter(self._factors), None)

    def forget_norms(self) -> None:
        self._norms, self._totals = {}, {}
        if self._parent is not None:
            self._parent[0].forget_norms()

    def norms_of(self, tensors: Sequence[Tensor | None], p: float = 2.0) -> Tensor:
        """The whole norms of tensors that are sharded as the parameters are."""
        values = [
            t if t is None or (type(t) is Tensor and t.layout is torch.strided) else stored_values(_summed(t))
            for t in tensors
        ]
        norms = tensor_norms(values, p, self.device)
        return norms if self.sharding is None else self.sharding.whole_norms(norms, self.parameters, p)

    def fractions(self) -> tuple[Tensor, Tensor]:
        """The shares of gradient values that are not finite, and that are zero."""
        dtype = wide_dtype(self.device)
        zero = torch.zeros((), dtype=torch.long, device=self.device)
        # A finite norm proves that every value is finite, but only the host can use that for free.
        norms = self.norms().tolist() if is_cpu(self.device) else [math.nan] * len(self.parameters)
        sizes, nonzero, bad = [], [], []
        for parameter, norm in zip(self.parameters, norms, strict=True):
            gradient = parameter.grad
            values = zero if gradient is None else stored_values(gradient)
            sizes.append(0 if gradient is None else local(gradient).numel())
            nonzero.append(torch.count_nonzero(values).to(self.device))
            suspects = () if math.isfinite(norm) else chunks(values, 1 << 22)
            bad.append(sum((torch.count_nonzero(~chunk.isfinite()).to(self.device) for chunk in suspects), zero))
        if not sizes:
            return zero.to(dtype), zero.to(dtype)
        size = torch.tensor(sizes).to(self.device, non_blocking=True)
        table = torch.stack([size, torch.stack(bad), size - torch.stack(nonzero)]).to(dtype)
        if self.sharding is not None:
            table = self.sharding.whole_sums(table, self.parameters)
        total, not_finite, zeros = table.sum(dim=1)
        return not_finite / total.clamp(min=1), zeros / total.clamp(min=1)

    def _rescale_norms(self, factor: Tensor) -> None:
        self._norms = {p: norms * factor for p, norms in self._norms.items()}
        self._totals = {}
        if self._parent is not None:
            parent, indices = self._parent
            ones = factor.new_ones(len(parent.parameters))
            parent._rescale_norms(ones.index_copy(0, indices, factor.expand(len(indices))))


class _UncachedGradients(Gradients):
    """Keeps no norms and lets its source keep none. Factors and the limit are noted in the source."""

    def __init__(self, source: Gradients) -> None:
        super().__init__(source.parameters, source.names, source.sharding, source.weight_of)
        self._source = source
        self._factors = source._factors

    @property
    def limit(self) -> Tensor | float | None:
        return self._source.limit

    @limit.setter
    def limit(self, limit: Tensor | float | None) -> None:
        self._source.set_limit(limit)

    def norms(self, p: float = 2.0) -> Tensor:
        return self.norms_of([parameter.grad for parameter in self.parameters], p)

    def norm(self, p: float = 2.0) -> Tensor:
        return total_norm(self.norms(p), p)

    def subset(self, indices: Sequence[int]) -> Gradients:
        return self._source.subset(indices).uncached()

    def forget_norms(self) -> None:
        self._source.forget_norms()

    def _rescale_norms(self, factor: Tensor) -> None:
        self.forget_norms()


def scale_all_(gradients: Sequence[Tensor | None], factor: Tensor | float) -> None:
    """Multiply dense, sparse and sharded gradients in place, with one fused call for each kind."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        if gradient is not None:
            values = _writable(gradient)
            kinds.setdefault((values.device, values.dtype), []).append(values)
    for (device, dtype), same in kinds.items():
        if isinstance(factor, Tensor):
            torch._foreach_mul_(same, factor.to(device, torch.float64 if dtype is torch.float64 else torch.float32))
        elif dtype is torch.float32:
            # The CPU kernel wraps and converts a Python number anew for every tensor.
            torch._foreach_mul_(same, torch.full((), factor, dtype=dtype, device=device))
        else:
            torch._foreach_mul_(same, factor)


def _writable(gradient: Tensor) -> Tensor:
    """The memory behind a gradient. Scaling it scales the gradient, also with repeated sparse indices."""
    if type(gradient) is Tensor and gradient.layout is torch.strided:
        return gradient
    gradient = local(gradient)
    if gradient.layout is torch.strided:
        return gradient
    return gradient._values() if gradient.is_sparse else gradient.values()


def _summed(tensor: Tensor) -> Tensor:
    """Tensor parallelism can leave a gradient as partial sums, whose local norms mean nothing."""
    placements = getattr(tensor, "placements", ())
    if not any(place.is_partial() for place in placements):
        return tensor
    from torch.distributed.tensor import Replicate

    whole = [Replicate() if place.is_partial() else place for place in placements]
    return tensor.redistribute(placements=whole)  # type: ignore[attr-defined, no-any-return]
