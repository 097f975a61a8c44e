"""Under FSDP2, a window may close without the backward pass that would have reduced and resharded."""

import pytest
from torch.distributed.fsdp import fully_shard

import lightning_gradkit as kit
from tests.helpers import Regressor, assert_same_training, fit, loader, plain_torch, regression, short_at, weights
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


def sharded(model):
    def configure_model(self):
        for module in (self.middle.first, self.middle):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    options = parallel("fsdp2", model)
    type(model).configure_model = configure_model
    return options


def assert_trained_on(found, windows):
    wanted = plain_torch(Root(), [[batches[index] for batches in DATA for index in window] for window in windows])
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
