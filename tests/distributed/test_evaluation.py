"""Validation, test and predict on ranks that wait for each other, against the same loops without a failure."""

import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torchmetrics
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.distributed.faults import FailAt
from tests.distributed.test_faults import SETUPS, Network, all_weights
from tests.helpers import VOCABULARY, loader, make_trainer, out_of_memory, pack_warnings, token_batches
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:predict returned None", "ignore:.*can't tell")

SHARDED = ["fsdp2", "fsdp1", "fsdp1 flat", "fsdp2 hybrid", "tensor parallel"]


class Evaluated(Network):
    """A pass of more than `fits` rows fails: at a random operator, or at its end, when peers have finished."""

    def __init__(self, shard=None, fits=99, rng=None):
        super().__init__()
        self.shard, self.fits, self.rng = shard, fits, rng
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=VOCABULARY, ignore_index=-100)
        self.collected, self.rows = [], 0

    def configure_model(self):
        shard, self.shard = self.shard, None
        if shard is not None:
            shard(self)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)

    def predict_step(self, batch, batch_idx=0, dataloader_idx=0):
        fails = len(batch["tokens"]) > self.fits
        with FailAt(self.rng.randint(1, 60)) if fails and self.rng else nullcontext():
            logits = self(batch["tokens"])
        if fails:
            raise out_of_memory()
        self.collected.append(logits)
        self.rows += len(logits)
        return logits

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits, labels = self.predict_step(batch).flatten(0, 1), batch["labels"].flatten()
        self.accuracy.update(logits, labels)
        values = {"loss": F.cross_entropy(logits, labels), "accuracy": self.accuracy}
        self.log_dict(values, sync_dist=True, batch_size=len(batch["tokens"]))

    test_step = validation_step


def data(seed, sizes):
    return loader([token_batches([3 * size], 10 * seed + size, size, 4)[0] for size in sizes])


@pytest.mark.parametrize("name", SHARDED)
@pytest.mark.parametrize("loop", ["validate", "test", "predict"])
def test_a_sharded_loop_that_one_rank_splits_gives_what_the_whole_one_gives(name, loop):
    setup = SETUPS[name]
    size = setup.sizes[0]
    copies = setup.copies or size

    def run(rank):
        def evaluate(model, *callbacks):
            # A rank with one row has no part for some passes.
            loaders = [data(rank // copies, [7, 1, 5, 8] if rank // copies else [1, 6, 3, 8]) for _ in range(2)]
            found = getattr(make_trainer(*callbacks, **setup.trainer_options(size, copies)), loop)(model, loaders)
            return found, torch.cat(model.collected), model.rows

        with pack_warnings() as texts:
            found = evaluate(Evaluated(setup.shard, 2 if rank == 1 else 99, random.Random(loop)), kit.OOMSplit())
        assert any("chunks" in text for text in texts) == (rank == 1)
        torch.testing.assert_close(found, evaluate(Evaluated(setup.shard)), rtol=1e-5, atol=1e-6)

    on_ranks(size, run)


@pytest.mark.parametrize("name", SHARDED)
def test_a_split_in_the_sanity_check_or_in_mid_window_leaves_training_as_it_was(name):
    setup = SETUPS[name]
    size = setup.sizes[0]
    copies = setup.copies or size

    def run(rank):
        def train(model):
            options = {"num_sanity_val_steps": 1, "val_check_interval": 1, "accumulate_grad_batches": 2}
            trainer = make_trainer(kit.OOMSplit(), **options, **setup.trainer_options(size, copies))
            trainer.fit(model, data(rank // copies, [2, 3, 4, 5]), data(9 + rank // copies, [4, 6]))
            return all_weights(trainer), trainer.callback_metrics["loss"], model.rows

        with pack_warnings():
            found = train(Evaluated(setup.shard, 2 if rank == 0 else 99, random.Random(name)))
        torch.testing.assert_close(found, train(Evaluated(setup.shard)), rtol=1e-5, atol=1e-6)

    on_ranks(size, run)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_split_in_inference_mode(kind):
    """Lightning evaluates in that mode on NCCL, but not on gloo."""

    def run(rank):
        def predict(model, *callbacks):
            return make_trainer(*callbacks, **parallel(kind, model)).predict(model, data(rank, [7, 5]))

        wanted, not_gloo = predict(Evaluated()), "lightning.pytorch.loops.utilities._distributed_is_initialized"
        with mock.patch(not_gloo, return_value=False), pack_warnings() as texts:
            found = predict(model := Evaluated(fits=2 if rank else 99), kit.OOMSplit())
        assert (model.collected[0].is_inference(), bool(texts)) == (True, rank == 1)
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)

    on_ranks(2, run)


@pytest.mark.parametrize(("kind", "callback"), [("ddp", kit.OOMSkip), ("fsdp2", kit.OOMSkip), ("fsdp2", kit.OOMSplit)])
def test_all_ranks_drop_a_batch_together_and_say_so(kind, callback):
    def run(rank):
        def validate(model, sizes, *callbacks):
            return make_trainer(*callbacks, **parallel(kind, model)).validate(model, data(rank, sizes)), model.rows

        options = {"min_chunk_size": 4} if callback is kit.OOMSplit else {}
        with pack_warnings() as texts:
            found = validate(Evaluated(fits=4 if rank else 99), [3, 6, 4], callback(**options))
        assert f"dropped 6 samples on rank {rank}" in texts[-1]
        torch.testing.assert_close(found, validate(Evaluated(), [3, 4]))

    on_ranks(2, run)


@pytest.mark.parametrize("loop", ["validate", "predict"])
def test_ranks_with_different_numbers_of_batches_do_not_wait_for_each_other(loop):
    def run(rank):
        def evaluate(*callbacks):
            loaders = [data(rank, [3] * (1 + 2 * rank)), data(rank, [2] * (3 - rank))]
            return getattr(make_trainer(*callbacks, **parallel("ddp")), loop)(Evaluated(), loaders)

        torch.testing.assert_close(evaluate(kit.OOMSkip()), evaluate())

    on_ranks(2, run)


def test_another_error_on_one_rank_ends_the_loop_on_all():
    class Faulty(Evaluated):
        def forward(self, tokens):
            if self.global_rank == 1:
                raise KeyError("the user's own")
            return super().forward(tokens)

    def run(rank):
        model = Faulty()
        with pytest.raises(KeyError if rank else RuntimeError, match="the user's own"):
            make_trainer(kit.OOMSplit(), **parallel("fsdp2", model)).validate(model, data(rank, [3]))

    on_ranks(2, run)


def test_under_ddp_a_step_with_a_collective_ends_the_run_on_all_ranks():
    class Gathering(Evaluated):
        def validation_step(self, batch):
            if len(batch["tokens"]) > self.fits:
                raise out_of_memory()
            self.all_gather(torch.ones(()))

    def run(rank):
        trainer = make_trainer(kit.OOMSplit(), **parallel("ddp"))
        with pytest.raises(RuntimeError) as ending:
            trainer.validate(Gathering(fits=2 if rank else 99), loader(token_batches([9], rank)))
        return str(ending.value)

    assert "its step makes a collective call" in on_ranks(2, run)[1]
