"""Noticing that a loss under DDP may be divided by a count that the ranks share, as DETR's is."""

from collections.abc import Callable
from typing import Any

from lightning_gradkit.batches.weighing import Weigher, stands_for_error
from lightning_gradkit.distributed.exchange import collectives_issued
from lightning_gradkit.ops.graph import has_graph
from lightning_gradkit.ops.losses import returned_loss
from lightning_gradkit.utils.patches import Patches


def watch_for_shared_counts(ddp: Any, weigher: Weigher, patches: Patches) -> None:
    def around_step(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        before = collectives_issued()
        output = original(*args, **kwargs)
        # Only `training_step` of automatic optimisation has to give one.
        is_due = ddp.module.automatic_optimization and ddp.module.trainer.training
        has_loss = has_graph(returned_loss(output)) or stands_for_error(output) or not is_due
        weigher.note_collective(has_made_one=collectives_issued() > before, has_loss=has_loss)
        return output

    patches.wrap(ddp, "_run_ddp_forward", around_step)
