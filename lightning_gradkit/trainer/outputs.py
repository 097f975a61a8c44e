"""What `training_step` would have returned and logged for a whole batch, from the chunks that it ran in."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.batches.merging import merged
from lightning_gradkit.batches.weighing import stands_for_error
from lightning_gradkit.core.batch import ChunkResult, MicroBatchResult
from lightning_gradkit.ops.losses import as_scalar
from lightning_gradkit.trainer.deferred_logs import LogCall, merged_calls
from lightning_gradkit.trainer.log_order import LogOrder


def batch_output(result: MicroBatchResult, counting: Counting, order: LogOrder) -> tuple[object, list[LogCall]]:
    """The output and the `self.log` calls. A mean over nothing is NaN, and must reach neither."""
    chunks = [chunk for chunk in result.chunks if chunk.forward.output is not None]
    if len(result.chunks) == 1 and (result.count or not chunks):
        own = _calls(result.chunks[0])
        return result.chunks[0].forward.output, order.sorted(own, [own])
    if not chunks:
        return None, []
    outputs = [_as_dict(chunk.forward.output) for chunk in chunks]
    if not result.count:
        return {**outputs[0], "loss": torch.zeros_like(outputs[0]["loss"])}, []
    if failed := next(filter(stands_for_error, outputs), None):  # the others' rows would not match the batch
        return failed, []
    losses: list[Tensor] = [output.pop("loss") for output in outputs]
    counts = [chunk.weight.count for chunk in chunks]
    sizes = [chunk.samples for chunk in chunks]
    output = merged(outputs, sizes, counts, [chunk.data for chunk in chunks])
    per_sample = any(loss.numel() > 1 for loss in losses)  # which an overridden `backward` reduces
    output["loss"] = torch.cat(losses) if per_sample else _loss(chunks, 1.0 if counting.summed else result.count)
    if counting.weight_by == "output":
        output[counting.count_key] = sum(part[counting.count_key] for part in outputs)
    summed = counting.summed or any(chunk.weight.factor != chunk.weight.count for chunk in chunks)
    calls, is_loss = list(map(_calls, chunks)), partial(_is_loss, losses)
    sound = [index for index, loss in enumerate(losses) if loss.isfinite().all()] if any(calls) else []
    whole = merged_calls(calls, counts, sizes, are_denominators=is_loss, summed=summed, sound=sound)
    return output, order.sorted(whole, calls)


def _is_loss(losses: Sequence[Tensor], calls: Sequence[tuple[int, LogCall]]) -> bool:
    """`self.log` has copied the value, so only its number tells."""
    pairs = ((cast(Tensor, call.value).item(), as_scalar(losses[index]).item()) for index, call in calls)
    return all(value == loss or math.isnan(loss) for value, loss in pairs)


def _as_dict(output: object) -> dict[str, Any]:
    return dict(output) if isinstance(output, Mapping) else {"loss": output}


def _calls(chunk: ChunkResult) -> list[LogCall]:
    return cast("list[LogCall]", chunk.forward.logs)


def _loss(chunks: Sequence[ChunkResult], divisor: float) -> Tensor | int:
    return sum(chunk.loss * (chunk.weight.factor / divisor) for chunk in chunks if chunk.loss is not None)
