"""The gradients of one optimizer step, measured once and shared by all who ask."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.ops.census import count_values
from lightning_gradkit.ops.foreach import kinds, multiply_all_, multiply_each_
from lightning_gradkit.ops.norms import tensor_norms, total_norm
from lightning_gradkit.ops.quantised import is_quantised
from lightning_gradkit.ops.rules import EPS, clip_factor
from lightning_gradkit.ops.shards import Sharding, all_reduce_, is_partial, placed_like, summed
from lightning_gradkit.ops.tensors import as_real, as_stored, is_cpu, is_dtensor, local, main_device, stored_values
from lightning_gradkit.ops.units import clip_all_units_
from lightning_gradkit.utils.devices import to_device, wide_dtype
from lightning_gradkit.utils.messages import attempt


class Gradients:
    """The unscaled, fully accumulated gradients of some parameters.

    Norms are those of the whole tensors, also where this rank holds only shards. They are float64
    tensors on `device`, so using them does not wait for an accelerator.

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
        device: torch.device | None = None,
    ) -> None:
        self.parameters = parameters
        self.names = names
        self.sharding = sharding
        self.weight_of = weight_of
        if device is not None:
            self.device = device
        self._factors: list[Tensor] = []
        self._norms: dict[float, Tensor] = {}
        self._totals: dict[float, Tensor] = {}
        # The factors since the norms were taken. Most steps never ask for them again.
        self._since_norms: list[Tensor | float] = []
        self._parent: tuple[Gradients, Tensor] | None = None
        self._ceiling = math.inf

    @cached_property
    def device(self) -> torch.device:
        """The first accelerator that holds a parameter, or else the CPU."""
        return main_device(self.parameters)

    def norms(self, p: float = 2.0) -> Tensor:
        """The p-norm of each parameter's gradient."""
        while self._since_norms:
            factor = self._since_norms.pop(0)
            self._norms = {each: norms * factor for each, norms in self._norms.items()}
        if p not in self._norms:
            if self._parent is not None and p in self._parent[0]._norms:
                self._norms[p] = self._parent[0].norms(p)[self._parent[1]]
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
        dtype = wide_dtype(self.device)
        factor = factor if isinstance(factor, Tensor) else torch.tensor(factor, dtype=dtype)
        factor = to_device(factor, self.device, dtype)
        if factor.dim() and factor.shape != (len(self.parameters),):
            raise ValueError(
                f"`factor` has shape {tuple(factor.shape)}. Give one number, or a vector with one for each of the "
                f"{len(self.parameters)} parameters."
            )
        self._factors.append(factor.min() if factor.dim() else factor)
        number = factor.item() if not factor.dim() and is_cpu(self.device) else None
        if number == 1:
            return
        if self.sharding is not None:
            # A factor goes through a sum or a mean of terms, but not through their product or maximum.
            self._place_as_weights(lambda gradient: is_partial(gradient) and not _is_linear(gradient))
        if factor.dim():
            rows = [row for row, parameter in enumerate(self.parameters) if parameter.grad is not None]
            multiply_each_(_writable([self.parameters[row].grad for row in rows]), factor, rows)
        else:
            scale_all_([parameter.grad for parameter in self.parameters], factor if number is None else number)
        self._rescale_norms(factor.abs() if number is None else abs(number))

    def note_ceiling(self, norm: float) -> None:
        """The host has read a number that the total 2-norm does not exceed. It must be the same on all ranks."""
        self._ceiling = norm

    def clip_norm_(self, norm: Tensor, limit: Tensor | float, p: float) -> None:
        """Scale the gradients from their p-norm down to `limit`. A ceiling below that spares a pass over them."""
        ceiling = self._ceiling if self._parent is None else self._parent[0]._ceiling
        if p == 2 and not isinstance(limit, Tensor) and ceiling + EPS < limit:
            self._factors.append(torch.ones_like(norm))
        else:
            self.scale_(clip_factor(norm, limit))

    def clamp_(self, limit: float) -> None:
        """Limit every value to the range from `-limit` to `limit`."""
        self._place_as_weights(is_partial)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        for gradient in gradients:
            if gradient.is_sparse:
                gradient.data = gradient.coalesce()
        for kind in kinds([as_real(as_stored(values)) for values in _writable(gradients)]):
            torch._foreach_clamp_min_(kind.tensors, -limit)
            torch._foreach_clamp_max_(kind.tensors, limit)
        self.forget_norms()

    def clip_units_(self, ratio: float, eps: float, exclude: Collection[str] = ()) -> None:
        """Limit each unit's gradient norm to `ratio * max(its weight norm, eps)`, except in the named parameters."""
        self._place_as_weights(is_dtensor)
        members = zip(self.names, self.parameters, self.weights, strict=True)
        pairs = [(p.grad, weight) for name, p, weight in members if p.grad is not None and name not in exclude]
        clip_all_units_([gradient for gradient, _ in pairs], [weight for _, weight in pairs], ratio, eps)
        self.forget_norms()

    @cached_property
    def weights(self) -> list[Tensor]:
        """The values that the optimizer updates: fp32 masters where the model's weights are half."""
        return [self.weight_of(parameter) for parameter in self.parameters]

    def subset(self, indices: Sequence[int]) -> "Gradients":
        """A view of some of the gradients, which keeps this object's norms current."""
        parameters, names = [self.parameters[i] for i in indices], [self.names[i] for i in indices]
        part = Gradients(parameters, names, self.sharding, self.weight_of, self.device)
        part._parent = (self, to_device(torch.tensor(indices, dtype=torch.long), self.device))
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
        self._norms, self._totals, self._since_norms, self._ceiling = {}, {}, [], math.inf
        if self._parent is not None:
            self._parent[0].forget_norms()

    def norms_of(self, tensors: Sequence[Tensor | None], p: float = 2.0) -> Tensor:
        """The whole norms of tensors that are sharded as the parameters are."""
        plain = _all_dense([tensor for tensor in tensors if tensor is not None])
        if not plain and any(p.grad is not None and is_quantised(local(p.grad)) for p in self.parameters):
            raise TypeError("A gradient that is quantised can't be measured. Keep the gradients in floats.")
        norms = tensor_norms(tensors if plain else _whole_values(tensors), p, self.device)
        if self.sharding is None:
            return norms
        return self.sharding.whole_norms(norms, list(map(placed_like, tensors, self.parameters)), p)

    def fractions(self) -> tuple[Tensor, Tensor]:
        """The shares of gradient values that are not finite, and that are zero; NaN if some rank could not count."""
        # A finite norm proves that every value is finite, but only the host can use that for free.
        all_finite = is_cpu(self.device) and bool(self.norm().isfinite())
        present = [parameter for parameter in self.parameters if parameter.grad is not None]
        by_copies: dict[int, list[Tensor]] = {}
        for parameter, gradient in zip(present, summed([p.grad for p in present]), strict=True):  # type: ignore[misc]
            copies = self.sharding.copies(placed_like(gradient, parameter)) if self.sharding else 1
            by_copies.setdefault(copies, []).append(gradient)
        totals = torch.zeros(4, dtype=torch.long, device=self.device)
        for copies, gradients in by_copies.items():
            # Weighted so that the sum over ranks is the world size times the truth, which keeps to integers.
            weight = self.sharding.world_size // copies if self.sharding else 1
            totals[0].add_(weight * sum(local(gradient).numel() for gradient in gradients))
            count = partial(count_values, list(map(stored_values, gradients)), self.device, all_finite=all_finite)
            if (counts := attempt("The share of zeros in the gradient", count)) is None:
                totals[3].add_(1)
            else:
                totals[1:3].add_(counts, alpha=weight)
        size, nonzero, not_finite, failures = all_reduce_(totals) if self.sharding else totals
        shares = torch.stack([not_finite, size - nonzero]).to(wide_dtype(self.device)) / size.clamp(min=1)
        shares.masked_fill_(failures > 0, torch.nan)
        return shares[0], shares[1]

    def _place_as_weights(self, wanted: Callable[[Tensor], bool]) -> None:
        """Give the gradients that are `wanted` their parameter's placements, which adds up partial sums."""
        misplaced: list[Any] = [
            parameter
            for parameter in self.parameters
            if is_dtensor(parameter)
            and parameter.grad is not None
            and parameter.grad.placements != parameter.placements  # type: ignore[attr-defined]
            and wanted(parameter.grad)
        ]
        for parameter, gradient in zip(misplaced, summed([parameter.grad for parameter in misplaced]), strict=True):
            parameter.grad = gradient.redistribute(placements=parameter.placements).detach()  # type: ignore[attr-defined]

    def _rescale_norms(self, factor: Tensor | float) -> None:
        self._totals, self._ceiling = {}, math.inf
        if self._norms:
            self._since_norms.append(factor)
        if self._parent is not None:
            parent, indices = self._parent
            ones = torch.ones(len(parent.parameters), dtype=wide_dtype(self.device), device=self.device)
            parent._rescale_norms(ones.index_copy(0, indices, ones[: len(indices)] * factor))


