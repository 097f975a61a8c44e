import math

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_gradkit import GradientNormClipping, GradKitPrecision, unscaled_grad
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
    flat,
    in_windows,
    loader,
    make_trainer,
    plain_torch,
    poisoned,
    regression,
    rows,
    scheduler_steps,
    sgd,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel


def scale_of(trainer):
    return trainer.precision_plugin.scaler.get_scale()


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


class Manual(pl.LightningModule):
    """Two weights, each with SGD at rate 1, and a `training_step` given as a function."""

    def __init__(self, step, shared=False):
        super().__init__()
        self.automatic_optimization, self.step, self.shared = False, step, shared
        self.a, self.b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

    def configure_optimizers(self):
        return [torch.optim.SGD([self.a], lr=1), torch.optim.SGD([self.b, self.a][: 1 + self.shared], lr=1)]

    def training_step(self, batch, batch_idx):
        self.batch_idx = batch_idx
        self.step(self, *self.optimizers())


def one_backward_two_optimizers(self, first, second):
    self.zero_grad()
    self.manual_backward((self.a * self.b).sum() / 8)
    first.step()
    second.step()


def retained_graph(self, first, second):
    self.zero_grad()
    loss = (self.a * self.b).sum() / 16
    self.manual_backward(loss, retain_graph=True)
    self.manual_backward(loss, inputs=[self.b])
    first.step()
    second.step()


def created_graph(self, first, second):
    self.zero_grad()
    self.manual_backward((self.a**2 * self.b).sum() / 16, create_graph=True)
    first.step()
    second.step()


def vector_output(self, first, second):
    self.zero_grad()
    self.manual_backward(self.a * self.b, gradient=torch.tensor([0.125, -0.25]))
    second.step()
    first.step()


def several_steps(self, first, second):
    for _ in range(3):
        first.zero_grad()
        self.manual_backward(self.a.square().sum() / 32)
        first.step()


def one_gradient_stepped_twice(self, first, second):
    first.zero_grad()
    self.manual_backward(self.a.sum() / 32)
    first.step()
    first.step()


def gradient_kept_over_batches(self, first, second):
    first.zero_grad()
    self.manual_backward((self.a.sum() + self.b.sum()) / 32)
    first.step()
    if self.batch_idx % 3 == 2:
        second.step()
        second.zero_grad()


def clipped(self, first, second):
    self.zero_grad()
    self.manual_backward((3 * self.a.sum() + 4 * self.b.sum()) / 8)
    self.clip_gradients(first, 0.125)
    self.clip_gradients(second, 0.25, "value")
    first.step()
    second.step()


def optimizer_without_gradients(self, first, second):
    second.step()
    first.zero_grad()
    self.manual_backward(self.a.sum() / 8)
    first.step()


def closure(self, first, second):
    def evaluate():
        first.zero_grad()
        self.manual_backward(self.a.square().sum() / 16)

    first.step(evaluate)


def penalty(self, first, second):
    self.zero_grad()
    x = torch.ones(2, requires_grad=True)
    (slope,) = unscaled_grad(self, (self.a * x).sum(), x, create_graph=True)
    self.manual_backward(slope.square().sum() / 16)
    first.step()


def gradient_set_by_hand(self, first, second):
    self.a.grad = torch.autograd.grad(self.a.square().sum() / 16, self.a)[0]
    first.step()


def scaler_called_by_hand(self, first, second):
    first.zero_grad()
    loss = self.a.sum() / 8
    (self.trainer.scaler.scale(loss) if self.trainer.scaler else loss).backward()
    first.step()


FORMS = [
    one_backward_two_optimizers,
    retained_graph,
    created_graph,
    vector_output,
    several_steps,
    one_gradient_stepped_twice,
    gradient_kept_over_batches,
    clipped,
    optimizer_without_gradients,
    closure,
    penalty,
    gradient_set_by_hand,
    scaler_called_by_hand,
]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("16-mixed", 1e-6), ("16-true", 5e-3), ("bf16-true", 3e-2)])
@pytest.mark.parametrize("step", FORMS)
def test_every_form_of_backward_equals_fp32_while_the_scale_moves(step, precision, tolerance, shared):
    model, wanted = Manual(step, shared), Manual(step, shared)
    trainer = fit(model, rows(*[0] * 6), plugins=GradKitPrecision(precision, 2, growth_interval=1, max_scale=1024))
    fit(wanted, rows(*[0] * 6))
    assert_same_training(weights(model), weights(wanted), Manual(step), tolerance)
    assert trainer.scaler is None or scale_of(trainer) >= 64


def test_one_overflow_of_a_shared_backward_halves_the_scale_once():
    def step(self, first, second):
        self.zero_grad()
        self.manual_backward((self.a.sum() + self.b.sum()) * math.inf)
        first.step()
        second.step()

    assert scale_of(fit(Manual(step), rows(0), plugins=GradKitPrecision(init_scale=8))) == 4


