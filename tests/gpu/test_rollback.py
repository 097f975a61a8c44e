"""Snapshots in page-locked memory, and losses that arrive late."""

import pytest

import lightning_gradkit as kit
from tests.callbacks.rollbacks import run
from tests.gpu import ON_DEVICE
from tests.gpu.test_training import Waits
from tests.healing import Classifier, Damage, blobs
from tests.helpers import adamw, fit


@pytest.mark.parametrize(("precision", "dirpath"), [("32-true", None), ("bf16-true", None), ("bf16-true", "kept")])
def test_both_kinds_of_damage_are_undone(precision, dirpath):
    model = Classifier(norm=True).using(adamw(0.03, fused=True))
    damage, rollback = (Damage(25, finite=True), Damage(45)), kit.DivergenceRollback(20, dirpath=dirpath)
    options = {"plugins": kit.GradKitPrecision(precision), **ON_DEVICE}
    events, _ = run(model, blobs(50), *damage, rollback=rollback, **options)
    assert [restored for _, restored in events] == [20, 20]


@pytest.mark.gpu
def test_a_healthy_step_never_waits():
    waits = Waits(1, 15)
    fit(Classifier(), blobs(20), kit.DivergenceRollback(), waits, log_every_n_steps=50, **ON_DEVICE)
    assert waits.lines == []
