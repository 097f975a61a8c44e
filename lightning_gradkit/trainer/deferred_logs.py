"""Holding `self.log` calls back until it is known that their batch counts."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_gradkit.batches.merging import weighted_mean
from lightning_gradkit.ops.tensors import on_one_device
from lightning_gradkit.trainer.logged_sizes import LoggedSize


@dataclass
class LogCall:
    hook: str
    name: str
    value: Tensor | Metric
    options: dict[str, Any]
    # What a Metric showed for its latest batch when it was logged.
    shown: Any = None
    size: LoggedSize = field(default_factory=LoggedSize)
    is_made: bool = False

    @property
    def involves_other_ranks(self) -> bool:
        synced = self.options.get("sync_dist") or isinstance(self.value, Metric)
        return bool(synced) and not self.options.get("rank_zero_only")


class DeferredLogs:
    """Sits on the seam below `self.log`, where values are validated, copied and tagged with their hook."""

    def __init__(self) -> None:
        self._calls: list[LogCall] | None = None
        self._log: Callable[..., None] | None = None
        self._sizes: dict[tuple[str, str], LoggedSize] = defaultdict(LoggedSize)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def intercept(self, original: Callable[..., None], fx: str, name: str, value: Any, **options: Any) -> None:
        self._log = original
        if self._calls is None:
            original(fx, name, value, **options)
            return
        if isinstance(value, Tensor) and not options.get("enable_graph"):
            value = value.detach()
        size = self._sizes[fx, name]
        size.note(options.get("batch_size"))
        self._calls.append(LogCall(fx, name, value, options, getattr(value, "_forward_cache", None), size))

    @contextmanager
    def holding(self) -> Iterator[list[LogCall]]:
        previous, self._calls = self._calls, []
        try:
            yield self._calls
        finally:
            self._calls = previous

    def release_on_read(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Wraps the reading of logged values, for a `training_step` that looks at what it has just logged."""
        self.release(self._calls or (), local_only=False)
        return original(*args, **kwargs)

    def release(self, calls: Sequence[LogCall], *, local_only: bool) -> None:
        """Make each call, once. With `local_only`, leave out those that a rank without this batch would not join."""
        for call in (call for call in calls if not call.is_made):
            call.is_made = True
            if self._log is not None and not (local_only and call.involves_other_ranks):
                _make(self._log, call)


def _make(log: Callable[..., None], call: LogCall) -> None:
    """A metric shows Lightning what it showed at the call, though the step may have gone on to update it."""
    if not isinstance(metric := call.value, Metric) or call.shown is None:
        log(call.hook, call.name, call.value, **call.options)
        return
    latest, metric._forward_cache = metric._forward_cache, call.shown
    log(call.hook, call.name, metric, **call.options)
    metric._forward_cache = latest


def merged_calls(
    chunks: Sequence[Sequence[LogCall]],
    weights: Sequence[float],
    sizes: Sequence[int],
    *,
    are_denominators: Callable[[Sequence[tuple[int, LogCall]]], bool],
    summed: bool = False,
    sound: Collection[int] = (),
) -> list[LogCall]:
    """The calls that the whole batch would have made, from those of its chunks.

    Args:
        chunks: Each chunk's calls.
        weights: Each chunk's share of a mean.
        sizes: Each chunk's samples.
        are_denominators: Whether the weights are known to be right for a value, given its call in each chunk.
        summed: Whether such a value is a sum.
        sound: The chunks whose data is sound, so that NaN in one of their values is taken for a mean over nothing.
    """
    alike: dict[tuple[str, int], list[tuple[int, LogCall]]] = {}
    for index, calls in enumerate(chunks):
        repeats: dict[str, int] = {}
        for call in calls:
            repeats[call.name] = repeats.get(call.name, 0) + 1
            alike.setdefault((call.name, repeats[call.name]), []).append((index, call))

    merged, samples = [], sum(sizes)
    for entries in alike.values():
        last = entries[-1][1]
        options = dict(last.options)
        shares = [0 if index in sound and is_nan(call.value) else weights[index] for index, call in entries]
        given = [call.options.get("batch_size") for _, call in entries]
        if None not in given and not last.size.is_fixed(given, [sizes[index] for index, _ in entries], samples):
            counts = [count or 0 for count in given]
            options["batch_size"] = sum(counts)
            # `batch_size=len(x)` weighs the batch in its epoch, and need not be what the value is a mean over.
            if sum(counts) != samples or isinstance(last.value, Metric) or not are_denominators(entries):
                shares = [
                    0 if _is_void(call, w) else n for (_, call), w, n in zip(entries, shares, counts, strict=True)
                ]
        if isinstance(last.value, Metric):
            shown = [call.shown for _, call in entries]
            mean = weighted_mean(shown, shares) if all(isinstance(value, Tensor) for value in shown) else None
            if mean is not None and last.value._forward_cache is last.shown:  # a later hook may log it again
                last.value._forward_cache = mean
            merged.append(LogCall(last.hook, last.name, last.value, options, mean))
            continue
        values: list[Any] = [call.value for _, call in entries]
        reduction = "sum" if summed and are_denominators(entries) else reduction_of(last)
        if reduction in ("sum", "max", "min"):
            value = getattr(torch, reduction)(torch.stack(on_one_device(values)))
        else:
            value = weighted_mean(values, shares)
        merged.append(LogCall(last.hook, last.name, value, options))
    return merged


def reduction_of(call: LogCall) -> str:
    return reduction_in(call.options)


def reduction_in(options: dict[str, Any]) -> str:
    reduction = options.get("reduce_fx", "mean")
    return str(getattr(reduction, "__name__", reduction)).lower()


def _is_void(call: LogCall, weight: float) -> bool:
    """Whether the value is a mean over nothing."""
    return not weight and is_nan(call.value)


def is_nan(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and bool(value.isnan())
