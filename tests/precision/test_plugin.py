import math

import lightning.pytorch as pl
import pytest
import torch

from lightning_gradkit import GradKitPrecision
from tests.helpers import (
    Applied,
    Given,
    MemoryLogger,
    ReadsPerBatch,
    Regressor,
    Tagger,
    adamw,
    assert_same_training,
    fit,
    in_windows,
    loader,
    make_trainer,
    plain_torch,
    poisoned,
    regression,
    rows,
    scale_of,
    scheduler_steps,
    sgd,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel


@pytest.mark.parametrize("options", [{}, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}])
@pytest.mark.parametrize(
    ("name", "stock"),
    [
        ("16-mixed", lambda: {"plugins": stock_fp16(1024.0, growth_interval=2)}),
        (16, lambda: {"plugins": stock_fp16(1024.0, growth_interval=2)}),
        ("BF16", lambda: {"precision": "bf16-mixed"}),
        ("32", dict),
    ],
)
def test_healthy_steps_equal_stock(name, stock, options):
    model, wanted = (Regressor(norm=True).using(adamw(), scheduled=True) for _ in range(2))
    ours = fit(model, regression(8), plugins=GradKitPrecision(name, 1024, growth_interval=2), **options)
    theirs = fit(wanted, regression(8), **stock(), **options)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    assert ours.precision == theirs.precision
    assert (ours.scaler and ours.scaler.state_dict()) == (theirs.scaler and theirs.scaler.state_dict())


def test_fp16_on_a_cpu_is_real_in_every_loop():
    class Checking(Regressor):
        dtypes = []

        def training_step(self, batch):
            self.dtypes.append(self(batch[0]).dtype)
            return self.loss(batch)

        validation_step = training_step

    trainer = fit(model := Checking(), regression(1), plugins=GradKitPrecision())
    trainer.validate(model, loader(regression(1)), verbose=False)
    assert model.dtypes == [torch.float16] * 2


def scales(values, **settings):
    logger = MemoryLogger()
    fit(Given(), rows(*values), plugins=GradKitPrecision(**settings), logger=logger)
    return logger.values("grad/loss_scale")


@pytest.mark.usefixtures("both_paths")
def test_floor_ceiling_hysteresis_and_fixed_scale():
    bad = math.inf
    assert scales([bad] * 4 + [1], init_scale=8, min_scale=2) == [8, 4, 2, 2, 2]
    assert scales([1] * 4, init_scale=8, max_scale=16, growth_interval=1) == [8, 16, 16, 16]
    assert scales([1, bad, 1, 1], init_scale=8, fixed_scale=True, growth_interval=1) == [8] * 4
    pattern = [bad, 1, bad, bad, 1, 1, bad, 1]
    assert scales(pattern, init_scale=8, hysteresis=2, growth_interval=2) == [8, 8, 8, 4, 2, 2, 4, 4]


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("fused", [False, True])
def test_schedulers_wait_and_each_skip_is_logged(fused):
    class Asking(Given):
        def on_train_batch_end(self, *_):
            answers.append(self.trainer.precision_plugin.last_step_applied)

    answers, logger = [], MemoryLogger()
    model, batches = Asking().using(sgd(1.0, fused=fused), scheduled=True), rows(math.inf, 1, math.inf, math.inf, 1)
    trainer = fit(model, batches, plugins=GradKitPrecision(), logger=logger, log_every_n_steps=50)
    assert scheduler_steps(trainer) == 2
    assert answers == [False, True, False, False, True]
    assert logger.series("grad/skipped_steps") == {0: 1, 2: 2, 3: 3}
    assert model.weight.item() == pytest.approx(-1.9)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("fused", [False, True])
def test_lasting_overflow_stops_the_run_with_finite_weights(fused):
    model, batches = Regressor().using(adamw(fused=fused)), regression(3)
    with pytest.raises(RuntimeError, match="loss scale at its floor of 1"):
        fit(model, [poisoned(batches[0])] * 170 + batches, plugins=GradKitPrecision(), log_every_n_steps=1000)
    assert torch.equal(weights(model), weights(Regressor()))
    fit(model, [poisoned(batches[0])] * 170 + batches, plugins=GradKitPrecision(max_consecutive=200))
    assert_same_training(
        weights(model), plain_torch(Regressor(), in_windows(batches, 1), None, adamw()), Regressor(), 2e-2
    )


