"""Whatever pass is undone, a metric has each row of the epoch once, however it collects them and is called."""

import math

import pytest
import torch
import torchmetrics

import lightning_gradkit as kit
from lightning_gradkit.model.metric_states import ListCopies
from tests.helpers import Regressor, Shortage, fit, loader, make_trainer, pack_warnings, regression


class Collected(torchmetrics.Metric):
    """A list state, as AUROC and mean average precision have."""

    def __init__(self):
        super().__init__()
        self.add_state("rows", [], "cat")

    def update(self, values):
        self.rows.append(values)

    def compute(self):
        return torch.cat(self.rows).sum()


class FullState(Collected):
    full_state_update = True


class WithoutStates(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self._count, self.total, self.rows = 0, torch.zeros(()), []

    def update(self, values):
        self._count += len(values)
        self.total += values.sum()
        self.rows.append(values)

    def compute(self):
        assert self._count == sum(map(len, self.rows))
        torch.testing.assert_close(self.total, torch.cat(self.rows).sum())
        return self.total


class Measuring(Regressor):
    def __init__(self, kind, method):
        super().__init__()
        self.metric, self.method = kind(), method

    def loss(self, batch):
        getattr(self.metric, self.method)(batch[1][:, 0])
        return super().loss(batch)

    def validation_step(self, batch):
        self.loss(batch)


WAYS = [(Collected, "update"), (Collected, "forward"), (FullState, "forward"), (WithoutStates, "update")]


def assert_rows(model, batches):
    wanted = torch.cat([y[:, 0] for _, y in batches])
    torch.testing.assert_close(torch.cat(model.metric.rows), wanted)
    torch.testing.assert_close(model.metric.compute(), wanted.sum())


@pytest.mark.parametrize(("kind", "method"), WAYS)
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("piece", [kit.OOMSplit, kit.OOMSkip])
def test_after_a_lack_of_memory(piece, phase, kind, method):
    model, batches = Measuring(kind, method), regression(4)
    Shortage(model, model.first, lambda index, rows: index == 2 and rows > 4 and phase)
    with pack_warnings():
        fit(model, batches, piece())
    assert_rows(model, batches if piece is kit.OOMSplit else [*batches[:2], batches[3]])


@pytest.mark.parametrize(("kind", "method"), WAYS)
def test_after_a_split_in_validation(kind, method):
    model, batches = Measuring(kind, method), regression(0, [4, 4, 8, 4])
    Shortage(model, model.first, lambda _, rows: rows > 4 and "forward")
    with pack_warnings():
        make_trainer(kit.OOMSplit()).validate(model, loader(batches))
    assert_rows(model, batches)


@pytest.mark.parametrize(("kind", "method"), WAYS)
@pytest.mark.parametrize("drops", [False, True])
def test_after_a_bad_window(drops, kind, method, tmp_path):
    model, batches = Measuring(kind, method), regression(6)
    batches[3][0][0] = math.nan
    with pack_warnings():
        guard = kit.GradientGuard(drop_bad_samples=drops)
        fit(model, batches, guard, kit.GradientAccumulation(2), default_root_dir=tmp_path)
    kept = [batches[2], [each[1:] for each in batches[3]]] if drops else []
    assert_rows(model, [*batches[:2], *kept, *batches[4:]])


def tracked():
    (tracker := torchmetrics.MetricTracker(torchmetrics.SumMetric(), maximize=True)).increment()
    return tracker


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize(
    "make",
    [lambda: torchmetrics.RunningMean(4), lambda: torchmetrics.MinMaxMetric(torchmetrics.MeanMetric()), tracked],
    ids=["running", "min and max", "tracker"],
)
def test_a_wrapper_in_a_plain_dict(make, method):
    class Wrapping(Regressor):
        def loss(self, batch):
            getattr(self.held["metric"], method)(batch[1][:, 0])
            return super().loss(batch)

    def run(batches, *callbacks):
        model = Wrapping()
        model.held = {"metric": make()}
        with pack_warnings():
            fit(model, batches, *callbacks)
        return model.held["metric"].compute()

    batches = regression(6)
    bad = batches[0][0] * math.nan, batches[0][1] + 100
    torch.testing.assert_close(run([*batches[:3], bad, *batches[3:]], kit.GradientGuard(diagnose=False)), run(batches))


def test_a_list_that_only_grows_is_not_copied_again():
    metric, copies = Collected(), ListCopies()
    metric.update(torch.ones(1))
    first = copies.of(metric, "rows")
    metric.update(torch.zeros(1))
    assert copies.of(metric, "rows") is first
    metric.reset()
    assert (copies.of(metric, "rows"), torch.cat(first).tolist()) == ([], [1, 0])


def test_a_sliding_list_of_flags_is_copied_anew():
    metric, copies = Collected(), ListCopies()
    metric.rows += [True, True, False, True]
    copies.of(metric, "rows")
    metric.rows[:] = [True, False, True, True]
    assert copies.of(metric, "rows") == [True, False, True, True]
