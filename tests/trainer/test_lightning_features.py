"""Lightning's own features beside the pack, each against the same run with Lightning's own flags."""

import copy
import pickle
from datetime import timedelta

import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch.utils.data import DataLoader, TensorDataset

import lightning_gradkit as kit
from tests.helpers import (
    MemoryLogger,
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    in_windows,
    loader,
    make_trainer,
    needs_torchscript,
    pack_warnings,
    plain_torch,
    poisoned,
    regression,
    sgd,
    short_at,
    weights,
)

FLAGS = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2}

# The models have BatchNorm, and are compared with Lightning's own accumulation and not with one big batch.
pytestmark = pytest.mark.filterwarnings("ignore:Accumulation can't give this model")


def pack():
    watching = [kit.GradientHistogramLogger(2), kit.GradientStatsLogger(), kit.GradientGuard()]
    return [*watching, kit.GradientNormClipping(0.3), kit.OOMSplit(), kit.GradientAccumulation(2)]


class Complete(Regressor):
    def __init__(self, norm=False):
        super().__init__(norm)
        self.example_input_array = torch.ones(2, 4)
        self.lr, self.batch_size = 0.1, 2

    def configure_optimizers(self):
        return sgd(self.lr)([parameter for parameter in self.parameters() if parameter.requires_grad])

    def validation_step(self, batch):
        self.log("val", self.loss(batch))

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])


class WithBackbone(Complete):
    def __init__(self, norm):
        super().__init__(norm)
        self.backbone = self.first


FEATURES = {
    "pruning": lambda: stock.ModelPruning("l1_unstructured", amount=0.2),
    "swa": lambda: stock.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1, device="cpu"),
    "averaging": lambda: stock.WeightAveraging(),
    "finetuning": lambda: stock.BackboneFinetuning(2),
    "early stopping": lambda: stock.EarlyStopping("val", min_delta=9, patience=1),
}


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("feature", FEATURES)
def test_stock_callbacks_give_the_same_run(feature, norm):
    if feature == "averaging" and not hasattr(stock, "WeightAveraging"):
        pytest.skip("WeightAveraging is newer than this Lightning")

    def run(*callbacks, **options):
        model = (WithBackbone if feature == "finetuning" else Complete)(norm)
        options.update(max_epochs=4, val=loader(regression(1)), logger=MemoryLogger())
        trainer = fit(model, regression(4), FEATURES[feature](), *callbacks, **options)
        return model.state_dict(), trainer.global_step

    found, wanted = run(*pack()), run(**FLAGS)
    torch.testing.assert_close(found, wanted)


def test_the_model_summary_and_its_flop_counts():
    def summary(*callbacks, **options):
        class Summarising(Complete):
            def on_train_start(self):
                self.summary = str(ModelSummary(self, max_depth=-1))

        fit(
            model := Summarising(),
            regression(2),
            *callbacks,
            enable_model_summary=True,
            logger=MemoryLogger(),
            **options,
        )
        return model.summary

    assert summary(*pack(), plugins=kit.GradKitPrecision("bf16")) == summary(precision="bf16-mixed")


def test_time_based_checkpoints_resume():
    saver = stock.ModelCheckpoint("saved", train_time_interval=timedelta(microseconds=1), save_top_k=-1)
    batches, whole = regression(1) * 6, Complete()
    fit(whole, batches, *pack(), saver, enable_checkpointing=True, logger=MemoryLogger())
    resumed = Complete()
    fit(resumed, batches, *pack(), ckpt_path="saved/epoch=0-step=2.ckpt", logger=MemoryLogger())
    assert torch.equal(weights(whole), weights(resumed))


def test_the_learning_rate_finder_trains_with_clipping_and_leaves_no_trace():
    model, trainer = Complete(), make_trainer(*pack(), kit.AutoClip(100), logger=MemoryLogger())
    finder = Tuner(trainer).lr_find(
        model, loader(regression(40)), num_training=20, max_lr=1e6, early_stop_threshold=None, update_attr=False
    )
    assert max(finder.results["loss"]) < 1e13
    assert len(set(finder.results["lr"])) == len(finder.results["lr"]) == 20
    assert not trainer.logger.rows
    trainer.fit(model, loader(regression(6)))
    wanted = Complete()
    fit(wanted, regression(6), *pack(), kit.AutoClip(100), logger=MemoryLogger())
    assert torch.equal(weights(model), weights(wanted))
    assert trainer.callbacks[0]._run_state.stats.counts["applied_steps"] == 3


def test_the_batch_size_finder_still_sees_memory_run_out():
    class Sized(Complete):
        def train_dataloader(self):
            return DataLoader(TensorDataset(*regression(1, 512)[0]), self.batch_size)

        val_dataloader = train_dataloader

    def found(*callbacks):
        model = Sized()
        Shortage(model, model.first, lambda index, size: size > 20 and "forward")
        return Tuner(make_trainer(*callbacks, logger=MemoryLogger())).scale_batch_size(model)

    assert found(*pack()) == found() == 16


@pytest.mark.parametrize("profiler", ["simple", "advanced", "pytorch"])
def test_profilers_with_a_split_and_a_skipped_step(profiler):
    model, batches = Complete(), regression(8)
    short_at(model, {0: "backward", 1: "forward"}, fits=4)
    with pack_warnings():
        fit(model, [*batches[:7], poisoned(batches[7])], *pack(), profiler=profiler, logger=MemoryLogger())
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(batches[:6], 2), 0.3), Regressor())


@pytest.mark.parametrize("options", [{"fast_dev_run": True}, {"overfit_batches": 2}, {"detect_anomaly": True}])
def test_debugging_flags(options):
    model, wanted = Complete(), Complete()
    fit(model, regression(4), *pack(), logger=MemoryLogger(), **options)
    fit(
        wanted,
        regression(4),
        gradient_clip_val=0.3,
        accumulate_grad_batches=1 if "fast_dev_run" in options else 2,
        **options,
    )
    assert_same_training(weights(model), weights(wanted), Complete())


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
def test_validate_test_and_predict_before_and_after_fit(precision):
    model, data = Complete(), loader(regression(2))
    trainer = make_trainer(
        *pack(), plugins=kit.GradKitPrecision(precision, 256), logger=MemoryLogger(), enable_checkpointing=True
    )
    before = trainer.validate(model, data, verbose=False)[0]["val"]
    trainer.fit(model, data)
    assert trainer.test(model, data, ckpt_path="best", verbose=False)[0]["val"] < before
    assert trainer.predict(model, data)[0].shape == (8, 2)


def trained():
    model = Complete(norm=True)
    fit(model, regression(4), *pack(), plugins=kit.GradKitPrecision(init_scale=256), logger=MemoryLogger())
    return model.eval()


def test_after_fit_the_model_pickles_and_copies():
    model, x = trained(), torch.randn(2, 4)
    content = pickle.dumps(model)
    assert b"gradkit" not in content
    for twin in (pickle.loads(content), copy.deepcopy(model)):
        assert torch.equal(twin(x), model(x))


@needs_torchscript
def test_after_fit_the_model_traces():
    model, x = trained(), torch.randn(2, 4)
    assert torch.equal(model.to_torchscript(method="trace")(x), model(x))


@pytest.mark.integration
def test_after_fit_the_model_exports_to_onnx():
    from onnx.reference import ReferenceEvaluator

    model, x = trained(), torch.randn(2, 4)
    model.to_onnx("model.onnx", input_names=["x"])
    (found,) = ReferenceEvaluator("model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x).detach())
