"""The learning rate, and whether it explains a divergence."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.ops.tensors import is_cpu
from lightning_gradkit.report.run import Run
from lightning_gradkit.report.series import RATE

# No linear warm-up multiplies the rate by this much from one span of steps to the next, once it is under way.
JUMP = 3
# A jump may come this many steps before the loss shows it. In as many first steps, it is taken for a warm-up.
LAG = 20


def highest_rate(groups: Sequence[Mapping[str, object]]) -> Tensor | float | None:
    """The highest among parameter groups, without a read of the device; None if the optimizer sets its own."""
    rates = [rate for group in groups if isinstance(rate := group.get("lr"), (Real, Tensor))]
    remote = [rate.detach().reshape(()) for rate in rates if isinstance(rate, Tensor) and not is_cpu(rate.device)]
    highest = max((float(rate) for rate in rates if not isinstance(rate, Tensor) or is_cpu(rate.device)), default=None)
    if remote:
        return torch.stack([rate.to(remote[0].device) for rate in remote]).max().clamp(min=highest or 0.0)
    return highest


def after_rate_jump(run: Run, suffix: str, first: float, last: float) -> str:
    """What to try, if the learning rate jumped far above all it had been between these steps. Otherwise nothing."""
    rates = run.curves.of(RATE).get(suffix)
    if rates is None:
        return ""
    before, after, steps = np.maximum.accumulate(rates.peaks)[:-1], rates.peaks[1:], rates.steps[1:]
    is_near = (steps + rates.width > max(first - LAG, LAG)) & (steps <= last)
    jumps = np.flatnonzero(is_near & (after > JUMP * before) & (before > 0))
    if not len(jumps):
        return ""
    return (
        f"The likely cause is the learning rate, which jumped from {before[jumps[0]]:.3g} to {after[jumps[0]]:.3g} at "
        f"step {int(steps[jumps[0]]):,}. Check the scheduler, and lower its peak or rise to it slowly."
    )
