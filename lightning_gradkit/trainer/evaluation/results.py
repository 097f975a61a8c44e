"""What the chunks of a batch gave, and what the whole batch would have."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from lightning_gradkit.batches.merging import merged
from lightning_gradkit.batches.weighing import Chunk
from lightning_gradkit.ops.observed_means import ObservedMeans
from lightning_gradkit.trainer.deferred_logs import LogCall, is_nan, merged_calls


@dataclass(frozen=True)
class Result:
    """One step's output, its `self.log` calls, and for part of a batch the means that it took."""

    chunk: Chunk
    output: object
    calls: list[LogCall]
    means: ObservedMeans | None


def _denominators(results: Sequence[Result], values: Sequence[object]) -> list[float] | None:
    """A value's own denominator in each chunk, if every chunk shows one."""
    counts = [r.means.denominator_of(value) if r.means else None for r, value in zip(results, values, strict=True)]
    known = [count for count in counts if count is not None]
    return known if len(known) == len(results) else None


def _weights(results: Sequence[Result], values: Sequence[object]) -> list[float]:
    if denominators := _denominators(results, values):
        return denominators
    is_void = [
        is_nan(v) and r.means is not None and r.means.has_empty_mean for r, v in zip(results, values, strict=True)
    ]
    return [0 if void else result.chunk.samples for result, void in zip(results, is_void, strict=True)]


def whole_calls(results: Sequence[Result]) -> list[LogCall]:
    if len(results) == 1:
        return results[0].calls
    samples = sum(result.chunk.samples for result in results)
    calls = []
    for name in dict.fromkeys(call.name for result in results for call in result.calls):
        alike = [[call for call in result.calls if call.name == name] for result in results]
        values = [each[-1].value if each else None for each in alike]
        is_known = partial(_shows_denominator, results)
        calls += merged_calls(alike, _weights(results, values), samples, are_denominators=is_known)
    return calls


def _shows_denominator(results: Sequence[Result], calls: Sequence[tuple[int, LogCall]]) -> bool:
    return len(calls) == len(results) and _denominators(results, [call.value for _, call in calls]) is not None


def whole_output(results: Sequence[Result]) -> object:
    if len(results) == 1:
        return results[0].output
    outputs, sizes = [result.output for result in results], [result.chunk.samples for result in results]
    join = partial(merged, sizes=sizes, chunks=[result.chunk.data for result in results])
    dicts = [output for output in outputs if type(output) is dict]
    if len(dicts) < len(outputs) or any(each.keys() != dicts[0].keys() for each in dicts):
        return join(outputs, weights=_weights(results, outputs))
    columns = {key: [each[key] for each in dicts] for key in dicts[0]}
    return {
        key: join([{key: v} for v in values], weights=_weights(results, values))[key] for key, values in columns.items()
    }
