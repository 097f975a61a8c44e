"""Windows that are open when a batch is None, a hook ends the epoch, or the loader ends before its length."""

import math

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, IterableDataset

import lightning_gradkit as kit
from tests.helpers import Given, MemoryLogger, Regressor, as_it_is, fit, loader, regression, rows, weights
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings(
    "ignore:train_dataloader yielded None", "ignore:Your `IterableDataset` has `__len__`"
)
ENDS = ["None", "hook", "length"]
STEPS_SCHEDULER_AFTER_HOOK = not pl.__version__.startswith("2.5")


class Overstated(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches) + 1


class Ending(Given):
    """Its epochs have five batches, and then one of the `ENDS`."""

    def __init__(self, end=None, interval=None):
        super().__init__()
        self.end, self.interval = end, interval

    def train_dataloader(self):
        batches = rows(1, 2, 3, 4, 6)
        if self.end == "length":
            return DataLoader(Overstated(batches), batch_size=None, collate_fn=as_it_is)
        return loader(batches + {"None": [None], "hook": rows(99, 99), None: []}[self.end])

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 5 else None

    def on_before_optimizer_step(self, optimizer):
        self.log("gradient", self.weight.grad.sum())

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.interval == "plateau":
            return [optimizer], [{"scheduler": ReduceLROnPlateau(optimizer), "interval": "step", "monitor": "gradient"}]
        return [optimizer], [{"scheduler": StepLR(optimizer, 1, 0.5), "interval": self.interval or "step"}]


@pytest.mark.parametrize("end", ["None", "hook"])
def test_an_epochs_last_window_steps_at_that_epochs_rate(end):
    fit(model := Ending(end, "epoch"), None, kit.GradientAccumulation(3), max_epochs=2)
    second_rate = 0.5 if end == "None" or STEPS_SCHEDULER_AFTER_HOOK else 1
    assert model.weight.item() == pytest.approx(-(2 + 5) * (1 + second_rate))


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("interval", ["step", "plateau"])
def test_the_last_window_counts_for_logs_and_schedulers(end, interval):
    trainer = fit(Ending(end, interval), None, kit.GradientAccumulation(3), max_epochs=2, logger=MemoryLogger())
    assert trainer.logger.series("gradient") == pytest.approx({0: 2, 1: 5, 2: 2, 3: 5})
    assert trainer.logger.series("grad/window_items") == {0: 3, 1: 2, 2: 3, 3: 2}
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 4


@pytest.mark.parametrize("make", [kit.OOMSplit, lambda: kit.GradientAccumulation(3)])
def test_none_on_one_rank_leaves_the_ranks_in_step(make, tmp_path):
    """The timer and the checkpoint talk to the other rank in `on_train_batch_end`."""

    def run(rank):
        model, piece = Ending(None, "epoch"), make()
        saver = ModelCheckpoint(tmp_path, every_n_train_steps=1, save_top_k=-1)
        options = {"accumulate_grad_batches": 3} if isinstance(piece, kit.OOMSplit) else {}
        batches = [*rows(2, 2, 2, 5), None if rank else rows(5)[0]]
        options |= {"max_epochs": 2, "max_time": "00:01:00:00", "enable_checkpointing": True, **parallel("ddp")}
        fit(model, batches, piece, saver, **options)
        return model.weight.item()

    assert on_ranks(2, run) == pytest.approx([-1.5 * (2 + 5)] * 2)
    assert len(list(tmp_path.glob("*.ckpt"))) == 4


@pytest.mark.filterwarnings("ignore:Step . was skipped")
@pytest.mark.parametrize("make", [kit.OOMSplit, lambda: kit.GradientAccumulation(1)])
def test_none_in_the_epoch_that_refreshes_batch_norm(make):
    first, *others = regression(4)
    models = Regressor(norm=True), Regressor(norm=True)
    fit(models[0], [first, None, *others], StochasticWeightAveraging(0.05, 1, device="cpu"), make(), max_epochs=2)
    fit(models[1], [first, None, *others], StochasticWeightAveraging(0.05, 1, device="cpu"), max_epochs=2)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.filterwarnings("ignore:GradientGuard skipped")
@pytest.mark.parametrize("end", ENDS)
def test_a_skip_does_not_go_back_into_the_epoch_before(end):
    class Counting(Ending):
        def training_step(self, batch, batch_idx):
            self.rows.update(1)
            self.passes += 1
            return self.loss(batch) * (math.nan if (self.current_epoch, batch_idx) == (1, 1) else 1)

        def on_train_epoch_start(self):
            self.rows.reset()

    model = Counting(end, "epoch")
    model.rows = torchmetrics.SumMetric()
    model.register_buffer("passes", torch.zeros(()))
    fit(model, None, kit.GradientGuard(diagnose=False), accumulate_grad_batches=3, max_epochs=2)
    assert (model.rows.compute(), model.passes) == (2, 7)


def test_a_step_that_fetches_two_batches_has_its_last_window_saved(tmp_path):
    class Fetching(Given):
        def training_step(self, dataloader_iter):
            return self.loss(torch.cat([next(dataloader_iter)[0] for _ in range(2)]))

    saver = ModelCheckpoint(tmp_path, every_n_train_steps=2)
    with pytest.warns(UserWarning, match="dataloader_iter"):
        fit(model := Fetching(), rows(*range(10)), kit.GradientAccumulation(3), saver, enable_checkpointing=True)
    assert torch.load(saver.best_model_path)["state_dict"]["weight"] == weights(model) == -(2.5 + 7.5)


@pytest.mark.filterwarnings("ignore:Using ModelCheckpoint with manual optimization")
def test_a_manual_window_that_max_steps_cuts_short_is_in_the_last_checkpoint(tmp_path):
    class Manual(Given):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    model, saver = Manual(), ModelCheckpoint(tmp_path, every_n_train_steps=5)
    model.automatic_optimization = False
    fit(model, rows(1, 2, 3, 4, 6, 9, 9), kit.GradientAccumulation(3), saver, max_steps=5, enable_checkpointing=True)
    assert torch.load(saver.best_model_path)["state_dict"]["weight"] == weights(model) == -7


def test_a_resume_from_a_step_at_a_batch_of_none_does_not_run_it_again(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(whole := Ending("None"), None, kit.GradientAccumulation(3), saver, max_epochs=2, enable_checkpointing=True)
    resumed, path = Ending("None"), tmp_path / "step=2.ckpt"
    trainer = fit(resumed, None, kit.GradientAccumulation(3), max_epochs=2, ckpt_path=path)
    assert (trainer.global_step, resumed.weight) == (4, whole.weight)
