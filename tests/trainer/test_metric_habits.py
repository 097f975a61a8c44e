"""Ways in which modules hold, call and reset their torchmetrics, under splits and skips."""

import math

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn

import lightning_gradkit as kit
from tests.helpers import Regressor, Shortage, fit, loader, make_trainer, poisoned, regression, stock_fp16

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory", "ignore:GradientGuard (skipped|dropped)")


def short(model, fits=4):
    Shortage(model, model.first, lambda _, rows: rows > fits and "forward")
    return model


def guard():
    return kit.GradientGuard(diagnose=False)


class Thresholds(Regressor):
    """Its metrics agree on the first rows of the first batch, and on NaN."""

    def __init__(self):
        super().__init__()
        self.metrics = torchmetrics.MetricCollection({str(t): torchmetrics.Recall("binary", t / 10) for t in (3, 7)})

    def loss(self, batch):
        loss = super().loss(batch)
        self.metrics.update(batch[1][:, 0] + 0 * loss.detach(), torch.ones(len(batch[0])))
        return loss

    validation_step = loss


@pytest.mark.parametrize("way", ["split", "split in validation", "skip", "repair"])
def test_a_collection_merges_no_metrics_that_agree_by_chance(way, tmp_path):
    batches = [(x, torch.tensor([0.9] * 4 + [0.5] * 4).expand(2, 8).T) for x, _ in regression(2)]
    model = Thresholds()
    if way == "skip":
        fit(model, [poisoned(batches[0]), *batches], guard())
    elif way == "repair":
        x, y = batches[0]
        bad = torch.cat([x, x[:1] * math.nan]), torch.cat([y, y[:1]])
        fit(model, [bad, batches[1]], kit.GradientGuard(drop_bad_samples=True), default_root_dir=tmp_path)
    elif way == "split":
        fit(short(model), batches, kit.OOMSplit())
    else:
        make_trainer(kit.OOMSplit()).validate(short(model), loader(batches))
    assert model.metrics.compute() == {"3": 1.0, "7": 0.5}


def test_a_metric_that_is_logged_before_its_call_shows_the_step_before():
    class Early(Regressor):
        def __init__(self):
            super().__init__()
            self.mean, self.shown = torchmetrics.MeanMetric(), []

        def loss(self, batch):
            self.log("mean", self.mean)
            self.mean(batch[1])
            return super().loss(batch)

        def on_train_batch_end(self, *_):
            self.shown.append(self.trainer.callback_metrics.get("mean"))

    fit(found := Early(), regression(4), kit.OOMSplit())
    fit(wanted := Early(), regression(4))
    assert found.shown[1:] == wanted.shown[1:]


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_metrics_in_nested_dicts(is_made_anew):
    class Nested(Regressor):
        def on_train_epoch_start(self):
            if is_made_anew or not self.current_epoch:
                self.held = {"train": {"rows": [torchmetrics.SumMetric()]}}

        def loss(self, batch):
            self.held["train"]["rows"][0].update(len(batch[0]))
            return super().loss(batch)

    model = Nested()
    Shortage(model, model.first, lambda _, rows: model.current_epoch and rows > 4 and "forward")
    fit(model, regression(3), kit.OOMSplit(), max_epochs=2)
    assert model.held["train"]["rows"][0].compute() == (24 if is_made_anew else 48)


def test_a_skip_leaves_what_a_validation_in_its_window_has_reached():
    class Best(Regressor):
        def __init__(self):
            super().__init__()
            self.best, self.values = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric()), iter([0.5, 0.75, 0.25, 0.5])

        def validation_step(self, batch):
            self.best.update(next(self.values))

        def on_validation_epoch_end(self):
            self.largest = self.best.compute()["max"]
            self.best.reset()

    batches = regression(12)
    batches[6] = poisoned(batches[6])
    fit(model := Best(), batches, guard(), val=loader(regression(1)), val_check_interval=3, accumulate_grad_batches=4)
    assert model.largest == 0.75