class _UncachedGradients(Gradients):
    """Keeps no norms and lets its source keep none. Factors and the limit are noted in the source."""

    def __init__(self, source: Gradients) -> None:
        super().__init__(source.parameters, source.names, source.sharding, source.weight_of, source.device)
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

    def _rescale_norms(self, factor: Tensor | float) -> None:
        self.forget_norms()


def scale_all_(gradients: Sequence[Tensor | None], factor: Tensor | float) -> None:
    """Multiply dense, sparse and sharded gradients in place, with one fused call for each kind."""
    multiply_all_(_writable(gradients), factor)


def _writable(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """The memory behind each gradient. Scaling it scales the gradient, also with repeated sparse indices."""
    present = [gradient for gradient in gradients if gradient is not None]
    return present if _all_dense(present) else list(map(_memory, present))


def _all_dense(tensors: list[Tensor]) -> bool:
    """Whether none is sparse or sharded. With thousands of tensors, a loop in Python would show in a step's time."""
    return set(map(type, tensors)) <= {Tensor} and set(map(attrgetter("layout"), tensors)) <= {torch.strided}


def _memory(gradient: Tensor) -> Tensor:
    gradient = local(gradient)
    if gradient.layout is torch.strided:
        return gradient
    return gradient._values() if gradient.is_sparse else gradient.values()


def _whole_values(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    values = map(stored_values, summed([tensor for tensor in tensors if tensor is not None]))
    return [None if tensor is None else next(values) for tensor in tensors]


def _is_linear(gradient: Any) -> bool:
    return all(place.reduce_op in ("sum", "avg") for place in gradient.placements if place.is_partial())
