import pytest
import torch

import lightning_gradkit as kit
from lightning_gradkit import DivergenceRollback
from tests.callbacks.rollbacks import run
from tests.healing import Classifier, Damage, blobs, changed, shifted
from tests.helpers import (
    Regressor,
    fit,
    out_of_memory,
    pack_warnings,
    regression,
    sgd,
    weights,
)
from tests.ranks import on_ranks, parallel


# torch's own import of ZeroRedundancyOptimizer gives this.
@pytest.mark.filterwarnings("ignore:`torch.jit.(script|interface)` is deprecated")
@pytest.mark.parametrize("kind", ["ddp", "ddp accumulating", "zero", "fsdp2", "fsdp2 root on disk"])
def test_all_ranks_go_back_together(kind):
    def rank_run(rank):
        model, size = Classifier(norm=kind.startswith("ddp")), 2 if "accumulating" in kind else 1
        if kind == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            model.using(lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=0.03))
        options = parallel("fsdp2" if "fsdp2" in kind else "ddp", model)
        if "root" in kind:
            model.first, model.last, model.net = None, None, Classifier()
            model.forward, model.last = model.net.__call__, model.net.last
            type(model).configure_model = lambda self: torch.distributed.fsdp.fully_shard(
                self.net, mesh=self.device_mesh["data_parallel"]
            )
        # Only one rank is hit, first by a NaN and then by wrong labels.
        batches = changed(blobs(90 * size, rank), range(56 * size, 76 * size) if rank else (), shifted)
        callbacks = [Damage(25 * size, rank=1), *([kit.GradientAccumulation(2), kit.GradientGuard()] * (size - 1))]
        rollback = DivergenceRollback(20, lr_factor=0.9, dirpath="kept" if "disk" in kind else None)
        events, texts = run(model, batches, *callbacks, rollback=rollback, **options)
        return events, [text for text in texts if "DivergenceRollback" in text], weights(model)

    (events, texts, found), (other_events, other_texts, other) = on_ranks(2, rank_run)
    assert [restored for _, restored in events] == [20, 46]
    assert (other_events, len(texts), other_texts) == (events, 2, [])
    assert torch.equal(found, other)


@pytest.mark.parametrize("failure", [out_of_memory, lambda: RuntimeError("element 0 does not require grad")])
@pytest.mark.parametrize("kind", ["ddp", "ddp all_gather", "fsdp2"])
def test_a_replay_that_fails_on_one_rank_is_given_up_on_all(kind, failure):
    def trained(rank, *callbacks):
        class Gathering(Regressor):
            failures = 0

            def loss(self, batch):
                if rank and not torch.is_grad_enabled() and self.global_step == 35:
                    type(self).failures += 1
                    raise failure()
                if "all_gather" in kind:
                    self.all_gather(torch.ones(3))
                return super().loss(batch)

        model = Gathering().using(sgd(1e-3))
        batches = [(x, y + 5 * (index >= 30)) for index, (x, y) in enumerate(regression(45, seed=rank))]
        with pack_warnings():
            fit(model, batches, kit.OOMSplit(), *callbacks, **parallel(kind.split()[0], model))
        return weights(model), model.failures

    ranks = on_ranks(2, lambda rank: (trained(rank), trained(rank, DivergenceRollback(20))))
    assert all(torch.equal(without, found) for (without, _), (found, _) in ranks)
    assert ranks[1][1][1] == 1