@pytest.mark.usefixtures("accelerator_paths")
@pytest.mark.parametrize("fused", [False, True])
def test_no_more_device_reads_than_stock(fused):
    def reads(plugin):
        counter = DeviceReads(plugin)
        fit(Given().using(sgd(fused=fused)), rows(1, 1, 1), counter, plugins=plugin, log_every_n_steps=50)
        return counter.counts

    class DeviceReads(ReadsPerBatch):
        """Leaves out the scaler's read of a flag that the pipeline has already brought to the host."""

        def __init__(self, plugin):
            super().__init__()
            self.spared = isinstance(plugin, GradKitPrecision) and not fused

        def on_train_batch_end(self, *_):
            super().on_train_batch_end()
            self.counts[-1] -= self.spared

    assert reads(GradKitPrecision()) == reads(stock_fp16()) == [int(not fused)] * 3


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "16-true"])
def test_the_trainers_clipping_works_with_fused_optimizers_and_sparse_gradients(precision, sparse, algorithm):
    applied = Applied()
    options = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm}
    model = Tagger(sparse=sparse).using(sgd(fused=not sparse))
    fit(model, token_batches([9]), applied, plugins=GradKitPrecision(precision, 256), **options)
    assert float(applied.gradients[0].norm(2 if algorithm == "norm" else math.inf)) == pytest.approx(0.01, rel=1e-4)


def test_the_scale_survives_a_resume_from_stock_and_back():
    fit(Given(), rows(1), plugins=stock_fp16(256.0)).save_checkpoint("stock.ckpt")
    ours = fit(Given(), rows(math.inf), plugins=GradKitPrecision(), ckpt_path="stock.ckpt", max_epochs=2)
    assert scale_of(ours) == 128
    ours.save_checkpoint("ours.ckpt")
    assert scale_of(fit(Given(), rows(1), plugins=stock_fp16(), ckpt_path="ours.ckpt", max_epochs=3)) == 128


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "fp16"}, "`precision` must be one of '16-mixed'"),
        ({"precision": 64}, "`precision`"),
        ({"init_scale": 0}, "`init_scale`"),
        ({"init_scale": 0.5}, "`min_scale` <= `init_scale`"),
        ({"max_scale": 8}, "<= `max_scale`"),
        ({"init_scale": 1e60}, "fp32's range"),
        ({"growth_interval": 0}, "`growth_interval`"),
        ({"hysteresis": 1.5}, "`hysteresis`"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        GradKitPrecision(**arguments)


def test_the_plugin_among_the_callbacks_is_explained():
    # Lightning 2.5.0 refuses it in words of its own, before it asks the plugin anything.
    message = "Expected a parent" if pl.__version__.startswith("2.5.0") else "to its `plugins`"
    with pytest.raises(ValueError, match=message):
        make_trainer(GradKitPrecision())


def test_lbfgs_and_sharded_masters_are_refused():
    with pytest.raises(ValueError, match="LBFGS.*'bf16-mixed'"):
        fit(Given().using(torch.optim.LBFGS), rows(1), plugins=GradKitPrecision())
    with pytest.raises(TypeError, match="FSDPPrecision"):
        make_trainer(plugins=GradKitPrecision(), **parallel("fsdp1"))

    def run(rank):
        model = Tagger()
        with pytest.raises(ValueError, match="MixedPrecisionPolicy") as raised:
            fit(model, token_batches([4]), plugins=GradKitPrecision("bf16-true"), **parallel("fsdp2", model))
        return raised.type

    assert on_ranks(2, run) == [ValueError] * 2


@pytest.mark.usefixtures("both_paths")
def test_an_overflow_in_the_first_step_of_fused_sgd_leaves_no_momentum():
    model = Given(64).using(sgd(1.0, momentum=0.5, fused=True))
    trainer = fit(model, rows([math.inf] * 64), plugins=GradKitPrecision())
    assert not trainer.optimizers[0].state


def test_half_weights_under_mixed_precision_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match="FP16 gradients.*'16-true'"):
        fit(Given(dtype=torch.float16), rows(1), plugins=GradKitPrecision("16-mixed"))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_complex_gradients_are_unscaled_and_checked(precision):
    class Complex(Given):
        def training_step(self, batch):
            return (self.weight.conj() * batch.float() * (1 + 2j)).real.sum()

    model = Complex()
    model.weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.complex64))
    fit(model, rows(1, float("inf"), 2), plugins=GradKitPrecision(precision, 8))
    assert model.weight.tolist() == [-3 - 6j]
