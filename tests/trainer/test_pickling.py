"""The Trainer pickles and copies during `fit`, as it does without the pack."""

import copy
import pickle

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import lightning_gradkit as kit
from tests.helpers import Regressor, loader, regression, stock_fp16, weights
from tests.pieces import PIECES, all_together, build, leave_alone, trainer_with

pytestmark = pytest.mark.usefixtures("no_charts")


class Manual(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Copying(pl.Callback):
    """Copies the Trainer at each point of a run where stock Lightning can."""

    copies = 0

    def copy(self, trainer, *_):
        if trainer.global_step < 2:
            for twin in (pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)):
                assert twin.global_step == trainer.global_step
                assert torch.equal(weights(twin.lightning_module), weights(trainer.lightning_module))
            self.copies += 1

    on_fit_start = on_train_start = on_train_batch_start = on_before_backward = on_after_backward = copy
    on_before_optimizer_step = on_train_batch_end = copy


@pytest.mark.parametrize("module", [Regressor, Manual])
@pytest.mark.parametrize("name", [*PIECES, "all", "stock scaler"])
def test_the_trainer_pickles_and_copies_during_fit_and_trains_as_without(name, module):
    def run(*callbacks):
        special = {"all": all_together, "stock scaler": lambda: [stock_fp16(256.0), *build("guard", "accumulation")]}
        model, pieces = module(), special[name]() if name in special else build(name)
        trainer_with(*pieces, *callbacks).fit(model, loader(regression(4)))
        return weights(model)

    copying = Copying()
    if name == "stock scaler":  # torch refuses to pickle its scaler between unscaling and the step
        copying.on_before_optimizer_step = leave_alone
    assert torch.equal(run(copying), run())
    assert copying.copies > 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: kit.DivergenceRollback(2),
        lambda: kit.GradientGuard(drop_bad_samples=True),
        lambda: kit.ChunkedForward("middle", 2),
        lambda: kit.GradientNoiseScale(1),
    ],
)
def test_the_trainer_pickles_with_the_other_pieces_of_automatic_optimisation(make):
    def run(*callbacks):
        trainer_with(make(), *build("accumulation"), *callbacks).fit(model := Regressor(), loader(regression(4)))
        return weights(model)

    assert torch.equal(run(copying := Copying()), run())
    assert copying.copies > 6


class Data(pl.LightningDataModule):
    """Its bound `collate` takes the DataModule, and so the Trainer, to each worker."""

    def __init__(self, **options):
        super().__init__()
        self.options = options

    def collate(self, samples):
        return default_collate(samples)

    def train_dataloader(self):
        return DataLoader(list(zip(*regression(1, 16)[0], strict=True)), 4, collate_fn=self.collate, **self.options)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:Consider setting `persistent_workers")  # each epoch is to pickle the Trainer anew
def test_spawned_workers_can_take_a_bound_collate_function():
    def run(**options):
        model = Regressor()
        trainer_with(*all_together(), max_epochs=2).fit(model, Data(**options))
        return weights(model)

    assert torch.equal(run(num_workers=1, multiprocessing_context="spawn"), run())
