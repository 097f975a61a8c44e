"""Looking for a momentum teacher on a device."""

import pytest

import lightning_gradkit as kit
from tests.helpers import fit, pack_warnings, regression
from tests.precision.test_frozen import AVERAGES, HARMLESS, Distilling
from tests.simulated.test_costs import PerBatch
from tests.simulated.test_rollback import _no_unsafe_access  # noqa: F401  # it allows a copy that an event guards
from tests.simulated.trainers import on_sim


@pytest.mark.parametrize(("update", "warnings"), [(AVERAGES["lerp_"], 1), (HARMLESS["untouched"], 0)])
def test_the_host_never_waits(update, warnings):
    meter, options = PerBatch(), {"log_every_n_steps": 100, **on_sim()}
    with pack_warnings() as texts:
        fit(Distilling(update), regression(54), meter, plugins=kit.GradKitPrecision("bf16-true"), **options)
    assert len(texts) == warnings
    assert not meter.events("wait", 1, 52)
