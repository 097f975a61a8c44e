"""Where the pack can't see the gradient that is applied, it says so once. Elsewhere it raises no false alarm."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from tests.helpers import Given, Module, Regressor, adamw, loader, pack_warnings, regression, rows, sgd, stock_fp16
from tests.pieces import all_together, build, trainer_with
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.usefixtures("no_charts")


class OwnOptimizer(Regressor):
    """Trains with an optimizer that Lightning does not know, and steps a dummy to advance `global_step`."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.own = torch.optim.SGD(self.parameters(), lr=0.1)

    def configure_optimizers(self):
        return torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.0)

    def training_step(self, batch):
        self.own.zero_grad()
        self.manual_backward(self.loss(batch))
        self.own.step()
        self.optimizers().step()


class OwnOptimizerForOneLayer(Regressor):
    def configure_optimizers(self):
        self.own = torch.optim.SGD(self.last.parameters(), lr=0.1)
        return torch.optim.SGD([*self.first.parameters(), *self.middle.parameters()], lr=0.1)

    def on_train_batch_end(self, *_):
        self.own.step()
        self.own.zero_grad()


class OwnOptimizerInTrainingStep(OwnOptimizerForOneLayer):
    def on_train_batch_end(self, *_):
        pass

    def training_step(self, batch):
        super().on_train_batch_end()
        return self.loss(batch)


class Replacing(torch.optim.SGD):
    """Builds the gradient that it applies after the closure has run, as differentially private optimizers do."""

    def step(self, closure=None):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = torch.full_like(parameter, 0.62)
        super().step()
        return loss


class StepsInBackward(Regressor):
    def __init__(self, automatic=True):
        super().__init__()
        self.automatic_optimization = automatic

    def on_train_start(self):
        optimizers = {parameter: torch.optim.SGD([parameter], lr=0.1) for parameter in self.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step)

    def training_step(self, batch):
        if self.automatic_optimization:
            return self.loss(batch)
        self.manual_backward(self.loss(batch))
        return self.optimizers().step()


BLIND = {
    "own optimizer": (OwnOptimizer, "optimizer"),
    "own optimizer for one layer": (OwnOptimizerForOneLayer, "optimizer"),
    "own optimizer in training_step": (OwnOptimizerInTrainingStep, "optimizer"),
    "replaced gradient": (lambda: Regressor().using(lambda parameters: Replacing(parameters, lr=0.1)), "grad"),
    "step in backward": (StepsInBackward, "backward"),
    "manual step in backward": (lambda: StepsInBackward(automatic=False), "backward"),
}


@pytest.mark.parametrize("name", ["stats", "norm", "guard"])
@pytest.mark.parametrize("case", BLIND)
def test_a_gradient_that_the_pack_cannot_see_gives_one_warning(case, name):
    make_model, word = BLIND[case]
    with pack_warnings() as texts:
        trainer_with(*build(name), max_epochs=2).fit(make_model(), loader(regression(4)))
    assert len(texts) == 1, texts
    assert word in texts[0]


@pytest.mark.parametrize("case", BLIND)
def test_it_is_a_finding_too(case):
    make_model, word = BLIND[case]
    guard, report = build("guard", "report")
    with pack_warnings():
        trainer_with(guard, report).fit(make_model(), loader(regression(4)))
    assert any(word in finding and "never got" not in finding for finding in report.findings), report.findings


class Adversaries(Module):
    """Each loss leaves gradients in the other optimizer's parameters, and one optimizer steps less often."""

    def __init__(self, toggling):
        super().__init__()
        self.automatic_optimization, self.toggling = False, toggling
        self.maker, self.critic = nn.Linear(4, 2), nn.Linear(2, 1)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.maker, self.critic)]

    def training_step(self, batch, batch_idx):
        for sign, optimizer in list(zip((1, -1), self.optimizers(), strict=True))[batch_idx % 2 :]:
            if self.toggling:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(sign * self.critic(self.maker(batch[0])).mean())
            optimizer.step()
            if self.toggling:
                self.untoggle_optimizer(optimizer)


