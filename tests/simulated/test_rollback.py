"""Snapshots leave the device, and the loss reaches the host without a wait."""

import pytest
import torch

import lightning_gradkit as kit
from tests.callbacks.rollbacks import run
from tests.callbacks.test_rollback_intent import Restarting
from tests.healing import Classifier, Damage, blobs
from tests.helpers import fit, regression
from tests.simulated import device
from tests.simulated.test_costs import PerBatch
from tests.simulated.test_devices import LAYOUTS
from tests.simulated.test_random import trained
from tests.simulated.trainers import on_sim

# This comes from the test model's `fork_rng`.
pytestmark = pytest.mark.filterwarnings("ignore:SIM reports that you have 2")


@pytest.fixture(autouse=True)
def _no_unsafe_access():
    """As for all simulated tests, but for the one copy to the host that an event guards."""
    device.log.clear()
    yield
    assert not device.races()
    assert all("delayed.py" in str(event) for event in device.of_the_pack("transfer") if event.operator == "to_host")


def test_a_warm_restart_of_a_rate_on_the_device():
    class Captured(Restarting):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), torch.tensor(0.02, device=self.device), foreach=False)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 300)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    batches = list(torch.randn(400, 256, 8, generator=torch.Generator().manual_seed(0)))
    assert run(Captured(None), batches, rollback=kit.DivergenceRollback(), **on_sim()) == ([], [])
    assert not [event for event in device.of_the_pack("wait") if "rate_reads.py" in event.line]


def test_both_kinds_of_damage_are_undone():
    damage, rollback = (Damage(25, finite=True), Damage(45)), kit.DivergenceRollback(20)
    options = {"plugins": kit.GradKitPrecision("bf16-true"), **on_sim()}
    events, _ = run(Classifier(norm=True), blobs(50), *damage, rollback=rollback, **options)
    assert [restored for _, restored in events] == [20, 20]


def test_a_healthy_step_never_waits():
    fit(Classifier(), blobs(12), meter := PerBatch(), kit.DivergenceRollback(), log_every_n_steps=50, **on_sim())
    assert meter.events("transfer", 1, 9)
    assert not meter.events("wait", 1, 9)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_trial_leaves_every_generator_alone(layout):
    batches = [(x, y + 5 * (index >= 30)) for index, (x, y) in enumerate(regression(45))]
    assert torch.equal(trained(layout, batches, kit.DivergenceRollback(20)), trained(layout, batches))
