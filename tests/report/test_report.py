import math
import sys
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import lightning_gradkit as kit
from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.report import page
from lightning_gradkit.report.history import History
from lightning_gradkit.report.run import Run
from tests.callbacks.test_manual_accumulation import GAN
from tests.helpers import (
    Given,
    Regressor,
    Tagger,
    adamw,
    fit,
    pack_warnings,
    poisoned,
    regression,
    rows,
    sgd,
    short_at,
    token_batches,
)
from tests.ranks import on_ranks, parallel
from tests.report.pages import Page


@pytest.mark.parametrize("rule", [lambda: kit.GradientNormClipping(5), kit.AutoClip])
def test_a_healthy_run_has_no_findings(rule, capsys):
    report, logger = kit.GradientReport(), CSVLogger("logs")
    fit(
        Tagger().using(adamw()),
        token_batches([9] * 60),
        report,
        rule(),
        kit.GradientGuard(),
        logger=logger,
        plugins=kit.GradKitPrecision(init_scale=2**22),
    )
    assert report.findings == []
    assert Path(report.path).parent == Path(logger.log_dir)
    assert "No findings." in capsys.readouterr().out


@pytest.mark.usefixtures("both_paths")
def test_a_troubled_run_is_told_in_the_table_and_on_the_page(capsys):
    model, report, batches = Regressor(), kit.GradientReport(), regression(30)
    model.spare = nn.Linear(1, 1, bias=False)
    batches[7] = poisoned(batches[7])
    short_at(model, {11: "forward"})
    with pack_warnings():
        fit(model, batches, report, kit.GradientGuard(), kit.OOMSkip(), kit.GradientNormClipping(1e-3))
    printed, found = capsys.readouterr().out, Page(report.path)
    for phrase in (
        "Step 7 was bad",
        "ran out of memory: 1, with 1 of",
        "never got a gradient: spare.weight",
        "100% of the steps",
    ):
        assert phrase in printed
        assert any(phrase in text for text in found.texts)
    assert found.after("Steps applied") == "28"
    assert found.after("Steps skipped") == "2 (1 non-finite gradient, 1 out of memory)"
    assert found.after("Samples dropped") == "8"
    assert found.after("Batches dropped") == "1"
    assert {"step7-rank0.pt", "clip threshold", "memory ran out", "skipped: non-finite gradient"} <= set(found.texts)
    assert all(link.startswith(("#", "data:")) for link in found.links)
    assert "script" not in found.tags


def test_vanishing_exploding_and_unguarded_nan_gradients_are_found():
    def findings(model, batches):
        fit(model, batches, report := kit.GradientReport(print_summary=False))
        return " ".join(report.findings)

    faint = Regressor()
    faint.middle.weight.data *= 1e-7
    assert "vanishing in first:" in findings(faint.using(sgd(0.0)), regression(5))
    assert "diverging" in findings(Given(), rows(*[1.5**step for step in range(40)]))
    assert "2 steps were applied with a non-finite gradient" in findings(Given(), rows(1, math.nan, math.inf))


@pytest.mark.parametrize(("optimizer", "is_found"), [(adamw(0.01), False), (sgd(0.1), True), (adamw(1e-5), True)])
def test_a_small_gradient_is_no_finding_if_its_block_and_the_run_learn(optimizer, is_found):
    class Gated(Regressor):
        def forward(self, x):
            return self.last(self.middle(x.repeat(1, 2)) + 1e-5 * self.first(x))

    batches = [(x, x[:, :2]) for x, _ in regression(1)] * 60
    fit(Gated().using(optimizer), batches, report := kit.GradientReport(print_summary=False))
    assert ["vanishing in first:" in finding for finding in report.findings] == [True] * is_found


def test_the_page_is_written_on_a_crash(capsys):
    class Crashing(Given):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                raise KeyError("<b>gone</b>")

    with pytest.raises(KeyError):
        fit(Crashing(), rows(*[1] * 9), report := kit.GradientReport())
    assert "The run ended with KeyError" in capsys.readouterr().out
    assert Page(report.path).after("Steps applied") == "3"
    assert "b" not in Page(report.path).tags


def test_a_pruned_trial_is_no_fault(capsys):
    class TrialPruned(Exception):
        pass

    class Pruned(Given):
        def on_train_epoch_end(self):
            raise TrialPruned("at epoch 0")

    with pytest.raises(TrialPruned):
        fit(Pruned(), rows(1, 1), kit.GradientReport())
    assert "No findings" in capsys.readouterr().out


