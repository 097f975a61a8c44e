"""`OOMSplit` in one process: the gradient, the traces of a failed attempt, and how batches are cut."""

import gc
import weakref

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradkit import GradientAccumulation, GradKitPrecision, GradKitWarning, OOMSkip, OOMSplit
from tests.helpers import (
    MemoryLogger,
    Regressor,
    Shortage,
    Tagger,
    assert_same_training,
    fit,
    in_windows,
    make_trainer,
    plain_torch,
    regression,
    short_at,
    token_batches,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


@pytest.mark.parametrize("fits", [1, 3])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(("weight_by", "reduction"), [("tokens", "mean"), ("tokens", "sum"), ("output", "mean")])
def test_split_equals_the_unsplit_gradient(weight_by, reduction, phase, fits):
    class Counted(Tagger):
        def training_step(self, batch):
            return {"loss": self.loss(batch), "count": (batch["labels"] != -100).sum()}

    batches, model = token_batches([3, 20, 9, 2, 31, 14], samples=7), Counted(reduction)
    shortage = short_at(model, dict.fromkeys([0, 2, 3], phase), fits=fits)
    trainer = fit(model, batches, OOMSplit(), GradientAccumulation(2, weight_by, loss_reduction=reduction))
    assert shortage.failures >= 3
    assert_same_training(weights(model), plain_torch(Tagger(), in_windows(batches, 2)), Tagger())
    assert trainer.callback_metrics["grad/dropped_samples"] == 0


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("plugin", [list, lambda: GradKitPrecision(init_scale=256)])
def test_split_alone_weighs_by_samples_or_adds_summed_losses(reduction, plugin):
    class Reduced(Regressor):
        def loss(self, batch):
            return super().loss(batch) * (len(batch[0]) if reduction == "sum" else 1)

    model, stock = Reduced(), Reduced()
    short_at(model, {0: "backward", 1: "backward", 3: "forward"}, fits=2)
    fit(model, regression(4, 7), OOMSplit(loss_reduction=reduction), accumulate_grad_batches=2, plugins=plugin())
    fit(stock, regression(4, 7), accumulate_grad_batches=2)
    assert_same_training(weights(model), weights(stock), Reduced(), 1e-5 if plugin is list else 5e-3)


def test_at_the_smallest_chunk_split_drops_the_whole_batch():
    batches, model = regression(3), Regressor(norm=True)
    failures = iter([True, False])  # the first half comes through, and nothing of the second
    Shortage(model, model.last, lambda index, size: index == 1 and next(failures, True) and "forward")
    with pytest.warns(GradKitWarning, match="`min_chunk_size` is 2"):
        fit(model, batches, OOMSplit())
    wanted = Regressor(norm=True)
    fit(wanted, batches[::2])
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_failed_attempt_leaves_no_trace(phase):
    class Busy(Regressor):
        def __init__(self):
            super().__init__()
            self.error, self.seen, self.hooks = torchmetrics.MeanAbsoluteError(), torchmetrics.CatMetric(), []
            self.register_buffer("samples", torch.zeros(()))

        def training_step(self, batch):
            x, y = batch.pop("x"), batch["y"]
            self.samples += len(x)
            self.seen.update(x[:, 0])
            self.log("size", float(len(x)), reduce_fx="sum", on_epoch=True)
            self.log("largest", x.max(), reduce_fx="max", on_epoch=True)
            prediction = self(x)
            self.error(prediction, y)
            self.log("error", self.error, on_epoch=True)
            self.log("loss", loss := (prediction - y).square().mean(), on_epoch=True)
            return {
                "loss": loss,
                "prediction": prediction,
                "right": (prediction > 0).sum(),
                "wrong": int((prediction < 0).sum()),
                "ids": x[:, 0].tolist(),
            }

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.outputs = outputs

    class Hooks(pl.Callback):
        def __init__(self):
            self.calls = []
            for name in ("before_backward", "after_backward", "before_zero_grad", "before_optimizer_step"):
                setattr(self, f"on_{name}", lambda *_, name=name: self.calls.append(name))

    def run(*callbacks):
        model, logger, hooks = Busy(), MemoryLogger(), Hooks()
        if callbacks:
            short_at(model, {0: phase, 2: phase}, layer=model.middle, fits=2)
        fit(model, [{"x": x, "y": y} for x, y in regression(3, 7)], hooks, *callbacks, logger=logger)
        logs = {tag: logger.values(tag) for tag in logger.tags if not tag.startswith("grad/")}
        ids = model.outputs.pop("ids")
        return {"logs": logs, "out": model.outputs, "n": model.samples, "seen": model.seen.compute()}, ids, hooks.calls

    (found, *exact), (wanted, *wanted_exact) = run(OOMSplit()), run()
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)
    assert exact == wanted_exact


def test_batch_norm_counts_each_sample_once():
    model, wanted = Regressor(norm=True), Regressor(norm=True)
    short_at(model, {0: "backward"}, layer=model.middle, fits=4)
    ((x, y),) = regression(1)
    with pytest.warns(GradKitWarning, match="inexact.*BatchNorm"):
        fit(model, [(x, y)], OOMSplit())
    wanted(x[:4]), wanted(x[4:])
    torch.testing.assert_close(list(model.buffers()), list(wanted.buffers()))


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_activations_are_freed_before_the_retry(phase):
    class Holding(Regressor):
        activations, alive = [], []

        def training_step(self, batch):
            self.alive.append(sum(reference() is not None for reference in self.activations))
            hidden = self.first(batch[0]).exp()
            self.activations.append(weakref.ref(hidden.untyped_storage()))
            self.log("mean", hidden.mean())
            return self.last(self.middle(hidden)).square().mean()

    model = Holding()
    short_at(model, {0: phase}, layer=model.last, fits=2)
    fit(model, regression(1), OOMSplit())
    assert len(model.alive) > 4
    assert not any(model.alive)


