"""Optimizers that keep their state in other ways than torch's, as those of timm and pytorch-optimizer do."""

from functools import partial

import pytest
import torch

import lightning_gradkit as kit
from tests.healing import Damage
from tests.helpers import Regressor, fit, pack_warnings, poisoned, regression, weights
from tests.ranks import all_weights, on_ranks, parallel


class Counting(torch.optim.Optimizer):
    """Its rate follows a count of its steps, which it keeps at `place`."""

    def __init__(self, parameters, place):
        super().__init__(parameters, {"lr": 0.1, "decay": 0.0})
        self.place = place
        if place == "a tensor in the group":
            self.param_groups[0]["step"] = torch.zeros(())

    def step(self, closure):
        closure()
        group = self.param_groups[0]
        holder = self.state if self.place == "the state" else group
        if self.place == "a tensor in the group":
            holder["step"].add_(1)
        else:
            holder["step"] = holder.get("step", 0) + 1
        for parameter in (each for each in group["params"] if each.grad is not None):
            parameter.data -= group["lr"] / holder["step"] * parameter.grad


@pytest.mark.parametrize("place", ["the group", "a tensor in the group", "the state"])
@pytest.mark.parametrize(("damage", "restored"), [(2, 0), (6, 4)])
def test_its_count_of_steps_goes_back_in_a_rollback_and_the_users_settings_go_on(place, damage, restored):
    class Scheduling(Regressor):
        def on_train_batch_end(self, *_):
            self.trainer.optimizers[0].param_groups[0]["decay"] += 1

    batches, (model, stock) = regression(10), (Scheduling().using(lambda p: Counting(p, place)) for _ in range(2))
    with pytest.warns(kit.GradKitWarning, match=f"to the weights of step {restored}"):
        trainer = fit(model, batches, Damage(damage), kit.DivergenceRollback(4))
    fit(stock, batches[:restored] + batches[damage + 1 :])
    assert torch.equal(weights(model), weights(stock))
    assert trainer.optimizers[0].param_groups[0]["decay"] == 10


class Ascending(torch.optim.Optimizer):
    """Sharpness-aware: it moves along the gradient that it finds, before it calls the closure."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.state["calls"] = 0

    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        moves = [0 if each.grad is None else 0.05 * each.grad for each in parameters]
        for parameter, move in zip(parameters, moves, strict=True):
            parameter.data += move
        self.state["calls"] += 1
        closure()
        for parameter, move in zip(parameters, moves, strict=True):
            parameter.data -= move + 0.1 * parameter.grad


@pytest.mark.parametrize("bad", [[0], [0, 1, 2, 4], [5]])
def test_one_that_moves_early_survives_bad_batches_in_its_first_steps(bad):
    batches, (model, stock) = regression(8), (Regressor().using(Ascending) for _ in range(2))
    with pack_warnings():
        trainer = fit(model, [poisoned(b) if i in bad else b for i, b in enumerate(batches)], kit.GradientGuard())
    fit(stock, [batch for index, batch in enumerate(batches) if index not in bad])
    assert torch.equal(weights(model), weights(stock))
    assert trainer.optimizers[0].state["calls"] == 8 - len(bad)


def test_in_manual_optimisation_it_may_move_by_a_gradient_that_is_nan():
    class Manual(Regressor):
        automatic_optimization = False

        def training_step(self, batch):
            def closure():
                self.zero_grad()
                self.manual_backward(self.loss(batch))

            closure()
            self.optimizers().step(closure=closure)

    batches, (model, stock) = regression(7), (Manual().using(Ascending) for _ in range(2))
    with pack_warnings() as said:
        fit(model, [poisoned(b) if i in (0, 5) else b for i, b in enumerate(batches)], kit.GradientGuard())
    fit(stock, [batch for index, batch in enumerate(batches) if index not in (0, 5)])
    assert torch.equal(weights(model), weights(stock))
    assert "after the optimizer's first move" in said[0]


def test_momentum_that_it_keeps_in_bf16_stays_so_beside_master_weights():
    class Lean(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            for parameter in self.param_groups[0]["params"]:
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter).bfloat16())
                parameter.data -= 0.1 * momentum.lerp_(parameter.grad.bfloat16(), 0.5)

    model, stock = (Regressor().using(lambda parameters: Lean(parameters, {})) for _ in range(2))
    trainer = fit(model, regression(3), plugins=kit.GradKitPrecision("bf16-true"))
    fit(stock, regression(3))
    assert {state["momentum"].dtype for state in trainer.optimizers[0].state.values()} == {torch.bfloat16}
    torch.testing.assert_close(weights(model), weights(stock), atol=0.004, rtol=0)


def test_a_skip_in_its_first_steps_under_fsdp1_with_accumulation():
    def run(rank, kind):
        batches, model = regression(6, seed=rank), Regressor().using(lambda p: Counting(p, "the group"))
        batches[2] = poisoned(batches[2])
        with pack_warnings():
            return all_weights(fit(model, batches, kit.GradientGuard(), accumulate_grad_batches=2, **parallel(kind)))

    found, wanted = (on_ranks(2, partial(run, kind=kind))[0] for kind in ("fsdp1", "ddp"))
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=0)
