"""Mistakes in a module's code that raise no error, and sound code that resembles them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from lightning_gradkit.ops.misfits import Misfit, misfits
from lightning_gradkit.report.checkpoints import load_run
from lightning_gradkit.report.findings import findings
from tests.helpers import Module, adamw, fit, pack_warnings, stock_fp16
from tests.report.test_findings import Classifier, found_in, labelled

pytestmark = [pytest.mark.usefixtures("no_charts"), pytest.mark.filterwarnings("ignore:Using a target size")]

ROWS = 4
# Each is given square logits, so that shapes alone tell nothing, and labels.
LOSSES = {
    Misfit.SQUASHED: [
        lambda x, y: F.cross_entropy(x.softmax(1), y),
        lambda x, y: F.cross_entropy(x.sigmoid().float().view(-1, ROWS), y, label_smoothing=0.1) + x.square().mean(),
        lambda x, y: F.cross_entropy(x.softmax(1)[..., None, None], y[:, None, None]),
        lambda x, y: F.binary_cross_entropy_with_logits(x[:, :1].sigmoid().squeeze(), y.clamp(max=1).float()),
    ],
    Misfit.NO_LOG: [lambda x, y: F.nll_loss(x, y), lambda x, y: F.nll_loss(x.softmax(1), y)],
    Misfit.ACROSS_ROWS: [
        lambda x, y: F.nll_loss(x.log_softmax(0), y),
        lambda x, y: F.nll_loss(x.double().log_softmax(0), y),
    ],
    Misfit.ALL_PAIRS: [
        lambda x, y: F.mse_loss(x[:, :1], y.float()),
        lambda x, y: F.l1_loss(x[:, 0], y.float()[:, None]),
        lambda x, y: F.huber_loss(x[:, :1], y.float()),
        lambda x, y: torch.autocast("cpu")(F.mse_loss)(x[:, :1].bfloat16(), y.float()),
        lambda x, y: torch.autocast("cpu")(F.l1_loss)(x[:, :1].bfloat16(), y.float()),
        lambda x, y: (y - x[:, :1]).double().square().mean(),
        lambda x, y: (y - x[:, :1]).square().mean().sqrt(),
        lambda x, y: (x.view(ROWS, 1, 2, 2) - torch.ones(ROWS, 2, 2)).abs().sum(),
    ],
    None: [
        lambda x, y: F.cross_entropy(x, y) + F.cross_entropy(x.T, y),
        lambda x, y: F.cross_entropy(30 * x.sigmoid(), y),
        lambda x, y: F.nll_loss(x.softmax(1).log(), y),
        lambda x, y: F.nll_loss(-x, y),
        lambda x, y: F.nll_loss((x @ x.T).log_softmax(0), y),
        lambda x, y: F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)),
        lambda x, y: F.binary_cross_entropy_with_logits(x, x.sigmoid()),
        lambda x, y: F.binary_cross_entropy_with_logits(x.detach(), x.sigmoid()),
        lambda x, y: F.mse_loss(x, y.float()),
        lambda x, y: F.mse_loss(x[:1, :1], y[:1].float()),
        lambda x, y: (x[:, :1] - x[:, 0]).square().mean(),
        lambda x, y: (x[:, :1] - y).square().amin(1).mean(),
        lambda x, y: F.smooth_l1_loss(x[:, None], torch.ones(ROWS, ROWS, 1)),
    ],
}


@pytest.mark.parametrize(("wanted", "loss"), [(key, loss) for key, losses in LOSSES.items() for loss in losses])
def test_what_a_loss_is_given(wanted, loss):
    logits = nn.Linear(3, ROWS)(torch.randn(ROWS, 3))
    found = set(misfits(loss(logits, torch.arange(ROWS))))
    assert found - {Misfit.LONE_ENTROPY, Misfit.LONE_BINARY_ENTROPY} == {wanted} - {None}


def trained_on(loss):
    model = Classifier().using(adamw(0.003))
    model.loss = lambda batch: loss(model.head(model.second(model.first(batch[0]).relu()).relu()), batch[1])
    return model


@pytest.mark.parametrize("accumulation", [{}, {"accumulate_grad_batches": 2}])
@pytest.mark.parametrize(
    ("misfit", "remedy"),
    [
        (Misfit.SQUASHED, "Remove that softmax"),
        (Misfit.NO_LOG, "put `log_softmax` before"),
        (Misfit.ACROSS_ROWS, "`dim=1`"),
        (Misfit.ALL_PAIRS, "the same shape"),
    ],
)
def test_it_is_the_first_finding_and_a_checkpoint_keeps_it(misfit, remedy, accumulation):
    report = kit.GradientReport(print_summary=False)
    fit(trained_on(LOSSES[misfit][0]), labelled(30), report, **accumulation).save_checkpoint("run.ckpt")
    assert remedy in report.findings[0]
    assert list(map(str, findings(load_run("run.ckpt")))) == report.findings


@pytest.mark.parametrize(
    ("loss", "remedy"),
    [
        (lambda x, y: -F.cross_entropy(x, y), "remove the minus sign"),
        (lambda x, y: F.binary_cross_entropy_with_logits(x, 255.0 * F.one_hot(y, 4)), "between 0 and 1"),
    ],
)
def test_a_cross_entropy_that_is_negative(loss, remedy):
    assert remedy in found_in(trained_on(loss), labelled(30), kit.GradientAccumulation(1))[0]


def test_a_bounded_loss_may_pick_its_probability_with_nll_loss():
    assert found_in(trained_on(lambda x, y: 1 + F.nll_loss(x.softmax(1), y)), labelled(30)) == []


class Manual(Module):
    def __init__(self, step, optimizers=1):
        super().__init__()
        self.automatic_optimization, self.run_step, self.count = False, step, optimizers
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 4)

    def training_step(self, batch):
        def backward(head=self.head):
            self.manual_backward(F.cross_entropy(head(self.body(batch[0]).relu()), batch[1]))

        self.run_step(self, backward, self.optimizers())

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in ([self], [self.body, self.head])[self.count - 1]]


def never_clears(model, backward, optimizer):
    backward()
    optimizer.step()


def clearing_with(clear, *, first):
    def step(model, backward, optimizer):
        if first:
            clear(model)
        never_clears(model, backward, optimizer)
        if not first:
            clear(model)

    return step


def through_data(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


@pytest.mark.parametrize("plugins", [list, lambda: [stock_fp16(4.0)]])
def test_a_forgotten_zero_grad_is_found(plugins):
    (finding,) = found_in(Manual(never_clears), labelled(10), plugins=plugins())
    assert "are not cleared between steps" in finding


@pytest.mark.parametrize("beside", [list, lambda: [kit.GradientAccumulation(2), kit.GradientGuard()]])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("clear", [nn.Module.zero_grad, lambda model: model.zero_grad(False), through_data])
def test_any_way_to_clear_them_will_do(clear, first, beside):
    assert found_in(Manual(clearing_with(clear, first=first)), labelled(16), *beside()) == []


@pytest.mark.parametrize("cleared", [(0, 1), (0,)])
def test_each_optimizer_is_judged_by_itself_though_both_losses_reach_it(cleared):
    def in_turn(model, backward, optimizers):
        for index, optimizer in enumerate(optimizers):
            if index in cleared:
                optimizer.zero_grad(set_to_none=False)
            never_clears(model, backward, optimizer)

    found = found_in(Manual(in_turn, optimizers=2), labelled(10))
    assert [each.startswith("The gradients (optimizer 1) are not") for each in found] == [True] * (2 - len(cleared))


def steps_the_first(model, backward, optimizers):
    model.zero_grad()
    never_clears(model, backward, optimizers[0])


def test_an_optimizer_that_never_steps_is_found():
    (finding,) = found_in(Manual(steps_the_first, optimizers=2), labelled(100))
    assert finding.startswith("Optimizer 1 has never stepped")


def test_one_that_has_no_gradient_yet_is_not_called_idle():
    def warm_up(model, backward, optimizers):
        steps_the_first(model, lambda: backward(head=nn.Identity()), optimizers)

    assert not any("never stepped" in each for each in found_in(Manual(warm_up, optimizers=2), labelled(100)))


def test_nor_is_one_that_steps_outside_lightning():
    def with_raw(model, backward, optimizers):
        steps_the_first(model, backward, optimizers)
        optimizers[1].optimizer.step()

    with pack_warnings():
        (finding,) = found_in(Manual(with_raw, optimizers=2), labelled(100))
    assert "outside Lightning" in finding
