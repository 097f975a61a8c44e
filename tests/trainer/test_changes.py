"""Models, optimizers, losses and loaders that change in the middle of a `fit`."""

import gc
import math
import weakref

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

import lightning_gradkit as kit
from tests.helpers import (
    Applied,
    Given,
    Regressor,
    Shortage,
    fit,
    make_trainer,
    pack_warnings,
    regression,
    relative_error,
    rows,
    sgd,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


def in_epoch(epoch, action):
    return LambdaCallback(
        on_train_epoch_start=lambda trainer, model: model.current_epoch == epoch and action(trainer, model)
    )


def split(loss_of, batches):
    """The relative error of each step's gradient, and the warnings other than those for the lack of memory."""

    class Summed(Regressor):
        def loss(self, batch):
            return loss_of((self(batch[0]) - batch[1]).square(), batch[0], self.global_step)

    fit(Summed().using(sgd(0.01)), batches, wanted := Applied())
    model = Summed().using(sgd(0.01))
    Shortage(model, model.first, lambda _, size: size > 2 and "forward")
    with pack_warnings() as said:
        fit(model, batches, kit.OOMSplit(), found := Applied())
    return list(map(relative_error, found.gradients, wanted.gradients)), [t for t in said if "Out of memory" not in t]


@pytest.mark.parametrize("later", [torch.mean, lambda errors: errors.sum() + errors.mean()])
def test_a_mean_that_comes_into_a_summed_loss_gets_a_warning(later):
    errors, said = split(lambda errors, _, step: later(errors) if step >= 2 else errors.sum(), regression(4))
    assert max(errors[:2]) < 1e-5
    assert ["now seems to have a mean" in text for text in said] == [True]


def test_that_warning_is_for_a_split_alone():
    class Phased(Regressor):
        def loss(self, batch):
            errors = (self(batch[0]) - batch[1]).square()
            return errors.sum() + errors.mean() if self.global_step else errors.sum()

    with pack_warnings() as said:
        fit(Phased(), regression(6), kit.GradientAccumulation(batches=2))
    assert not any("Chunks" in text for text in said)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda errors, x, _: sum(row.mean() * (1 + int(first > 0)) for row, first in zip(errors, x[:, 0], strict=True)),
        lambda errors, x, _: errors.sum() + torch.tensor(0.5) * errors.square().sum(),
        lambda errors, x, _: errors.sum() + 0.1 * errors.norm(1),
    ],
)
def test_a_sum_that_stays_one_is_split_exactly_and_in_silence(loss_of):
    errors, said = split(loss_of, regression(4))
    assert max(errors) < 1e-5
    assert not said


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_lbfgs_is_refused_also_if_it_comes_later(precision):
    def swap(trainer, model):
        trainer.optimizers = [torch.optim.LBFGS(model.parameters())]

    with pytest.raises(ValueError, match="LBFGS evaluates the loss several times"):
        fit(Regressor(), regression(2), in_epoch(1, swap), plugins=kit.GradKitPrecision(precision, 8), max_epochs=2)


def test_the_parameters_of_a_replaced_optimizer_are_freed():
    heads, alive = [], []

    def renew(trainer, model):
        model.last = nn.Linear(8, 2)
        heads.append(weakref.ref(model.last.weight))
        trainer.strategy.setup_optimizers(trainer)

    def count(*_):
        gc.collect()
        alive.append(sum(head() is not None for head in heads))

    callback = LambdaCallback(on_train_epoch_start=renew, on_train_epoch_end=count)
    fit(Regressor(), regression(2), callback, kit.GradientNormClipping(1.0), max_epochs=8)
    assert max(alive) <= 2


def test_a_skip_leaves_buffers_that_have_grown_with_the_parameters():
    class Splats(Given):
        def __init__(self):
            super().__init__(2)
            self.register_buffer("hits", torch.zeros(2))

        def training_step(self, batch, batch_idx):
            if batch_idx == 1 and len(self.weight) == 2:
                self.weight.data, self.weight.grad, self.hits = self.weight.data.repeat(2), None, self.hits.repeat(2)
            self.hits += 1
            return (self.weight * self.hits).sum() * batch

    with pack_warnings():
        fit(model := Splats(), list(torch.tensor([1, math.nan, 1])), kit.GradientGuard())
    assert model.weight.tolist() == [-4.0] * 4


