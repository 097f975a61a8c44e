"""What a run repaired by itself is on its page."""

import math

import lightning_gradkit as kit
from tests.helpers import Regressor, fit, pack_warnings, regression, short_at
from tests.report.pages import Page, curves_of
from tests.report.test_findings import At


def test_rollbacks_splits_and_bad_samples_are_marked_and_listed():
    model, batches, report = Regressor(), regression(30), kit.GradientReport(print_summary=False)
    batches[4][0][6, 0] = math.nan
    short_at(model, {7: "forward"}, fits=4)
    healers = kit.GradientGuard(drop_bad_samples=True), kit.DivergenceRollback(10), kit.OOMSplit()
    with pack_warnings():
        trainer = fit(model, batches, report, *healers, At(25, lambda model, _: model.last.bias.fill_(math.nan)))
    found = Page(report.path)
    assert {"rolled back", "undone by a rollback", "batch split", "bad samples dropped"} <= set(found.texts)
    assert found.after("Samples dropped") == "1 (1 bad)"
    assert "rolled back from step 26 to 20" in report.findings[0]
    at = found.texts.index("Dataset index") + 2
    assert found.texts[at : at + 4] == ["4", "0", "4", "6"]
    assert curves_of(trainer, "event") == {"bad_samples": {4: 1}, "split_batches": {7: 1}}
    assert 4 in curves_of(trainer)[""]  # the loss of the other rows
