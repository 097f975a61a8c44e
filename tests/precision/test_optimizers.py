"""Other people's optimizers, and other ways to build them, on master weights."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn

from lightning_gradkit import GradientAccumulation, GradKitPrecision, unscaled_grad
from tests.helpers import (
    Module,
    Regressor,
    adamw,
    fit,
    loader,
    make_trainer,
    pack_warnings,
    regression,
    rows,
    sgd,
    weights,
)
from tests.ranks import on_ranks, parallel


class Sharp(torch.optim.SGD):
    """SAM as it is written for automatic optimisation, or with `is_given` for a gradient that is there already."""

    def __init__(self, parameters, is_given):
        super().__init__(parameters, 0.1)
        self.is_given = is_given

    def step(self, closure):
        if not self.is_given:
            closure()
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter.data.add_(0.05 * parameter.grad)
        if self.is_given == "and cleared":
            self.zero_grad()
        closure()


@pytest.mark.parametrize("is_given", [False, "and cleared"])
def test_an_optimizer_that_wants_a_second_gradient_is_refused(is_given):
    with pytest.raises(ValueError, match="Sharp moves the weights and then asks .* 'bf16-mixed'"):
        fit(Regressor().using(lambda p: Sharp(p, is_given)), regression(1), plugins=GradKitPrecision("bf16-true"))


def moved_by_a_hook(parameters):
    def move(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data.add_(0.5)

    optimizer = torch.optim.SGD(parameters, 0.1)
    optimizer.register_step_pre_hook(move)
    return optimizer


@pytest.mark.parametrize("make", [lambda parameters: Sharp(parameters, True), moved_by_a_hook])
def test_an_optimizer_that_only_moves_first_goes_on_with_a_warning(make):
    with pack_warnings() as said:
        trainer = fit(Regressor().using(make), regression(3), plugins=GradKitPrecision("bf16-true"))
    assert (["before it calls its closure" in text for text in said], trainer.global_step) == ([True], 3)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:`torch.jit.script_method` is deprecated")
def test_an_optimizers_step_may_be_compiled():
    def compiled(parameters):
        optimizer = torch.optim.SGD(parameters, 0.1)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer

    models = Regressor().using(compiled), Regressor()
    for model in models:
        fit(model, regression(2), plugins=GradKitPrecision("bf16-true"))
    assert torch.equal(*map(weights, models))


def test_an_optimizer_keeps_its_view_of_a_teacher():
    class Following(torch.optim.SGD):
        def step(self, closure):
            super().step(closure)
            self.teacher[0].add_(1)

    class Taught(FromOne):
        def configure_optimizers(self):
            optimizer = Following([self.weight], 0.1)
            optimizer.teacher = [self.teacher.data]
            return optimizer

    model = Taught()
    model.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)
    fit(model, rows(0, 0), plugins=GradKitPrecision("bf16-true"))
    assert model.teacher.tolist() == [2, 2]


def test_an_optimizers_own_way_to_load_gets_the_masters():
    class Own(torch.optim.SGD):
        def load_state_dict(self, state_dict):
            self.dtypes = {each.dtype for each in self.param_groups[0]["params"]}

    fit(FromOne().using(Own), rows(0), plugins=GradKitPrecision("bf16-true")).save_checkpoint("run.ckpt")
    trainer = fit(FromOne().using(Own), rows(0), plugins=GradKitPrecision("bf16-true"), ckpt_path="run.ckpt")
    assert trainer.optimizers[0].dtypes == {torch.float32}


@pytest.mark.parametrize("parts", [1, 2])
def test_a_wrapper_may_hand_the_closure_on(parts):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            parameters = list(parameters)
            self.inner = [torch.optim.SGD(parameters[at::parts], 0.1) for at in range(parts)]
            super().__init__([each.param_groups[0] for each in self.inner], {})

        def step(self, closure):
            closure()
            for each in self.inner:
                each.step(closure)

    models = Regressor().using(Wrapper), Regressor()
    for model in models:
        fit(model, regression(2), plugins=GradKitPrecision("bf16-true"))
    assert torch.equal(*map(weights, models))


@pytest.mark.parametrize("when", ["configure_optimizers", "mid-run"])
def test_loaded_state_is_not_rounded(when):
    class Warm(Regressor):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            if when == "configure_optimizers":
                self.load_into(optimizer)
            return optimizer

        def on_train_epoch_start(self):
            if when == "mid-run":
                self.trainer.strategy.setup_optimizers(self.trainer)
                self.load_into(self.trainer.optimizers[0])

        def load_into(self, optimizer):
            optimizer.load_state_dict(copy.deepcopy(saved))
            self.loaded = copy.deepcopy(optimizer.state_dict())

    saved, original = fit(Regressor().using(adamw()), regression(2)).optimizers[0].state_dict(), _load()
    fit(model := Warm(), regression(1), plugins=GradKitPrecision("16-true", 256))
    torch.testing.assert_close(model.loaded["state"], saved["state"], rtol=0, atol=0)
    assert _load() is original


def _load():
    return torch.optim.Optimizer.load_state_dict


class Lookahead(torch.optim.Optimizer):
    """It clones its slow weights when built, and holds the fast optimizer in a dict."""

    def __init__(self, parameters):
        self.inner = {"fast": torch.optim.SGD(parameters, 1e-3, momentum=1e-9)}
        super().__init__(self.inner["fast"].param_groups, {})
        self.slow = [[each.detach().clone() for each in group["params"]] for group in self.param_groups]

    def step(self, closure):
        self.inner["fast"].step(closure)
        for fast, slow in zip(self.param_groups[0]["params"], self.slow[0], strict=True):
            fast.data.copy_(slow.add_(fast.data - slow, alpha=0.5))

    def state_dict(self):
        return self.inner["fast"].state_dict()


class FromOne(Module):
    def __init__(self, kind=nn.Parameter):
        super().__init__()
        self.weight = kind(torch.ones(2))

    def loss(self, batch):
        return self.weight.sum()

    def validation_step(self, batch):
        pass


def test_a_wrappers_copy_of_the_weights_gathers_small_updates():
    trainer = fit(model := FromOne().using(Lookahead), rows(*[0] * 200), plugins=GradKitPrecision("bf16-true"))
    assert model.weight.tolist() == pytest.approx([0.9] * 2, abs=0.005)
    assert len(trainer.optimizers[0].state_dict()["state"]) == 1


def test_an_optimizer_finds_its_parameters_class_and_attributes():
    class Bounded(nn.Parameter):
        pass

    class Choosy(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure):
            closure()
            for each in self.param_groups[0]["params"]:
                if each.requires_grad and isinstance(each, Bounded):
                    each -= getattr(each, "rate", 0) * each.grad

    model = FromOne(Bounded).using(lambda parameters: Choosy(parameters, {}))
    model.weight.rate = 1e-3
    trainer = fit(model, rows(*[0] * 100), plugins=GradKitPrecision("bf16-true"))
    (master,) = trainer.precision_plugin.state_dict()["masters"].values()
    assert (type(master), vars(master), master.tolist()) == (torch.Tensor, {}, pytest.approx([0.9] * 2, abs=1e-5))


def test_a_stochastic_average_is_fp32_after_a_validation():
    averaging = StochasticWeightAveraging(0.005, swa_epoch_start=2)
    trainer = make_trainer(averaging, plugins=GradKitPrecision("bf16-true"), max_epochs=60)
    trainer.validate(model := FromOne().using(sgd(0.005)), loader(rows(0)), verbose=False)
    trainer.fit(model, loader(rows(0)))
    assert model.weight.tolist() == pytest.approx([1 - 0.005 * 30] * 2, abs=0.005)


class Pair(Regressor):
    """Each layer has an optimizer, and is frozen for the other's pass."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), 0.1) for each in (self.first, self.last)]

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_toggled_optimizers_under_ddp(precision):
    def train(**options):
        fit(model := Pair(), regression(4), plugins=GradKitPrecision(precision, 256), **options)
        return weights(model)

    for found in on_ranks(2, lambda _: train(**parallel("ddp", find_unused_parameters=True))):
        torch.testing.assert_close(found, train(), rtol=0, atol=0)


@pytest.mark.parametrize(("order", "window"), [("after", 1), ("after", 2), ("before", 2), ("into a sum", 1)])
def test_an_assigned_true_gradient_is_not_unscaled_again(order, window):
    class Assigning(Pair):
        def training_step(self, batch):
            first, last = self.optimizers()
            self.zero_grad()
            if order != "after":
                self.assign(batch)
            if order == "before":
                last.step()
            self.manual_backward(self.loss(batch))
            if order == "after":
                self.assign(batch)
            first.step()
            if order != "before":
                last.step()

        def assign(self, batch):
            parameters = list(self.last.parameters())
            for parameter, gradient in zip(parameters, unscaled_grad(self, self.loss(batch), parameters), strict=True):
                parameter.grad = gradient * 1 if order == "before" else gradient

    fit(wanted := Assigning(), regression(4), GradientAccumulation(window, "samples"))
    fit(model := Assigning(), regression(4), GradientAccumulation(window, "samples"), plugins=GradKitPrecision(16, 256))
    torch.testing.assert_close(weights(model), weights(wanted), rtol=0, atol=2e-3)
