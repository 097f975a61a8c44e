"""Windows that close at a number of samples or tokens."""

import random

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_gradkit as kit
from tests.helpers import (
    Applied,
    MemoryLogger,
    Regressor,
    Tagger,
    assert_same_training,
    fit,
    loader,
    pack_warnings,
    plain_torch,
    regression,
    scheduler_steps,
    short_at,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel


def windows_of(batches, sizes, target):
    windows, total = [[]], 0
    for batch, size in zip(batches, sizes, strict=True):
        if total >= target:
            windows.append([])
            total = 0
        windows[-1].append(batch)
        total += size
    return windows


@pytest.mark.parametrize("seed", range(4))
def test_a_window_closes_at_the_first_batch_that_reaches_the_samples(seed):
    draw = random.Random(seed)
    sizes, target = [draw.randint(1, 6) for _ in range(10)], draw.randint(1, 14)
    batches, model, logger = regression(10, size=sizes), Regressor(), MemoryLogger()
    fit(model, batches, kit.GradientAccumulation(samples_per_step=target), max_epochs=2, logger=logger)
    windows = windows_of(batches, sizes, target) * 2
    assert_same_training(weights(model), plain_torch(Regressor(), windows), Regressor())
    assert logger.values("grad/window_items") == [sum(len(x) for x, _ in window) for window in windows]


@pytest.mark.parametrize("weight_by", ["auto", "tokens"])
def test_a_window_closes_at_the_first_batch_that_reaches_the_tokens(weight_by):
    counts = [3, 9, 20, 0, 11, 1, 5, 4]
    batches, model, logger = token_batches(counts), Tagger(), MemoryLogger()
    fit(model, batches, kit.GradientAccumulation(weight_by=weight_by, tokens_per_step=12), logger=logger)
    assert_same_training(weights(model), plain_torch(Tagger(), windows_of(batches, counts, 12)), Tagger())
    assert logger.values("grad/window_items") == [12, 20, 12, 9]


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_run_keeps_its_batch_size_on_more_ranks(kind):
    batches, alone = regression(12, size=[3, 1, 2, 2] * 3), Regressor()
    fit(alone, batches, kit.GradientAccumulation(samples_per_step=8))

    def train(rank):
        model = Regressor()
        trainer = fit(model, batches[rank::2], kit.GradientAccumulation(samples_per_step=8), **parallel(kind, model))
        return weights(model), trainer.global_step

    for found, steps in on_ranks(2, train):
        assert steps == 3
        assert_same_training(found, weights(alone), Regressor())


def test_ranks_with_uneven_tokens_close_together():
    counts = [2, 30, 1, 3, 9, 0, 4, 4, 1, 1]
    batches = token_batches(counts)

    def train(rank):
        model = Tagger()
        fit(model, batches[rank::2], kit.GradientAccumulation(tokens_per_step=12), **parallel("ddp"))
        return weights(model)

    for found in on_ranks(2, train):
        assert_same_training(found, plain_torch(Tagger(), [batches[:2], batches[2:6], batches[6:]]), Tagger())


def test_a_split_batch_counts_once():
    batches, model = regression(4, size=4), Regressor()
    short_at(model, {0: "backward", 3: "forward"}, fits=2)
    with pack_warnings():
        fit(model, batches, kit.GradientAccumulation(samples_per_step=8), kit.OOMSplit())
    assert_same_training(weights(model), plain_torch(Regressor(), [batches[:2], batches[2:]]), Regressor())


def test_schedulers_max_steps_and_validation_go_by_optimizer_steps():
    class Validated(Regressor):
        validations = 0

        def validation_step(self, batch, batch_idx):
            self.validations += 1

    sizes = [1, 2, 4, 6, 3, 3, 5, 5]
    batches, model = regression(8, size=sizes), Validated().using(scheduled=True)
    accumulation = kit.GradientAccumulation(samples_per_step=6)
    trainer = fit(model, batches, accumulation, val=loader(batches[:1]), val_check_interval=2, max_steps=3)
    assert (trainer.global_step, scheduler_steps(trainer), model.validations) == (3, 3, 3)
    assert trainer.fit_loop.epoch_loop.batch_progress.total.completed == 6


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_cycle_ends_on_the_last_step(ranks):
    class OneCycle(Regressor):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            self.planned = self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.planned)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train(rank):
        rows = torch.utils.data.TensorDataset(*regression(1, size=50)[0])
        model, accumulation = OneCycle(), kit.GradientAccumulation(samples_per_step=14)
        options = {**parallel("ddp"), "use_distributed_sampler": True} if ranks > 1 else {}
        trainer = fit(model, torch.utils.data.DataLoader(rows, batch_size=4), accumulation, max_epochs=3, **options)
        return model.planned, trainer.global_step

    assert (on_ranks(2, train) if ranks > 1 else [train(0)]) == [(12, 12)] * ranks


