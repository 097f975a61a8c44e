"""A resumed run has one report, also if its callbacks have changed."""

import numpy as np
import pytest

import lightning_gradkit as kit
from lightning_gradkit.report.checkpoints import load_run
from lightning_gradkit.report.findings import findings
from tests.helpers import MemoryLogger, fit
from tests.report.test_findings import Classifier, labelled

pytestmark = pytest.mark.usefixtures("no_charts")


def resumed(first, second, make=Classifier):
    fit(make(), labelled(30), *first, logger=MemoryLogger()).save_checkpoint("run.ckpt")
    trainer = fit(make(), labelled(30), *second, logger=MemoryLogger(), ckpt_path="run.ckpt", max_epochs=2)
    trainer.save_checkpoint("run.ckpt")
    return load_run("run.ckpt")


WAYS = [
    lambda: [kit.GradKit()],
    lambda: [kit.GradKit(), kit.GradientReport(refresh_seconds=60)],
    lambda: [kit.GradientReport()],
]


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("first", WAYS)
@pytest.mark.parametrize("second", WAYS)
def test_the_report_may_move_into_the_bundle_or_out_of_it(first, second):
    assert resumed(first(), second()).histories[""].total("measured").tolist() == [1] * 60


def test_new_groups_have_no_past_and_old_ones_keep_theirs():
    run = resumed([kit.GradientReport()], [kit.GradientReport({"body": ["first", "second"], "head": "head"})])
    history = run.histories[""]
    assert history.groups == ["body", "head"]
    assert np.isfinite(history.group_peaks).sum(0).tolist() == [30, 60]
    np.testing.assert_allclose(np.hypot(*history.group_peaks[30:].T), history.peak("norm")[30:])
    assert min(history.late_group_norms(20).values()) > 0
    assert findings(run) == []


def test_a_layer_that_has_had_a_gradient_is_not_said_to_have_had_none():
    class Shrinking(Classifier):
        def loss(self, batch):
            with self.second.register_forward_hook(lambda _, x, y: x[0] if self.current_epoch else y):
                return super().loss(batch)

    (finding,) = findings(resumed([kit.GradientReport()], [kit.GradientReport()], Shrinking))
    assert finding.text.startswith("Learning has stopped in second")