class Teacher(Regressor):
    """A target network that is in no optimizer, though nobody has turned its `requires_grad` off."""

    def __init__(self):
        super().__init__()
        self.target = copy.deepcopy(self.last)

    def configure_optimizers(self):
        return torch.optim.SGD([p for name, p in self.named_parameters() if "target" not in name], lr=0.1)

    def on_train_batch_end(self, *_):
        for target, source in zip(self.target.parameters(), self.last.parameters(), strict=True):
            target.data.lerp_(source.data, 0.1)


class HeadOnly(Regressor):
    """The body gets gradients that nothing applies."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.last.parameters(), lr=0.1)


class InnerLoop(Regressor):
    """Optimises a tensor that is no parameter of the model, as an adversarial attack does."""

    def training_step(self, batch):
        shift = torch.zeros(4, requires_grad=True)
        shift.grad = torch.ones(4)
        torch.optim.SGD([shift], lr=0.1).step()
        return self.loss((batch[0] + shift.detach(), batch[1]))


class Wrapping(torch.optim.Optimizer):
    """Hands the step to an inner optimizer, as Lookahead does."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.1)

    def step(self, closure=None):
        return self.inner.step(closure)


class ClearsAfterStep(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        self.zero_grad()
        return loss


class EditsBeforeStep(Regressor):
    def on_before_optimizer_step(self, optimizer):
        self.last.bias.grad = (self.last.bias.grad / 2).to(self.last.bias.dtype)


ORDINARY = {
    "plain": Regressor,
    "fused": lambda: Regressor().using(adamw(fused=True)),
    "nesterov": lambda: Regressor().using(sgd(momentum=0.9, nesterov=True, foreach=True)),
    "wrapping": lambda: Regressor().using(Wrapping),
    "clears after its step": lambda: Regressor().using(lambda parameters: ClearsAfterStep(parameters, lr=0.1)),
    "edits before the step": EditsBeforeStep,
    "adversaries": lambda: Adversaries(toggling=False),
    "toggled adversaries": lambda: Adversaries(toggling=True),
    "target network": Teacher,
    "head only": HeadOnly,
    "inner loop": InnerLoop,
}
SETUPS = {
    "fp32": lambda: build("stats", "guard", "norm"),
    "stock fp16": lambda: [*build("stats", "guard", "norm"), stock_fp16(256.0)],
    "everything": all_together,
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_run_gives_no_warning_and_no_finding(case, setup):
    pieces = [piece for piece in SETUPS[setup]() if not isinstance(piece, kit.GradientReport)]
    (report,) = build("report")
    with pack_warnings() as texts:
        trainer_with(*pieces, report, max_epochs=2).fit(ORDINARY[case](), loader(regression(4)))
    assert texts == []
    assert report.findings == []


def test_lbfgs_and_weight_averaging_give_no_warning():
    with pack_warnings() as texts:
        model = Regressor().using(lambda parameters: torch.optim.LBFGS(parameters, max_iter=3))
        trainer_with(*build("stats", "guard")).fit(model, loader(regression(3)))
        averaging = pl.callbacks.StochasticWeightAveraging(0.1, 1, device="cpu")
        trainer_with(*build("stats", "guard"), averaging, max_epochs=3).fit(Regressor(norm=True), loader(regression(3)))
    assert texts == []


# Importing torch's distributed optimizers scripts some of them.
@pytest.mark.filterwarnings("ignore:`torch.jit.(script|interface)` is deprecated:DeprecationWarning")
@pytest.mark.parametrize("kind", ["ddp", "zero", "fsdp1", "fsdp2"])
def test_several_ranks_give_no_warning(kind):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def run(rank):
        model = Regressor()
        if kind == "zero":
            model.using(lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1))
        options = parallel("ddp", gradient_as_bucket_view=True) if kind in ("ddp", "zero") else parallel(kind, model)
        with pack_warnings() as texts:
            trainer_with(*build("stats", "guard", "norm"), **options).fit(model, loader(regression(3, seed=rank)))
        return texts

    assert on_ranks(2, run) == [[], []]


def test_a_parameter_in_an_optimizer_is_still_missed():
    model = Given()
    model.spare = nn.Parameter(torch.zeros(1))
    guard, report = build("guard", "report")
    with pytest.warns(kit.GradKitWarning, match="spare"):
        trainer_with(guard, report).fit(model, loader(rows(1, 1)))
    assert any("spare" in finding for finding in report.findings)
