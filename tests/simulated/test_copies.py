"""What the pack keeps for undoing a pass, on a device that is short of memory."""

import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from lightning_gradkit.model import weights as weights_module
from lightning_gradkit.ops import copies
from tests.helpers import (
    Regressor,
    assert_same_training,
    fit,
    in_windows,
    loader,
    make_trainer,
    pack_warnings,
    plain_torch,
    regression,
    weights,
)
from tests.simulated import device
from tests.simulated.trainers import on_sim

MEGABYTE = 1 << 20


class Hungry(Regressor):
    """Holds 1 MB for each row while it calls `meanwhile`."""

    def meanwhile(self, batch):
        pass

    def loss(self, batch):
        activations = torch.empty(len(batch[0]) * MEGABYTE, dtype=torch.uint8, device=self.device)
        self.meanwhile(batch)
        del activations
        return super().loss(batch)


@pytest.mark.parametrize("rows", [12, 19, 26, 33, 60])
@pytest.mark.parametrize("at", [0, 3])
def test_a_queue_is_written_to_when_memory_is_nearly_full(at, rows):
    class Queueing(Hungry):
        def meanwhile(self, batch):
            self.queue[0] += len(batch[0])

    model, batches = Queueing(), regression(0, [rows if index == at else 2 for index in range(5)])
    model.register_buffer("queue", torch.zeros(2 * MEGABYTE))
    with pack_warnings(), device.memory_limit(40 * MEGABYTE):
        fit(model, batches, kit.GradientGuard(), kit.OOMSplit(), **on_sim())
    assert model.queue[0] == rows + 8
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(batches, 1)), Regressor())


@pytest.mark.parametrize("kind", ["plain", "read by a compiled kernel", "on a device that shows no writes"])
def test_a_frozen_backbone_is_not_copied_on_the_device_for_a_split(kind, monkeypatch):
    class Adapted(Hungry):
        def meanwhile(self, batch):
            if kind == "read by a compiled kernel":
                self.backbone.data_ptr()

    if kind == "on a device that shows no writes":
        monkeypatch.setattr(copies, "_can_watch", lambda _: False)
    model, batches = Adapted(), regression(0, [2, 32, 2])
    model.backbone = nn.Parameter(torch.zeros(8 * MEGABYTE), requires_grad=False)
    with pack_warnings(), device.memory_limit((32 + 10) * MEGABYTE):
        fit(model, batches, kit.OOMSplit(), **on_sim())
    del model.backbone
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(batches, 1)), Regressor())


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_teacher_is_put_back_after_a_trial_or_named(is_kept, monkeypatch):
    class Teaching(Hungry):
        def meanwhile(self, batch):
            self.teacher.data += len(batch[0])

    monkeypatch.setattr(weights_module, "MOST_BYTES", MEGABYTE if is_kept else MEGABYTE - 1)
    model = Teaching()
    model.teacher = nn.Parameter(torch.zeros(MEGABYTE // 4), requires_grad=False)
    with pack_warnings() as said, device.memory_limit(12 * MEGABYTE):
        fit(model, regression(0, [2, 16]), kit.OOMSplit(), **on_sim())
    assert (model.teacher == 18).all() == is_kept
    assert any("has changed `Teaching.teacher`" in text for text in said) != is_kept


@pytest.mark.parametrize("room", [12, 24])
def test_evaluation_undoes_a_write_into_a_batch_whether_or_not_its_copy_fits(room):
    class Scaling(Regressor):
        def predict_step(self, batch):
            batch.mul_(2)
            torch.empty(len(batch) * 2 * MEGABYTE, dtype=torch.uint8, device=self.device)
            return batch[:, 0].cpu()

    batch = torch.arange(8.0)[:, None].repeat(1, MEGABYTE // 4)
    with pack_warnings(), device.memory_limit(room * MEGABYTE):
        (found,) = make_trainer(kit.OOMSplit(), **on_sim()).predict(Scaling(), loader([batch]))
    assert found.tolist() == [2.0 * row for row in range(8)]
