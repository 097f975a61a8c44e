"""Telling replicas from parameters that only some ranks share, such as experts, in a model that is sharded."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.ops.foreach import is_plain
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.shards import Sharding

# Experts that start from one seed differ only in their gradients, and an expert may get no rows in a step.
TRIAL_STEPS = 3
# Kernels that add in no fixed order give replicas gradients that differ by less than this share.
ROUNDING = 0.01


class Replicas:
    """Counts the ranks that hold the same values, for each trained parameter that is not sharded.

    Every rank must make the same calls.

    Attributes:
        sharding: The given one, with those counts. It follows what `observe` learns.
    """

    def __init__(self, sharding: Sharding, parameters: Sequence[Tensor], ranks: ControlGroup) -> None:
        self._ranks = ranks
        self._copies = dict(sharding.known_copies)
        self.sharding = replace(sharding, known_copies=self._copies)
        self._whole = {
            place: parameter
            for place, parameter in enumerate(parameters)
            if sharding.is_whole(parameter) and parameter.requires_grad and _has_values(parameter)
        }
        self._steps: Counter[int] = Counter()
        norms = self._norms([parameter.detach() for parameter in self._whole.values()])
        counts, others = zip(*ranks.gather((len(parameters), norms)), strict=True)
        if len(set(counts)) > 1:
            raise ValueError(
                f"lightning_gradkit adds up each parameter's figures over the ranks, but these have {min(counts)} to "
                f"{max(counts)} parameters. Give each rank as many, as with an equal number of experts, or remove it."
            )
        self._exist = any(others)
        self._count(others, tolerance=0)

    def observe(self, gradients: Gradients, optimizer_index: int) -> None:
        """Compare the ranks' gradients, in an optimizer's first steps. This waits for the device."""
        self._steps[optimizer_index] += 1
        if self._exist and self._steps[optimizer_index] <= TRIAL_STEPS:
            stepped = set(map(id, gradients.parameters))
            norms = self._norms([each.grad if id(each) in stepped else None for each in self._whole.values()])
            self._count(self._ranks.gather(norms), ROUNDING)
            gradients.forget_norms()

    def _norms(self, tensors: Sequence[Tensor | None]) -> dict[int, float]:
        norms = Gradients(list(self._whole.values()), []).norms_of(tensors).tolist() if tensors else []
        return dict(zip(self._whole, norms, strict=True))

    def _count(self, by_rank: Sequence[dict[int, float]], tolerance: float) -> None:
        for place, parameter in self._whole.items():
            norms = [each.get(place, 0.0) for each in by_rank]
            if all(map(math.isfinite, norms)) and max(norms) - min(norms) > tolerance * max(norms):
                # Each expert has as many copies, so a larger group of equal norms is several that coincide.
                self._copies[id(parameter)] = math.gcd(self.sharding.copies(parameter), *Counter(norms).values())


def _has_values(parameter: Tensor) -> bool:
    return is_plain(parameter) and not (parameter.is_meta or nn.parameter.is_lazy(parameter))