def test_a_maximum_that_a_hook_has_reset_after_a_skip_stays_reset():
    class Largest(Regressor):
        def __init__(self):
            super().__init__()
            self.largest = torchmetrics.MaxMetric()

        def training_step(self, batch, batch_idx):
            self.largest.update(10 - batch_idx)
            return self.loss(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 1:
                self.largest.reset()

    first, bad, last = regression(3)
    fit(model := Largest(), [first, poisoned(bad), last], guard())
    assert model.largest.compute() == 8


@pytest.mark.parametrize("count", [1, 3])
def test_an_overflow_leaves_something_to_compute(count):
    class Ranked(Regressor):
        def __init__(self):
            super().__init__()
            self.auroc = torchmetrics.AUROC("binary")

        def loss(self, batch):
            self.auroc.update(batch[0][:, 0].sigmoid(), torch.arange(8) % 2)
            self.log("loss", loss := super().loss(batch), on_step=False, on_epoch=True)
            return loss

        def on_train_batch_end(self, *_):
            self.log("so far", self.auroc.compute())

    stopping = EarlyStopping("loss", patience=9, check_on_train_epoch_end=True)
    trainer = fit(Ranked(), regression(count), guard(), stopping, max_epochs=3, plugins=stock_fp16(2.0**20))
    assert trainer.callback_metrics["grad/skipped_overflow"] > 0
    assert trainer.current_epoch == 3
    assert math.isfinite(trainer.callback_metrics["loss"])


def test_a_metric_that_builds_itself_in_an_undone_pass():
    class Lazy(torchmetrics.SumMetric):
        def __init__(self):
            super().__init__()
            self.network = self.unit = None

        def update(self, values):
            if self.network is None:
                self.network, self.unit = nn.Identity(), torch.ones(())
            super().update(self.unit * len(self.network(values)))

    class Counting(Regressor):
        def loss(self, batch):
            self.rows.update(batch[0])
            return super().loss(batch)

    model = short(Counting())
    model.rows = Lazy()
    make_trainer(kit.OOMSplit()).fit(model, loader(regression(2)))
    assert model.rows.compute() == 16


def test_training_may_follow_a_split_validation():
    class Both(Regressor):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanSquaredError()

        def training_step(self, batch):
            self.error.update(self(batch[0]).detach(), batch[1])
            return self.loss(batch)

        def validation_step(self, batch):
            self.loss(batch)

    make_trainer(kit.OOMSplit()).validate(model := short(Both()), loader(regression(1)))
    fit(model, regression(1, 4))
    assert model.error.total == 8


@pytest.mark.parametrize("drops", [False, True])
def test_a_metric_that_a_hook_only_logs_is_undone(drops, tmp_path):
    class Logged(Regressor):
        def __init__(self):
            super().__init__()
            self.rows = torchmetrics.SpearmanCorrCoef()

        def loss(self, batch):
            self.rows.update(*batch[1].T)
            return super().loss(batch)

        def on_train_batch_end(self, *_):
            self.log("rows", self.rows, on_step=False, on_epoch=True)
            self.count = sum(map(len, self.rows.preds))

    batches = regression(6)
    batches[3][0][0] = math.nan
    with pytest.warns(UserWarning, match="large memory footprint"):
        model = Logged()
    callbacks = kit.GradientGuard(drop_bad_samples=drops), kit.GradientAccumulation(2)
    fit(model, batches, *callbacks, default_root_dir=tmp_path)
    assert model.count == (47 if drops else 32)


def test_a_later_hook_logs_the_mean_of_all_chunks():
    class Twice(Regressor):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def loss(self, batch):
            self.mean(batch[1])
            self.log("first", self.mean)
            return super().loss(batch)

        def on_train_batch_end(self, *_):
            self.log("again", self.mean, on_step=True)

    (batch,) = regression(1)
    torch.testing.assert_close(fit(short(Twice()), [batch], kit.OOMSplit()).callback_metrics["again"], batch[1].mean())


def test_a_collection_that_is_filled_in_a_chunk_goes_on_counting():
    class Filling(Regressor):
        def validation_step(self, batch):
            self.loss(batch)
            if not self.held:
                self.held.add_metrics({"rows": torchmetrics.SumMetric()})
            self.held.update(len(batch[0]))

    model = short(Filling())
    model.held = torchmetrics.MetricCollection({})
    make_trainer(kit.OOMSplit()).validate(model, loader(regression(0, [8, 2, 2, 2])))
    assert model.held.compute() == {"rows": 14}


@pytest.mark.parametrize("way", ["tracker", "add_metrics", "second dict"])
def test_metrics_that_a_hook_adds_inside_a_dict(way):
    class Growing(Regressor):
        def on_train_epoch_start(self):
            if way == "tracker":
                self.held["train"].increment()
            elif self.current_epoch and way == "add_metrics":
                self.held["train"].add_metrics({"late": torchmetrics.SumMetric()})
            elif self.current_epoch:
                self.others["late"] = torchmetrics.SumMetric()

        def loss(self, batch):
            for each in (self.held["train"], *self.others.values()):
                each.update(len(batch[0]))
            return super().loss(batch)

    model, rows = Growing(), torchmetrics.SumMetric()
    held = torchmetrics.MetricTracker(rows, maximize=True) if way == "tracker" else torchmetrics.MetricCollection(rows)
    model.held, model.others = {"train": held}, {}
    Shortage(model, model.first, lambda _, rows: model.current_epoch and rows > 4 and "forward")
    fit(model, regression(3), kit.OOMSplit(), max_epochs=2)
    late = held if way == "tracker" else model.others["late"] if model.others else held["late"]
    assert late.compute() == 24


def test_a_skip_leaves_a_validation_that_ends_on_the_count_that_it_began_with():
    class Steps(Regressor):
        def on_validation_epoch_start(self):
            self.latest.reset()

        def validation_step(self, batch):
            self.latest.update(self.global_step)

    model, batches = Steps(), regression(8)
    model.latest, batches[7] = torchmetrics.MeanMetric(), poisoned(batches[7])
    fit(model, batches, guard(), val=loader(regression(1)), val_check_interval=3, accumulate_grad_batches=4)
    assert model.latest.compute() == 1


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("every", [4, 8])
@pytest.mark.parametrize("drops", [False, True])
def test_a_reset_in_mid_window_is_not_undone(is_wrapped, every, drops, tmp_path):
    class Periodic(Regressor):
        def loss(self, batch):
            self.error.update(self(batch[0]).detach(), batch[1])
            return super().loss(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx % every == 0:
                self.error.reset()

    model, error = Periodic(), torchmetrics.MeanSquaredError(num_outputs=2)
    batches = regression(12 if every == 4 else 14)
    model.error = torchmetrics.ClasswiseWrapper(error) if is_wrapped else error
    batches[10][0][0] = math.nan
    fit(model, batches, kit.GradientGuard(drop_bad_samples=drops), accumulate_grad_batches=4, default_root_dir=tmp_path)
    # The last reset follows batch 8, which opens the bad window.
    assert error.total == 8 * (len(batches) - 12) + 23 * drops
    assert error.sum_squared_error.isfinite().all()


@pytest.mark.parametrize("count", [1, 3])
def test_a_list_metric_can_be_computed_after_a_skip_of_all_its_rows(count):
    class Ranked(Regressor):
        def loss(self, batch):
            self.auroc.update(batch[1][:, 0].sigmoid(), torch.arange(8) % 2)
            return super().loss(batch)

        def on_train_batch_end(self, *_):
            self.auroc.compute()

        def on_train_epoch_end(self):
            self.auroc.compute()

    model, (first, *others) = Ranked(), regression(count)
    model.auroc = torchmetrics.AUROC("binary")
    fit(model, [poisoned(first), *others], guard())
    assert sum(map(len, model.auroc.preds)) == 8 * (len(others) or 1)


def test_a_wrapper_that_only_a_hook_updates_keeps_its_extreme():
    class Hooked(Regressor):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.best.update(float(batch_idx == 2))
            self.largest = self.best.compute()["max"]

    model, batches = Hooked(), regression(6)
    model.best, batches[3] = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric()), poisoned(batches[3])
    fit(model, batches, guard(), accumulate_grad_batches=2)
    assert model.largest == pytest.approx(1 / 3)