def test_lasting_shortage_is_not_paid_for_on_every_batch_and_is_probed_again():
    model, sizes = Regressor(), []

    def when(index, size):
        sizes.append((index, size))
        return index < 60 and size > 2 and "forward"

    shortage = Shortage(model, model.first, when)
    batches = regression(130)
    fit(model, batches, OOMSplit())
    assert shortage.failures <= 10
    assert sizes[-1] == (129, 8)
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(batches, 1)), Regressor())


@pytest.mark.parametrize("callbacks", [[OOMSplit], [OOMSplit, OOMSkip], [OOMSkip, OOMSplit]])
def test_one_odd_batch_is_split_and_the_next_is_not(callbacks):
    model = Regressor()
    short_at(model, {1: "forward"}, fits=4)
    assert fit(model, regression(6), *(make() for make in callbacks)).callback_metrics["grad/split_batches"] == 1


class Graphs:
    def __init__(self, samples):
        self.samples = samples


class OnGraphs(Regressor):
    def training_step(self, batch):
        return self.loss(tuple(torch.stack(part) for part in zip(*batch.samples, strict=True)))


def test_a_users_splitter_and_the_message_without_one():
    batches = regression(2, 7)
    objects = [Graphs(list(zip(*batch, strict=True))) for batch in batches]
    model = OnGraphs()
    short_at(model, {0: "backward"}, fits=3)
    split = OOMSplit(
        splitter=lambda b: [Graphs(b.samples[:2]), Graphs(b.samples[2:])], count_samples=lambda b: len(b.samples)
    )
    fit(model, objects, split)
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(batches, 1)), Regressor())

    model = OnGraphs()
    short_at(model, {0: "forward"}, fits=3)
    with pytest.warns(GradKitWarning, match="can't be split safely.*Pass a `splitter`"):
        fit(model, objects, OOMSplit())
    assert_same_training(weights(model), plain_torch(Regressor(), [batches[1:]]), Regressor())


def test_a_batch_that_was_changed_in_place_is_not_retried():
    class InPlace(Regressor):
        def training_step(self, batch):
            return self.loss((batch[0].mul_(2), batch[1]))

    model = InPlace()
    short_at(model, {0: "forward"}, fits=4)
    with pytest.warns(GradKitWarning, match="in place"):
        fit(model, regression(1), OOMSplit())
    assert torch.equal(weights(model), weights(Regressor()))


def test_a_parameter_half_finished_by_reentrant_checkpointing_is_never_applied():
    class Shared(Regressor):
        def forward(self, x):
            hidden = self.norm(checkpoint(self.middle, self.first(x), use_reentrant=True))
            return self.last(checkpoint(self.middle, hidden, use_reentrant=True))

    model = Shared()
    short_at(model, {1: "backward"}, layer=model.norm, fits=4)
    batches = regression(4)
    with pytest.warns(GradKitWarning, match="reentrant"):
        fit(model, batches, OOMSplit(), GradientAccumulation(2))
    assert_same_training(weights(model), plain_torch(Shared(), [batches[2:]]), Shared())


@pytest.mark.parametrize("callback", [OOMSkip, OOMSplit])
def test_memory_does_not_grow_over_200_recoveries(callback):
    class Census(pl.Callback):
        tensors = []

        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            if batch_idx in (101, 1301):
                self.tensors.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))

    model, census = Regressor(), Census()
    shortage = short_at(model, {i: ("forward", "backward")[i // 6 % 2] for i in range(0, 1302, 6)}, fits=4)
    gc.collect()
    fit(model, regression(1) * 1302, callback(), census)
    assert shortage.failures > 200
    assert census.tensors[1] <= census.tensors[0]


@pytest.mark.parametrize("length", [2, 10])
def test_a_time_major_batch_is_not_cut_along_time(length):
    model = Regressor()
    short_at(model, {1: "forward"})
    samples = list(zip(torch.randn(8, length, 4), torch.randn(8, length, 2), strict=True))
    data = DataLoader(samples, 4, collate_fn=lambda some: [torch.stack(part, 1) for part in zip(*some, strict=True)])
    with pytest.warns(GradKitWarning, match="along dimension 1"):
        fit(model, data, OOMSplit())


def test_batches_of_several_loaders_are_cut_within_each_or_not_at_all():
    class Two(Regressor):
        def training_step(self, batch):
            return self.loss(batch[0]) + self.loss(batch[1])

    def run(sizes, *callbacks):
        model = Two()
        if callbacks:
            short_at(model, {0: "forward"}, fits=2)
        data = [DataLoader(TensorDataset(*regression(1, size, seed)[0]), size) for seed, size in enumerate(sizes)]
        make_trainer(*callbacks).fit(model, data)
        return weights(model)

    assert_same_training(run([8, 8], OOMSplit(), GradientAccumulation(1)), run([8, 8]), Two())
    with pytest.warns(GradKitWarning, match="differ in their first dimension"):
        assert torch.equal(run([8, 4], OOMSplit()), weights(Two()))
    with pytest.raises(ValueError, match="several loaders"):
        run([8, 4], GradientAccumulation(2, "samples"))