def test_names_stay_text():
    name, model = r"<script>alert(1)</script>$\frac$&é", Regressor()
    model.add_module(name, model._modules.pop("middle"))
    model.middle = nn.Identity()
    fit(model, regression(2), report := kit.GradientReport(print_summary=False))
    found = Page(report.path)
    assert "script" not in found.tags
    assert found.texts.count(name) == 2  # in the chart and in the table


def test_without_matplotlib_the_tables_are_written(monkeypatch):
    monkeypatch.delitem(sys.modules, "lightning_gradkit.report.charts", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    fit(Regressor(), regression(2), report := kit.GradientReport(print_summary=False))
    assert "svg" not in Page(report.path).tags
    assert Page(report.path).after("middle") == "72"


def test_a_folder_that_cannot_be_written_does_not_fail_the_run():
    Path("file").touch()
    with pytest.warns(kit.GradKitWarning, match="could not write"):
        fit(Given(), rows(1), kit.GradientReport(dirpath="file/below"))


def test_the_history_survives_a_resume():
    def run(epochs, checkpoint=None):
        report = kit.GradientReport(print_summary=False)
        with pack_warnings():
            trainer = fit(
                Given(), rows(1, 2, math.nan, 4), report, kit.GradientGuard(), max_epochs=epochs, ckpt_path=checkpoint
            )
        trainer.save_checkpoint("a.ckpt")
        history = report.state_dict()["histories"][""]
        return (
            history["peaks"].nan_to_num(-1).tolist(),
            history["totals"].tolist(),
            Page(report.path).after("Steps skipped"),
        )

    whole = run(3)
    run(1)
    assert run(3, "a.ckpt") == whole


def test_100_000_steps_keep_their_spike_in_a_small_page():
    groups = [f"layers.{index}" for index in range(48)]
    history, rng = History(groups, 0), np.random.default_rng(0)
    norms = rng.lognormal(size=100_000)
    norms[54_321] = 1e6
    spread = rng.lognormal(size=(997, 48)).tolist()
    for step, norm in enumerate(norms.tolist()):
        figures = {"norm": norm, "limit": 1 + step % 7, "scale": 2.0 ** (step % 9)}
        record = StepRecord(step, step, "", False, (), SkipReason.SPIKE if step % 100 == 0 else None, figures)
        history.add(record, dict(zip(groups, spread[step % 997], strict=True)))
    assert history.used <= 512
    assert history.peak("norm")[54_321 // history.width] == 1e6
    assert history.total("spike").sum() == 1000
    assert [history.percentile(p) for p in (10, 50, 99)] == pytest.approx(np.percentile(norms, [10, 50, 99]), rel=0.01)
    assert len(page.render([Run("Long", RunStats(), {"": history})])) < 2_000_000


def test_several_optimizers_each_get_a_chart():
    fit(GAN(), regression(3), report := kit.GradientReport(print_summary=False))
    assert {"The run (optimizer 0)", "Blocks (optimizer 1)"} <= set(Page(report.path).texts)


def test_master_weights_count_as_held_by_the_optimizer():
    report = kit.GradientReport(print_summary=False)
    fit(Regressor(), regression(3), report, plugins=kit.GradKitPrecision("bf16-true"))
    assert "In no optimizer" not in Page(report.path).texts


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_rank_zero_reports_the_whole_model(kind):
    def run(rank):
        model, report = Regressor(), kit.GradientReport(print_summary=False)
        fit(model, regression(3), report, **parallel(kind, model))
        return report.path, report.findings

    (path, findings), (other, _) = on_ranks(2, run)
    assert (findings, other) == ([], None)
    texts = Page(path).texts
    assert texts[len(texts) - texts[::-1].index("middle")] == "72"
    assert not {"In no optimizer", "Frozen"} & set(texts)


@pytest.mark.parametrize(
    "values", [[0.0] * 3, [math.nan] * 3, [1.0], [-2.0, 0.0, 3.0], [1e-300, 1.0, 1e300], [1.0, math.inf, 1.0]], ids=str
)
def test_any_values_can_be_drawn(values):
    run = Run("Odd", RunStats(), {"": History(["a"], 0)})
    for step, value in enumerate(values):
        run.histories[""].add(StepRecord(step, step, "", False, (), None, {"norm": abs(value)}), {"a": abs(value)})
        run.curves.add("loss", "", step, value)
        run.curves.add("learning_rate", "", step, abs(value))
        run.curves.add("rms", "a", step, abs(value))
    assert page.render([run, Run("Empty", RunStats(), {"": History([], 0)})]).count(b"<svg") == 3
