"""One batch of manual optimisation, where `training_step` itself calls backward and step."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_gradkit.batches.trees import shapes
from lightning_gradkit.ops.memory import emptied, is_out_of_memory, release_memory
from lightning_gradkit.step.automatic import samples_in
from lightning_gradkit.step.context import Batch
from lightning_gradkit.step.recovery import Loss, Recovery, book
from lightning_gradkit.utils.patches import Patches

if TYPE_CHECKING:
    from lightning_gradkit.step.pipeline import Pipeline


def run_manual_batch(pipeline: "Pipeline", batch: Batch, run: Callable[[], Any]) -> Any:
    with Patches() as patches:
        if pipeline.acts:
            _hold_schedulers(pipeline, patches)
        if pipeline.manual_windows:
            pipeline.manual_windows.begin_batch(batch)
        return run() if pipeline.recovery is None else _surviving(pipeline, pipeline.recovery, batch, run)


def _hold_schedulers(pipeline: "Pipeline", patches: Patches) -> None:
    """A scheduler declared with `interval="step"` waits when its optimizer's step was skipped.

    The patch lasts for one `training_step`, because a scheduler's `state_dict` would pick it up.
    """

    def step(optimizer: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not pipeline.updater.was_skipped(optimizer):
            original(*args, **kwargs)

    for config in pipeline.host.trainer.lr_scheduler_configs:
        if config.interval == "step":
            patches.wrap(config.scheduler, "step", partial(step, config.scheduler.optimizer))


def _surviving(pipeline: "Pipeline", recovery: Recovery, batch: Batch, run: Callable[[], Any]) -> Any:
    """On lack of memory, give up the rest of the batch. Steps already taken stand, and none is repeated."""
    host = pipeline.host
    trainable = [(parameter, parameter.requires_grad) for parameter in pipeline.catalogue.parameters.values()]
    before = recovery.state.snapshot()
    backward_passes = pipeline.backward_passes
    try:
        output = run()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = emptied(error)
    else:
        recovery.dropped_in_a_row = 0
        return output

    phase = "backward" if pipeline.in_backward else "forward"
    pipeline.in_backward = False
    host.abandon_manual_batch(inside_step=pipeline.updater.take_interrupted())
    for parameter, requires_grad in trainable:
        parameter.requires_grad_(requires_grad)
    if pipeline.backward_passes != backward_passes:
        host.module.zero_grad(set_to_none=True)
    if not batch.steps:
        before.restore()
    release_memory(host.device, thorough=recovery.dropped_in_a_row > 0)

    batch.fate.kept = False
    recovery.dropped_in_a_row += 1
    data = batch.arguments.get("batch")
    event = pipeline.event(phase, shapes(data), "the rest of the batch was dropped", dropped=True)
    book(pipeline.ledger, [Loss(1, samples_in(data, pipeline.reader.size), event)], speak=True)
    pipeline.log_counters_soon()
    if recovery.exhausted:
        raise recovery.stop(event) from cause
    return {}