def test_it_restores_a_buffer_of_such_a_module_that_is_nan():
    class Splats(Given):
        def __init__(self):
            super().__init__(2)
            self.register_buffer("hits", torch.zeros(2))
            self.register_buffer("level", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            if batch_idx == 1 and len(self.weight) == 2:
                self.weight.data, self.weight.grad, self.hits = self.weight.data.repeat(2), None, self.hits.repeat(2)
            self.level += batch
            return (self.weight + self.hits).sum() * self.level

    with pack_warnings():
        fit(model := Splats(), list(torch.tensor([1, math.nan, 1])), kit.GradientGuard())
    assert (model.level.item(), model.weight.tolist()) == (2, [-3.0] * 4)


@pytest.mark.parametrize("size", [2, 2.0])
def test_it_leaves_one_that_holds_the_new_size(size):
    class Splats(Given):
        def __init__(self):
            super().__init__(2)
            self.register_buffer("size", torch.tensor(size))

        def training_step(self, batch, batch_idx):
            if batch_idx == 1 and len(self.weight) == 2:
                self.weight.data, self.weight.grad = self.weight.data.repeat(2), None
                self.size *= 2
            return self.weight[: int(self.size)].sum() * batch

    with pack_warnings():
        fit(model := Splats(), list(torch.tensor([1, math.nan, 1])), kit.GradientGuard())
    assert model.weight.tolist() == [-2.0] * 4


def test_but_it_restores_one_that_has_only_grown_to_their_size():
    class Centred(Given):
        def __init__(self):
            super().__init__(2)
            self.register_buffer("centre", torch.zeros(1))

        def loss(self, batch):
            self.centre = self.centre + batch.mean(0)
            return super().loss(batch + self.centre)

    with pack_warnings():
        fit(model := Centred(), rows([math.nan] * 2, [1, 2]), kit.GradientGuard())
    assert model.weight.tolist() == [-2, -4]


@pytest.mark.parametrize("is_new", [False, True])
def test_inf_that_comes_into_a_later_layer_is_damage(is_new):
    def join(trainer, model):
        if is_new:
            model.last = nn.Linear(8, 2)
            trainer.strategy.setup_optimizers(trainer)
        model.last.requires_grad_()

    model = Regressor()
    model.last.requires_grad_(False)
    damage = LambdaCallback(
        on_train_batch_start=lambda t, m, *_: t.global_step == 5 and m.last.bias.data.fill_(math.inf)
    )
    with pack_warnings(), pytest.raises(RuntimeError, match=r"inf has been written into last\.bias"):
        fit(model, regression(3), in_epoch(1, join), damage, kit.GradientGuard(), max_epochs=2)


@pytest.mark.parametrize("piece", [kit.GradientGuard, kit.DivergenceRollback])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_table_that_joins_the_training_with_inf_is_no_damage(piece, is_new):
    def run(*callbacks):
        def join(trainer, model):
            model.table = table.requires_grad_()
            trainer.optimizers[0].add_param_group({"params": [table]})

        model, table = Regressor(), nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
        if not is_new:
            model.table = table
        model.configure_optimizers = lambda: sgd()(model.last.parameters())
        fit(model, regression(3), in_epoch(1, join), *callbacks, max_epochs=3)
        return weights(model)

    assert run(piece()).equal(run())


UNUSUAL = {
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "mkldnn": lambda: torch.ones(2, 2).to_mkldnn(),
    "masked": lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of (nested tensors|MaskedTensors) is in prototype")
@pytest.mark.parametrize("piece", [kit.GradientGuard, kit.DivergenceRollback, kit.GradKit])
@pytest.mark.parametrize("kind", UNUSUAL)
def test_a_frozen_weight_of_an_unusual_kind_is_left_alone(kind, piece):
    if kind == "mkldnn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    model = Given()
    model.table = nn.Parameter(UNUSUAL[kind](), requires_grad=False)
    model.configure_optimizers = lambda: sgd(1.0)([model.weight])
    with pack_warnings():
        fit(model, rows(1, math.nan, 2), piece())
    assert model.weight.item() == (-2 if piece is kit.DivergenceRollback else -3)


def test_a_pattern_whose_layer_is_removed_ends_with_a_warning():
    def remove(trainer, model):
        model.middle, model.last = nn.Identity(), nn.Linear(8, 2)
        trainer.strategy.setup_optimizers(trainer)

    clipping = kit.GradientNormClipping(1e-3, groups=["middle", "last"])
    with pytest.warns(kit.GradKitWarning, match="'middle' in `groups` matches no parameter.*goes on without"):
        fit(Regressor(), regression(2), in_epoch(1, remove), clipping, applied := LastHead(), max_epochs=2)
    assert applied.norm == pytest.approx(1e-3, rel=1e-3)


class LastHead(LambdaCallback):
    def on_train_batch_end(self, trainer, model, *_):
        self.norm = float(torch.cat([each.grad.flatten() for each in model.last.parameters()]).norm())


def test_a_reloaded_loader_is_read_by_its_own_settings():
    def as_rows(samples):
        return [list(sample) for sample in samples]

    class Reloaded(Regressor):
        def train_dataloader(self):
            samples = list(zip(*regression(1, 16)[0], strict=True))
            return DataLoader(samples, 8, collate_fn=as_rows) if self.current_epoch else DataLoader(samples, 4)

        def loss(self, batch):
            return super().loss(list(map(torch.stack, zip(*batch, strict=True))) if self.current_epoch else batch)

    def run(fits, *callbacks):
        model = Reloaded()
        Shortage(model, model.first, lambda _, size: size > fits and "forward")
        make_trainer(*callbacks, max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(model)
        return weights(model)

    torch.testing.assert_close(run(4, kit.OOMSplit()), run(8), rtol=0, atol=1e-6)


@pytest.mark.parametrize("starts_automatic", [False, True])
def test_a_switch_between_automatic_and_manual_optimisation_is_named(starts_automatic):
    class Switched(Regressor):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if self.automatic_optimization:
                return loss
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
            return None

    model = Switched()
    model.automatic_optimization = starts_automatic
    switch = in_epoch(1, lambda _, model: setattr(model, "automatic_optimization", not starts_automatic))
    with pack_warnings() as said:
        fit(model, regression(2), switch, kit.GradientGuard(), max_epochs=3)
    assert len(said) == 1
    assert said[0].startswith("`automatic_optimization` has changed during `fit`")
