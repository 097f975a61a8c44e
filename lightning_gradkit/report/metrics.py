"""Metrics by group, from the metrics by parameter on a record."""

import math
from collections.abc import Mapping, Sequence

Positions = Mapping[str, Sequence[int]]


def by_group(norms: Sequence[float], groups: Positions) -> dict[str, float]:
    return {group: math.hypot(*[norms[index] for index in members]) for group, members in groups.items()}


def update_ratios(updates: Sequence[float], weights: Sequence[float], groups: Positions) -> dict[str, float]:
    """The norm of the change over the norm of the weights before it. Weights of zero have no ratio."""
    sizes = by_group(weights, groups)
    return {group: change / sizes[group] for group, change in by_group(updates, groups).items() if sizes[group]}
