"""No checkpoint with NaN takes the place of a good one."""

import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint

from lightning_gradkit import DivergenceRollback, GradientGuard, GradKitPrecision, GradKitWarning
from lightning_gradkit.ops.tensors import local
from tests.healing import Classifier, Damage, blobs
from tests.helpers import Regressor, fit, pack_warnings, poisoned, regression
from tests.ranks import on_ranks, parallel

pytestmark = [
    pytest.mark.filterwarnings("ignore:GradientGuard skipped"),
    pytest.mark.filterwarnings("ignore:.*was called without a model"),  # OnExceptionCheckpoint looks for its file
    pytest.mark.filterwarnings("ignore:.*there is no last checkpoint"),
]


@pytest.mark.parametrize("weights_only", [False, True])
def test_no_checkpoint_holds_a_nan_that_the_update_wrote(weights_only):
    class Spoiling(Regressor):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure)
            if batch_idx == 3:
                self.first.weight.data[0, 0] = math.nan

    saving = ModelCheckpoint("saved", save_weights_only=weights_only, every_n_train_steps=2)
    with pytest.raises(RuntimeError, match="has been written into first.weight"):
        fit(Spoiling(), regression(6), GradientGuard(), saving, enable_checkpointing=True)
    (path,) = Path("saved").iterdir()
    assert torch.load(path)["state_dict"]["first.weight"].isfinite().all()


class SpoiledAtBatch3(Regressor):
    def __init__(self, checks_itself, spoils=True):
        super().__init__()
        self.checks_itself, self.spoils = checks_itself, spoils

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            local(self.first.weight.data)[0, 0] = math.nan if self.spoils else 0
            assert not self.checks_itself


def savers():
    found = [ModelCheckpoint("saved", save_last=True, every_n_train_steps=2), OnExceptionCheckpoint("saved")]
    found[0].save_on_exception = True  # an argument since Lightning 2.5.3
    return found


def assert_unpatched(trainer):
    assert not any("on_exception" in vars(each) for each in (*trainer.callbacks, trainer.strategy))
    assert "save_checkpoint" not in vars(trainer)


@pytest.mark.parametrize(
    ("piece", "error"),
    [(GradientGuard, RuntimeError), (GradientGuard, AssertionError), (DivergenceRollback, AssertionError)],
)
def test_nor_does_one_that_is_saved_for_the_error_that_follows(piece, error):
    model = SpoiledAtBatch3(error is AssertionError)
    with pytest.raises(error):
        fit(model, regression(6), piece(), *savers(), enable_checkpointing=True)
    assert [torch.load(path)["global_step"] for path in Path("saved").iterdir()] == [2, 2]
    assert_unpatched(model.trainer)


@pytest.mark.parametrize("piece", [GradientGuard, DivergenceRollback])
@pytest.mark.parametrize("spoiled_rank", [1, None])
def test_nor_if_only_one_ranks_shard_holds_it(piece, spoiled_rank):
    def run_rank(rank):
        model = SpoiledAtBatch3(checks_itself=True, spoils=rank == spoiled_rank)
        options = {"enable_checkpointing": True, **parallel("fsdp2", model, save_distributed_checkpoint=False)}
        with pytest.raises(AssertionError):
            fit(model, regression(6), piece(), OnExceptionCheckpoint("saved"), **options)

    on_ranks(2, run_rank)
    assert Path("saved/on_exception.ckpt").exists() == (spoiled_rank is None)


@pytest.mark.parametrize("place", [0, 1])
def test_no_patch_stays_if_a_callback_raises_as_it_hears_of_the_error(place):
    callbacks, model = [GradientGuard(), *savers()], SpoiledAtBatch3(checks_itself=True)

    class Raising(Callback):
        def on_exception(self, *_):
            raise KeyError

    callbacks.insert(place, Raising())
    with pytest.raises(KeyError):
        fit(model, regression(6), *callbacks, enable_checkpointing=True)
    assert_unpatched(model.trainer)


@pytest.mark.parametrize("piece", ["guard", "plugin"])
def test_a_checkpoint_for_an_error_on_a_bad_batch_has_finite_buffers(piece):
    class Checking(Regressor):
        def training_step(self, batch):
            loss = self.loss(batch)
            assert loss.isfinite()
            return loss

    first, second = regression(2)
    callbacks = [OnExceptionCheckpoint("saved"), *[GradientGuard()] * (piece == "guard")]
    plugin = GradKitPrecision(init_scale=8) if piece == "plugin" else None
    with pytest.raises(AssertionError):
        fit(Checking(norm=True), [first, poisoned(second)], *callbacks, plugins=plugin, enable_checkpointing=True)
    assert torch.load("saved/on_exception.ckpt")["state_dict"]["norm.running_mean"].isfinite().all()


@pytest.mark.parametrize("guards", [False, True])
def test_no_checkpoint_holds_a_nan_weight(guards):
    def spoil(trainer, model, *_):
        if trainer.global_step == 45:
            model.first.weight.data[0, 0] = math.nan

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=45)
    callbacks = [LambdaCallback(on_train_batch_end=spoil), saver, *[GradientGuard()] * guards]
    with pytest.warns(GradKitWarning, match="from step 45 to the weights of step 40"):
        fit(Classifier(norm=True), blobs(50), DivergenceRollback(20), *callbacks, enable_checkpointing=True)
    fit(wanted := Classifier(norm=True), blobs(50)[:40])
    torch.testing.assert_close(torch.load("saved/step=45.ckpt")["state_dict"], wanted.state_dict(), rtol=0, atol=0)


def test_a_rollback_for_a_checkpoint_in_mid_window_skips_that_window():
    def save(trainer, model, outputs, batch, batch_idx):
        if batch_idx == 90:
            trainer.save_checkpoint("open.ckpt")

    callbacks = DivergenceRollback(20, max_rollbacks=1), Damage(90), LambdaCallback(on_train_batch_end=save)
    with pytest.warns(GradKitWarning, match="from step 45 to the weights of step 40"):
        fit(model := Classifier(), blobs(100), *callbacks, accumulate_grad_batches=2)
    fit(wanted := Classifier(), blobs(100)[:80] + blobs(100)[92:], accumulate_grad_batches=2)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_all_ranks_go_back_for_a_checkpoint_if_one_has_a_nan_weight():
    def run_rank(rank):
        def spoil(trainer, model, *_):
            if trainer.global_step == 25 and rank:
                model.first.weight.data[0, 0] = math.nan

        callbacks = LambdaCallback(on_train_batch_end=spoil), ModelCheckpoint("saved", every_n_train_steps=25)
        with pack_warnings():
            options = {"enable_checkpointing": True, **parallel("ddp")}
            trainer = fit(Classifier(), blobs(30, seed=rank), DivergenceRollback(20), *callbacks, **options)
        return trainer.callback_metrics["grad/rollbacks"].item()

    assert on_ranks(2, run_rank) == [1, 1]


def test_one_rank_can_put_a_checkpoint_together_alone():
    def run_rank(rank):
        steps = []

        def dump(trainer, *_):
            if rank == 0:
                steps.append(trainer._checkpoint_connector.dump_checkpoint()["global_step"])

        callbacks = DivergenceRollback(), GradientGuard(), LambdaCallback(on_train_batch_end=dump)
        fit(Classifier(), blobs(3, seed=rank), *callbacks, **parallel("ddp"))
        return steps

    assert on_ranks(2, run_rank) == [[1, 2, 3], []]