def test_steps_by_tokens_cannot_be_foreseen_without_max_steps():
    class Planning(Tagger):
        def configure_optimizers(self):
            self.planned = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    batches, model = token_batches([5] * 6), Planning()
    fit(model, batches, kit.GradientAccumulation(tokens_per_step=10), max_steps=2)
    assert model.planned == 2
    with pytest.warns(kit.GradKitWarning, match="max_steps"):
        fit(Planning(), batches, kit.GradientAccumulation(tokens_per_step=10))


def test_resuming_at_an_epochs_end_is_bit_identical(tmp_path):
    batches, straight, resumed = token_batches([3, 9, 20, 11, 1, 5]), Tagger(), Tagger()
    fit(straight, batches, kit.GradientAccumulation(tokens_per_step=12), max_epochs=2)
    fit(Tagger(), batches, kit.GradientAccumulation(tokens_per_step=12)).save_checkpoint(tmp_path / "run.ckpt")
    fit(resumed, batches, kit.GradientAccumulation(tokens_per_step=12), max_epochs=2, ckpt_path=tmp_path / "run.ckpt")
    assert torch.equal(weights(resumed), weights(straight))


def test_resuming_from_a_step_checkpoint_keeps_whole_windows(tmp_path):
    batches, logger = regression(12, size=2), MemoryLogger()
    saving = ModelCheckpoint(tmp_path, "run", every_n_train_steps=1)
    fit(
        Regressor(),
        batches,
        kit.GradientAccumulation(samples_per_step=6),
        saving,
        max_steps=1,
        enable_checkpointing=True,
    )
    accumulation = kit.GradientAccumulation(samples_per_step=6)
    fit(Regressor(), batches, accumulation, ckpt_path=tmp_path / "run.ckpt", logger=logger)
    assert logger.values("grad/window_items") == [6, 6, 6]


def test_manual_optimisation_steps_by_samples():
    class Manual(Regressor):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    sizes = [1, 2, 4, 6, 3, 1]
    batches, model, applied = regression(6, size=sizes), Manual(), Applied()
    fit(model, batches, kit.GradientAccumulation(samples_per_step=6), applied)
    assert_same_training(weights(model), plain_torch(Regressor(), windows_of(batches, sizes, 6)), Regressor())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "samples_per_step"),
        ({"batches": 2, "samples_per_step": 8}, "one of"),
        ({"samples_per_step": 8, "tokens_per_step": 8}, "one of"),
        ({"samples_per_step": 0}, "samples_per_step"),
        ({"tokens_per_step": 1.5}, "tokens_per_step"),
    ],
)
def test_exactly_one_size_is_needed(arguments, message):
    with pytest.raises(ValueError, match=message):
        kit.GradientAccumulation(**arguments)


def test_tokens_that_cannot_be_counted_are_explained():
    with pytest.raises(ValueError, match="label_key"):
        fit(Regressor(), regression(2), kit.GradientAccumulation(tokens_per_step=8))
