"""The edges of a run: a missing loss or batch, a stop inside a window, and tags that are read before any logging."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loops.optimization.automatic import Closure

import lightning_gradkit as kit
from tests.helpers import Given, Regressor, loader, pack_warnings, regression, rows, short_at
from tests.pieces import build, trainer_with
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.mark.parametrize("name", ["skip", "split", "guard", "stats", "mixed"])
def test_a_forgotten_return_gets_lightnings_warning(name):
    class Forgetful(Regressor):
        def training_step(self, batch):
            self.loss(batch)

    Closure.warning_cache.clear()  # Lightning says it once in a process
    with pack_warnings(), pytest.warns(UserWarning, match="`training_step` returned `None`"):
        trainer_with(*build(name)).fit(Forgetful(), loader(regression(3)))


def test_a_batch_dropped_for_memory_is_not_taken_for_a_forgotten_return(recwarn):
    Closure.warning_cache.clear()
    model = Regressor()
    short_at(model, {1: "forward"})
    trainer_with(kit.OOMSkip()).fit(model, loader(regression(3)))
    texts = [str(each.message) for each in recwarn]
    assert any("Out of memory" in text for text in texts)
    assert not any("returned `None`" in text for text in texts)


class Stopping(pl.Callback):
    def __init__(self, after, checkpoint=None):
        self.after, self.checkpoint = after, checkpoint

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx + 1 == self.after:
            if self.checkpoint:
                trainer.save_checkpoint(self.checkpoint)
            trainer.should_stop = True


@pytest.mark.parametrize("exact", [True, False])
def test_open_batches_are_counted_on_all_ranks_at_a_stop_and_after_a_resume(exact):
    def run(rank):
        found = []
        for callbacks, checkpoint in ([Stopping(5, "open.ckpt")], None), ([], "open.ckpt"):
            piece = kit.GradientAccumulation(3) if exact else kit.OOMSkip()
            trainer = trainer_with(
                piece, *callbacks, accumulate_grad_batches=1 if exact else 3, **parallel("ddp", size=3)
            )
            trainer.fit(Given(), loader(rows(*range(9))), ckpt_path=checkpoint)
            found.append(trainer.callback_metrics["grad/lost_batches"].item())
        return found

    assert on_ranks(3, run) == [[6, 6]] * 3


@pytest.mark.parametrize("piece", [lambda: kit.GradientAccumulation(3), kit.OOMSkip], ids=["accumulation", "skip"])
@pytest.mark.parametrize("position", [0, 1, 2, 5])
def test_a_none_from_the_loader_is_counted(position, piece):
    batches = rows(*[1] * 6)
    batches[position] = None
    trainer = trainer_with(piece())
    trainer.fit(Given(), loader(batches))
    assert trainer.callback_metrics["grad/dropped_batches"] == 1
    assert trainer.callback_metrics["grad/lost_batches"] == 0


def test_a_none_from_one_ranks_loader_is_counted_on_all():
    def run(rank):
        batches = [None if (rank, index) in {(0, 1), (1, 1), (1, 5)} else b for index, b in enumerate(rows(*[1] * 6))]
        trainer = trainer_with(kit.GradientAccumulation(3), **parallel("ddp"))
        trainer.fit(Given(), loader(batches))
        return trainer.callback_metrics["grad/dropped_batches"].item()

    assert on_ranks(2, run) == [3, 3]


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")  # the callbacks change on purpose
@pytest.mark.parametrize("between", ["guard", "stats", "skip", "mixed"])
def test_a_window_does_not_outlive_a_run_without_accumulation(between):
    batches = rows(*[1] * 9)
    trainer_with(kit.GradientAccumulation(3), Stopping(2, "open.ckpt")).fit(Given(), loader(batches))
    plain = trainer_with(*build(between))
    plain.fit(Given(), loader(batches), ckpt_path="open.ckpt")
    plain.save_checkpoint("plain.ckpt")
    again = trainer_with(kit.GradientAccumulation(3), max_epochs=2)
    again.fit(Given(), loader(batches), ckpt_path="plain.ckpt")
    assert again.logger.values("grad/window_items") == [3, 3, 3]
    assert again.callback_metrics["grad/lost_batches"] == 2


@pytest.mark.parametrize("interval", ["epoch", "step"])
@pytest.mark.parametrize("tag", ["grad/norm", "grad/norm_clipped", "grad_norm/weight", "grad/window_loss"])
def test_a_plateau_scheduler_can_monitor_our_tags_before_the_first_logging_step(tag, interval):
    class Plateau(Given):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.0)
            self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            config = {"scheduler": self.scheduler, "monitor": tag, "interval": interval}
            return {"optimizer": optimizer, "lr_scheduler": config}

    model = Plateau()
    model.weight.data.fill_(1)
    trainer = trainer_with(kit.GradientStatsLogger(), kit.GradientAccumulation(1), max_epochs=2, log_every_n_steps=50)
    trainer.fit(model, loader(rows(3, 3)))
    assert model.scheduler.best == pytest.approx(3)


@pytest.mark.parametrize("cut", [4, 5])
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
@pytest.mark.filterwarnings("ignore:.*was called without a model")  # OnExceptionCheckpoint looks for its file
@pytest.mark.filterwarnings("ignore:.*there is no last checkpoint")
def test_logging_steps_go_on_after_an_error_in_a_batch(cut):
    class Failing(Given):
        def on_train_batch_start(self, batch, batch_idx):
            assert batch_idx != cut

    batches = rows(*range(8))
    with pytest.raises(AssertionError):
        trainer_with(kit.GradientAccumulation(2), OnExceptionCheckpoint("."), enable_checkpointing=True).fit(
            Failing(), loader(batches)
        )
    trainer = trainer_with(kit.GradientAccumulation(2))
    trainer.fit(Given(), loader(batches), ckpt_path="on_exception.ckpt")
    assert list(trainer.logger.series("grad/window_items")) == [2, 3]


@pytest.mark.parametrize(("interval", "warns"), [(1.0, False), (0.5, True)])
def test_only_a_checkpoint_from_mid_epoch_gets_lightnings_warning(interval, warns, recwarn):
    class Validating(Given):
        def validation_step(self, batch):
            pass

    data, options = [loader(rows(*range(8)))] * 2, {"val_check_interval": interval, "enable_checkpointing": True}
    for epochs in (1, 2):
        saver = ModelCheckpoint(".", "{step}", save_top_k=-1, save_on_train_epoch_end=False)
        trainer = trainer_with(kit.GradientAccumulation(2), saver, max_epochs=epochs, **options)
        trainer.fit(Validating(), *data, ckpt_path=None if epochs == 1 else f"step={int(4 * interval)}.ckpt")
    assert any("before the epoch ended" in str(each.message) for each in recwarn) == warns
