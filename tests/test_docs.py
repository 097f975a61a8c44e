import math
import re
import sys
from functools import partial

import lightning.pytorch as pl
import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import (
    Given,
    MemoryLogger,
    Regressor,
    fit,
    pack_warnings,
    poisoned,
    regression,
    rows,
    stock_fp16,
    weights,
)
from tests.tables import PAGES, snippets, tables
from tests.test_compatibility import arguments_of
from tests.trainer.test_cli import BASE, Job, cli

PYTHON, YAML = dict(snippets("python")), dict(snippets("yaml"))


@pytest.mark.filterwarnings("ignore:Out of memory at step 0")
@pytest.mark.parametrize("name", PYTHON)
def test_python_snippets_run(name, monkeypatch, capsys):
    code, model = PYTHON[name], Job()
    if "replay_incident" in code:
        model, (batch,) = Regressor(), regression(1)
        with pack_warnings():
            fit(model, [batch, poisoned(batch)], kit.GradientGuard())
    monkeypatch.setattr(pl, "Trainer", partial(pl.Trainer, max_epochs=1, log_every_n_steps=1, accelerator="cpu"))
    names = {"pl": pl, "kit": kit, "torch": torch, "model": model}
    exec(code, names)
    if "trainer" in names:
        if ".fit(" not in code:
            names["trainer"].fit(model)
        assert names["trainer"].global_step > 0
    else:
        assert "assert " in code or capsys.readouterr().out


@pytest.mark.parametrize("name", YAML)
def test_yaml_snippets_run(name, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "snippet.yaml").write_text(YAML[name])
    assert not torch.equal(weights(cli(BASE, "--config=snippet.yaml").model), weights(Job()))


def test_the_reference_has_every_name_with_its_arguments():
    listed = {row["Name"].strip("`"): row["Arguments"].strip("`") for row in next(tables("reference.md"))}
    assert listed == {name: ", ".join(arguments_of(name)) for name in kit.__all__ if name != "GradKitWarning"}


def test_the_reference_has_every_tag():
    model, logger = Given(), MemoryLogger()
    torch.nn.init.ones_(model.weight)
    callbacks = kit.GradientHistogramLogger(1), kit.GradientStatsLogger(), kit.GradientNormClipping(1), kit.OOMSplit()
    fit(model, rows(1, math.inf), *callbacks, kit.GradientAccumulation(1), plugins=stock_fp16(), logger=logger)
    logged = {re.sub(r"/weight\b.*", "/<group>", tag) for tag in logger.tags}
    callbacks = kit.ActivationStatsLogger(modules="last"), kit.GradientNoiseScale(), kit.GradientAccumulation(2)
    healing = kit.GradientGuard(drop_bad_samples=True), kit.DivergenceRollback()
    fit(Regressor(), regression(1) * 2, *callbacks, *healing, logger=(logger := MemoryLogger()))
    logged |= {tag.replace("/last", "/<module>") for tag in logger.tags}
    _, *tagged = tables("reference.md")
    listed = {tag for table in tagged for row in table for tag in re.findall("`(.*?)`", row["Tag"])}
    assert logged <= listed
    assert listed - logged == {f"grad/skipped_{cause}" for cause in ("nonfinite", "spike", "out_of_memory", "empty")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        content = (page.parent / target).read_bytes().decode(errors="replace").lower()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in content
