"""Noticing that a loss under DDP may be divided by a count that the ranks share, as DETR's is."""

from collections.abc import Callable

from torch.nn.parallel import DistributedDataParallel

from lightning_gradkit.batches.weighing import Weigher
from lightning_gradkit.distributed.exchange import collectives_issued
from lightning_gradkit.utils.patches import Patches


def watch_for_shared_counts(ddp: DistributedDataParallel, weigher: Weigher, patches: Patches) -> None:
    def around_step(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        before = collectives_issued()
        output = original(*args, **kwargs)
        weigher.note_collective(has_made_one=collectives_issued() > before)
        return output

    patches.wrap(ddp, "_run_ddp_forward", around_step)
