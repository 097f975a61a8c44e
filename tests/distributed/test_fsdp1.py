"""What FSDP1's CPU offload adds to recovery. `test_faults.py` checks its gradients under random failures."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_gradkit import OOMSplit
from tests.helpers import Regressor, fit, flat, regression, relative_error, short_at
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


class Uneven(Regressor):
    """One layer is frozen, one is edited before the first pass, and with `spare` one is never called."""

    def __init__(self, spare):
        super().__init__()
        torch.manual_seed(0)
        self.spare = nn.Linear(3, 3) if spare else None
        self.middle.requires_grad_(False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, weight_decay=0.5)

    def on_train_epoch_start(self):
        with torch.no_grad():
            for parameter in self.last.parameters():
                parameter.fill_(0.25)


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("use_orig_params", [True, False])
def test_frozen_unused_and_edited_layers_train_as_without_offload_and_failures(use_orig_params, window):
    def run(rank):
        found = []
        for offload in (True, False):
            model = Uneven(spare=use_orig_params)
            short_at(model, {1: "backward"} if rank and offload else {}, fits=4)
            options = parallel("fsdp1", use_orig_params=use_orig_params, cpu_offload=offload)
            callbacks = [OOMSplit()] if offload else []
            trainer = fit(model, regression(4, seed=rank), *callbacks, accumulate_grad_batches=window, **options)
            assert trainer.callback_metrics.get("grad/split_batches", 0) == 2 * offload
            with FullyShardedDataParallel.summon_full_params(trainer.strategy.model):
                found.append(flat(model.parameters()))
        return relative_error(*found)

    assert max(on_ranks(2, run)) < 1e-5
