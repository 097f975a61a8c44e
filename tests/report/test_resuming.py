"""A resumed run has one report, also if its callbacks have changed."""

import numpy as np
import pytest
from torch import nn

import lightning_gradkit as kit
from lightning_gradkit.report.checkpoints import load_run
from lightning_gradkit.report.findings import findings
from tests.helpers import MemoryLogger, Regressor, fit, loader, regression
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


@pytest.mark.parametrize("make", [lambda: kit.GradientReport(print_summary=False), kit.GradKit])
@pytest.mark.filterwarnings("ignore:GradKit leaves out")
def test_testing_an_earlier_checkpoint_keeps_the_later_history(make):
    class Tested(Regressor):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                self.trainer.save_checkpoint("early.ckpt")

        def test_step(self, batch):
            pass

    trainer = fit(model := Tested(), regression(5), make())
    trainer.test(model, loader(regression(1)), ckpt_path="early.ckpt", verbose=False)
    trainer.save_checkpoint("late.ckpt")
    run = load_run("late.ckpt")
    assert run.curves.of("loss")[""].steps.tolist() == run.histories[""].steps.tolist() == [0, 1, 2, 3, 4]


def test_a_resume_that_fails_before_its_first_step_keeps_the_findings():
    class Partial(Regressor):
        def __init__(self, error=None):
            super().__init__()
            self.unused, self.error = nn.Linear(2, 2), error

        def on_train_batch_start(self, *_):
            if self.error:
                raise self.error

    first, second = (kit.GradientReport(print_summary=False) for _ in range(2))
    fit(Partial(), regression(30), first).save_checkpoint("run.ckpt")
    with pytest.raises(OSError, match="no disk"):
        fit(Partial(OSError("no disk")), regression(30), second, ckpt_path="run.ckpt", max_epochs=2)
    assert "unused.weight" in first.findings[0]
    assert second.findings[1:] == first.findings