def test_an_overridden_backward_and_a_none_step():
    class Doubling(Given):
        def training_step(self, batch):
            return None if batch.sum() < 0 else self.loss(batch)

        def backward(self, loss):
            (2 * loss).backward()

    applied = Applied()
    trainer = fit(Doubling().using(scheduled=True), rows(-1, 1, -1, 3), applied, plugins=GradKitPrecision())
    assert applied.values == [2, 6]
    assert scheduler_steps(trainer) == 2


def test_unscaled_grad_keeps_what_fp16_would_flush_to_zero():
    def step(self, *_):
        x = torch.ones(1, 2, requires_grad=True)
        output = (x @ self.a.view(2, 1)).float().sum() * 1e-9
        self.plain = torch.autograd.grad(output, x, retain_graph=True)[0]
        self.found = unscaled_grad(self, output, x)[0]

    fit(model := Manual(step), rows(0), plugins=GradKitPrecision())
    assert not model.plain.any()
    assert model.found.view(-1).tolist() == pytest.approx([1e-9] * 2, rel=1e-3)


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
@pytest.mark.parametrize("make", [adamw(), adamw(fused=True), lambda p: torch.optim.Adagrad(p, 0.05)])
def test_half_weights_train_like_fp32(precision, make):
    model, wanted = (Regressor(norm=True).using(make, scheduled=True) for _ in range(2))
    batches = regression(1, 32) * 20
    trainer = fit(model, batches, GradientNormClipping(0.5), plugins=GradKitPrecision(precision, 256))
    fit(wanted, batches, gradient_clip_val=0.5)
    half = torch.float16 if precision == "16-true" else torch.bfloat16
    assert (model.first.weight.dtype, model.norm.weight.dtype) == (half, torch.float32)
    assert all(v.dtype == torch.float32 for state in trainer.optimizers[0].state.values() for v in state.values())
    assert model.float().loss(batches[0]).item() == pytest.approx(wanted.loss(batches[0]).item(), rel=0.02)


def test_masters_gather_updates_too_small_for_half_and_follow_edits():
    class Clamping(Given):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 99:
                self.weight.data[1].fill_(4)

    model = Clamping(2).using(sgd(1e-3))
    nn.init.ones_(model.weight)
    fit(model, rows(*[[1, 1]] * 125), plugins=GradKitPrecision("bf16-true"))
    assert model.weight.tolist() == [0.875, torch.tensor(3.975).bfloat16().item()]


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
def test_resume_is_bit_identical(precision):
    def run(epochs, checkpoint=None):
        plugin = GradKitPrecision(precision, 2.0**19, growth_interval=3, hysteresis=2)
        model = Regressor(norm=True).using(adamw(), scheduled=True)
        fit(model, regression(5), plugins=plugin, max_epochs=epochs, ckpt_path=checkpoint).save_checkpoint("a.ckpt")
        saved = torch.load("a.ckpt", weights_only=True)
        return [saved[key] for key in ("state_dict", "GradKitPrecision")], saved["optimizer_states"][0]["state"]

    whole = run(4)
    run(2)
    torch.testing.assert_close(run(4, "a.ckpt"), whole, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_masters_under_ddp_start_from_rank_zero(precision):
    data = [regression(6, seed=rank) for rank in range(2)]

    def run(rank):
        model, plugin = Regressor(), GradKitPrecision(precision, 256)
        model.first.weight.data.mul_(1 + 1e-5 * rank)
        fit(model, data[rank], plugins=plugin, **parallel("ddp", gradient_as_bucket_view=True))
        return flat(plugin.state_dict()["masters"].values())

    first, second = on_ranks(2, run)
    assert torch.equal(first, second)
    wanted = plain_torch(Regressor(), list(zip(*data, strict=True)))
    assert_same_training(first, wanted, Regressor(), 5e-3 if precision == "16-true" else 3e-2)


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


class ClipsEachMicroBatch(Given):
    def on_after_backward(self):
        if isinstance(self.trainer.precision_plugin, GradKitPrecision):
            self.clip_gradients(self.optimizers(), 100.0)
        elif self.trainer.fit_loop.epoch_loop.batch_idx == 0:
            self.trainer.scaler.unscale_(self.trainer.optimizers[0])


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_unscaling_in_mid_window_is_right_or_refused(precision):
    applied = Applied()
    fit(
        ClipsEachMicroBatch(),
        rows(1, 3, 2, 4),
        applied,
        plugins=GradKitPrecision(precision, 256),
        accumulate_grad_batches=2,
    )
    assert applied.values == [2, 3]
    with pytest.raises(RuntimeError, match="already been called"):
        fit(ClipsEachMicroBatch(), rows(1, 3), GradientNormClipping(9), plugins=stock_fp16(), accumulate_grad_batches=2)


def test_validating_first_does_not_round_the_masters():
    model, trainer = Regressor().using(sgd(0.0)), make_trainer(plugins=GradKitPrecision("bf16-true"))
    model.validation_step = lambda batch: None
    trainer.validate(model, loader(regression(1)), verbose=False)
    trainer.fit(model, loader(regression(1)))
    assert torch.equal(flat(trainer.precision_plugin.state_dict()["masters"].values()), weights(Regressor()))
