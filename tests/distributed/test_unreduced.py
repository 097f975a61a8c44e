"""Under FSDP2, a window may close without the backward pass that would have reduced and resharded."""

from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import lightning_gradkit as kit
from lightning_gradkit.distributed.fsdp2 import fsdp2_states, groups_of
from tests.helpers import (
    MemoryLogger,
    Regressor,
    assert_same_training,
    fit,
    loader,
    plain_torch,
    regression,
    short_at,
    weights,
)
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")

DATA = [regression(4, seed=rank) for rank in range(2)]


class Root(Regressor):
    """All its weights are in `middle`, a root unit that has another inside it."""

    ends_early_at = None

    def __init__(self):
        super().__init__()
        self.middle = Regressor(seed=1)
        self.first, self.last = self.norm, self.norm

    def forward(self, x):
        return self.middle(x)

    def on_train_batch_start(self, batch, index):
        return -1 if self.current_epoch == 0 and index == self.ends_early_at else None

    def validation_step(self, batch):
        self.loss(batch)


class Unsynced(Root):
    def on_train_batch_start(self, batch, index):
        self.middle.set_requires_gradient_sync(index % 2 == 1)
        return super().on_train_batch_start(batch, index)


def sharded(model, *, hybrid=False):
    def configure_model(self):
        if isinstance(self.middle, FSDPModule):
            return
        mesh = self.device_mesh["data_parallel"]
        if hybrid:
            mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
        for module in (self.middle.first, self.middle):
            fully_shard(module, mesh=mesh)

    options = parallel("fsdp2", model)
    type(model).configure_model = configure_model
    return options


def assert_trained_on(found, windows, data=DATA):
    wanted = plain_torch(Root(), [[batches[index] for batches in data for index in window] for window in windows])
    for trained in found:
        assert_same_training(trained, wanted, Root())


@pytest.mark.parametrize("callback", [kit.OOMSkip, kit.OOMSplit])
def test_fsdp2_reduces_a_window_whose_last_batch_is_dropped(callback):
    def run(rank):
        model = Unsynced()
        short_at(model, {1: "forward"} if rank else {}, model.middle.middle)
        fit(model, DATA[rank], callback(), kit.GradientAccumulation(2), **sharded(model))
        return weights(model)

    assert_trained_on(on_ranks(2, run), [[0], [2, 3]])


@pytest.mark.parametrize("kind", [Root, Unsynced])
def test_fsdp2_steps_on_a_window_that_is_cut_short_after_validation(kind):
    def run(rank):
        model = kind()
        model.ends_early_at = 3
        options = {"val": loader(DATA[rank][:1]), "val_check_interval": 1, "max_epochs": 2, **sharded(model)}
        fit(model, DATA[rank], kit.GradientAccumulation(2), **options)
        return weights(model)

    assert_trained_on(on_ranks(2, run), [[0, 1], [2], [0, 1], [2, 3]])


class Asking(Root):
    """A window that goes by size is not known to be full until its batch has been measured."""

    def on_train_batch_start(self, batch, index):
        self.middle.set_requires_gradient_sync(not self.trainer.fit_loop._should_accumulate())


@pytest.mark.parametrize(
    ("kind", "window", "windows"),
    [
        (Asking, {"samples_per_step": 32}, [[0, 1], [2, 3]]),
        (Unsynced, {"batches": 3}, [[0, 1, 2], [3]]),
        (Unsynced, {"batches": {0: 1, 1: 2}}, [[0], [1, 2], [3]]),
    ],
)
def test_fsdp2_reduces_a_window_whose_last_pass_did_not(kind, window, windows):
    def run(rank):
        model = kind()
        fit(model, DATA[rank], kit.GradientAccumulation(**window), **sharded(model))
        return weights(model)

    assert_trained_on(on_ranks(2, run), windows)


