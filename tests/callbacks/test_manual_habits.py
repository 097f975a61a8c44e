"""Ways to write a manual `training_step` other than one `step()` call in each batch."""

import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from tests.helpers import (
    Regressor,
    assert_same_training,
    fit,
    in_windows,
    plain_torch,
    poisoned,
    regression,
    sgd,
    weights,
)
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:GradientGuard skipped")


class Manual(Regressor):
    def __init__(self, norm=False):
        super().__init__(norm=norm)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.learn(self.optimizers(), batch)

    def learn(self, optimizer, batch):
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


class InHook(Manual):
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))

    def on_train_batch_end(self, *_):
        self.optimizers().step()
        self.zero_grad()


def with_bad_batch(count, at):
    batches = regression(count)
    return [*batches[:at], poisoned(batches[at]), *batches[at + 1 :]]


def test_a_skipped_step_in_a_hook_undoes_only_its_batch():
    fit(model := InHook(norm=True), with_bad_batch(10, 8), kit.GradientGuard())
    fit(wanted := Manual(norm=True), with_bad_batch(10, 8), kit.GradientGuard())
    assert model.norm.num_batches_tracked == 9
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_steps_in_a_hook_are_not_accumulated_and_the_run_says_so():
    with pytest.warns(kit.GradKitWarning, match="steps in a hook"):
        fit(InHook(), regression(4), kit.GradientAccumulation(2))


def test_a_skip_undoes_no_more_than_its_window_when_windows_never_close_together():
    class Late(Manual):
        def configure_optimizers(self):
            self.critic = nn.Linear(2, 1)
            return [torch.optim.SGD(each.parameters(), 0.1) for each in (self.last, self.critic)]

        def training_step(self, batch, batch_idx):
            first, second = self.optimizers()
            self.learn(first, batch)
            if batch_idx:
                second.zero_grad()
                self.manual_backward(self.critic(batch[1]).square().mean())
                second.step()

    fit(model := Late(norm=True), with_bad_batch(24, 17), kit.GradientAccumulation(4, "samples"), kit.GradientGuard())
    assert 20 <= model.norm.num_batches_tracked < 24
    assert model.norm.running_mean.isfinite().all()


@pytest.mark.parametrize("calls", [[8], [4, 4, 12], [3, 1, 8], [2, 2, 2, 2]])
def test_several_calls_in_a_batch_fill_windows_to_the_end(calls):
    class Truncated(Manual):
        def training_step(self, batch):
            for part in zip(*(each.split(2) for each in batch), strict=True):
                self.learn(self.optimizers(), part)

    batches = regression(0, [2 * count for count in calls])
    parts = [part for batch in batches for part in zip(*(each.split(2) for each in batch), strict=True)]
    fit(model := Truncated(), batches, kit.GradientAccumulation(4))
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(parts, 4)), Regressor())


def test_a_resumed_run_closes_an_epochs_last_window_at_the_same_point():
    class Marking(Manual):
        def training_step(self, batch):
            for _ in range(1 + (self.global_step == 0)):
                self.learn(self.optimizers(), batch)
            self.after_step = weights(self)

    fit(whole := Marking(), regression(2), kit.GradientAccumulation(3), max_epochs=2)
    fit(Marking(), regression(2), kit.GradientAccumulation(3)).save_checkpoint("run.ckpt")
    fit(resumed := Marking(), regression(2), kit.GradientAccumulation(3), max_epochs=2, ckpt_path="run.ckpt")
    assert torch.equal(resumed.after_step, whole.after_step)


def test_a_closure_at_other_weights_is_not_accumulated():
    class Sharp(torch.optim.SGD):
        def step(self, closure):
            with torch.no_grad():
                for parameter in self.param_groups[0]["params"]:
                    parameter += 0.05 * parameter.grad
            self.zero_grad()
            closure()
            super().step()

    class WithClosure(Manual):
        def training_step(self, batch):
            def closure():
                self.manual_backward(self.loss(batch))

            self.zero_grad()
            closure()
            self.optimizers().step(closure)

    def train(*callbacks):
        fit(model := WithClosure().using(lambda parameters: Sharp(parameters, 0.1)), regression(2), *callbacks)
        return weights(model)

    assert torch.equal(train(kit.GradientAccumulation(1)), train())
    with pytest.raises(RuntimeError, match="Sharp evaluates the loss .* at other weights"):
        train(kit.GradientAccumulation(2))


def test_a_call_of_step_on_a_gradient_that_ddp_has_not_averaged_is_refused():
    class Unsynced(Manual):
        def training_step(self, batch):
            with self.optimizers().toggle_model(sync_grad=False):
                self.manual_backward(self.loss(batch))
            if self.syncs_last:
                self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.zero_grad()
            with self.optimizers().toggle_model(sync_grad=False):  # the last window is stepped on after this
                self.manual_backward(0 * self.loss(batch))

    def run(rank):
        model = Unsynced()
        model.syncs_last = True
        fit(model, regression(1, seed=rank), kit.GradientAccumulation(2), **parallel("ddp"))
        model.syncs_last, learned = False, weights(model)
        with pytest.raises(RuntimeError, match="under DDP's `no_sync`"):
            fit(model, regression(2, seed=rank), kit.GradientAccumulation(2), **parallel("ddp"))
        return learned

    assert torch.equal(*on_ranks(2, run))


@pytest.mark.parametrize("is_synced", [False, True])
def test_a_step_on_several_ranks_reads_what_it_has_logged(is_synced):
    dtypes = torch.bfloat16, torch.float32

    class Reading(Manual):
        def training_step(self, batch, batch_idx):
            self.learn(self.optimizers(), batch)
            self.log(
                "figure",
                torch.tensor(10 * batch_idx + self.global_rank, dtype=dtypes[self.global_rank]),
                sync_dist=is_synced,
            )
            self.seen.append(float(self.trainer.callback_metrics["figure"]))

    def run(_):
        model = Reading()
        model.seen = []
        fit(model, regression(2), kit.OOMSkip(), **parallel("ddp"))
        return model.seen

    assert on_ranks(2, run) == ([[0.5, 10.5]] * 2 if is_synced else [[0, 10], [1, 11]])


def test_a_checkpoint_from_within_the_step_has_the_schedulers_own_state():
    class Saving(Manual):
        def training_step(self, batch):
            self.learn(self.optimizers(), batch)
            self.lr_schedulers().step()
            self.trainer.save_checkpoint("within.ckpt")

    def saved(*callbacks):
        fit(
            Saving().using(sgd(), scheduled=True),
            regression(2),
            *callbacks,
        )
        return torch.load("within.ckpt", weights_only=True)["lr_schedulers"]

    assert saved(kit.GradientGuard()) == saved()