def test_fsdp2_waits_for_its_reductions_in_a_window_that_ends_before_the_last_backward():
    class Overlapping(Root):
        def on_train_batch_start(self, batch, index):
            self.middle.set_is_last_backward(index % 2 == 1)

        def on_before_optimizer_step(self, optimizer):
            groups = [group for state in fsdp2_states(self) for group in groups_of(state)]
            assert not any(group.comm_ctx.post_forward_order for group in groups)  # only a last backward clears it

    def run(rank):
        fit(model := Overlapping(), DATA[rank], kit.GradientAccumulation(3), **sharded(model))
        return weights(model)

    assert_trained_on(on_ranks(2, run), [[0, 1, 2], [3]])


def test_the_bundle_leaves_such_a_window_as_stock_has_it():
    def run(rank, make_callbacks):
        model = Unsynced()
        fit(model, DATA[rank], *make_callbacks(), accumulate_grad_batches=3, logger=MemoryLogger(), **sharded(model))
        return weights(model)

    bundled, stock = (on_ranks(2, partial(run, make_callbacks=make)) for make in (lambda: [kit.GradKit()], list))
    assert all(map(torch.equal, bundled, stock))


def manual(model, rests_at=None):
    """In batch `rests_at` it runs forward only, as a GAN's generator does while the critic trains."""

    def training_step(batch, batch_idx):
        if batch_idx == rests_at:
            with torch.no_grad():
                model.loss(batch)
            return
        model.optimizers().zero_grad()
        model.manual_backward(model.loss(batch))
        model.optimizers().step()

    model.automatic_optimization, model.training_step = False, training_step
    return model


def test_fsdp2_has_no_stale_weights_after_the_step_that_ends_a_manual_epoch():
    def run(rank):
        model = manual(Root(), rests_at=3)
        fit(model, DATA[rank], kit.GradientAccumulation(2), max_epochs=2, **sharded(model))
        model.middle.reshard()
        return weights(model)

    assert_trained_on(on_ranks(2, run), [[0, 1], [2]] * 2)


def test_fsdp2_weighs_unreduced_batches_in_manual_optimisation():
    data = [regression(4, [2, 8, 8, 2], seed=rank) for rank in range(2)]

    def run(rank):
        model = manual(Unsynced())
        fit(model, data[rank], kit.GradientAccumulation(2), **sharded(model))
        return weights(model)

    assert_trained_on(on_ranks(2, run), [[0, 1], [2, 3]], data)


class Hybrid(Root):
    def on_train_batch_start(self, batch, index):
        self.middle.set_requires_all_reduce(index % 2 == 1)


def test_hsdp_finishes_the_all_reduce_of_a_window_whose_last_batch_is_dropped():
    def run(rank):
        model = Hybrid()
        short_at(model, {1: "forward"} if rank else {}, model.middle.middle)
        fit(model, DATA[rank], kit.OOMSkip(), kit.GradientAccumulation(2), **sharded(model, hybrid=True))
        return weights(model)

    assert_trained_on(on_ranks(2, run), [[0], [2, 3]])


def test_fsdp2_does_not_mix_up_parameters_that_the_ranks_have_used_in_turn():
    def train(rank, kind):
        model = kind()
        model.middle.experts = torch.nn.ParameterList([torch.zeros(8), torch.zeros(8)])

        def add_expert(module, inputs, output):
            index, experts = model.trainer.fit_loop.epoch_loop.batch_idx, model.middle.experts
            return output + experts[(index + rank) % 2] + (0 * sum(experts) if kind is Root else 0)

        model.middle.middle.register_forward_hook(add_expert)
        short_at(model, {1: "forward"} if rank else {}, model.middle.middle)
        fit(model, DATA[rank], kit.OOMSkip(), kit.GradientAccumulation(2), **sharded(model))
        return weights(model)

    torch.testing.assert_close(*(on_ranks(2, partial(train, kind=kind)) for kind in (Unsynced, Root)))


def test_fsdp2_keeps_nothing_of_a_window_that_a_run_is_stopped_in():
    def run(rank):
        model = Unsynced()
        model.on_train_batch_end = lambda *_: setattr(model.trainer, "should_stop", True)
        fit(model, DATA[rank], kit.GradientAccumulation(2), **sharded(model))
        del model.on_train_batch_end
        fit(model, DATA[rank], kit.GradientAccumulation(2), **parallel("fsdp2", Root()))
        return weights(model)

    assert_trained_on(on_ranks(2, run), [[0, 1], [2, 3]])
