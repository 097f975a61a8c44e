import argparse
import collections
import enum
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from torch import nn

import lightning_gradkit as kit
from lightning_gradkit.__main__ import main
from lightning_gradkit.report import summary
from lightning_gradkit.report.checkpoints import load_run
from tests.helpers import MemoryLogger, Regressor, fit, pack_warnings, poisoned, regression
from tests.ranks import on_ranks, parallel
from tests.report.pages import Page
from tests.test_compatibility import DATA


def save(path, steps=3, report=kit.GradientReport, **options):
    fit(Regressor(), regression(steps), report(print_summary=False)).save_checkpoint(path, **options)


def edit(path, change):
    checkpoint = torch.load(path, weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, path)


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["report", *arguments])
    assert stop.value.code.startswith("error: ")
    assert stop.value.code.isprintable()
    return stop.value.code


def test_the_page_of_a_checkpoint_is_that_of_its_run():
    model, batches = Regressor(), regression(25)
    model.spare, batches[4] = nn.Linear(1, 1), poisoned(batches[4])
    with pack_warnings():
        trainer = fit(model, batches, report := kit.GradientReport(print_summary=False), kit.GradientGuard())
    trainer.save_checkpoint("a.ckpt")
    main(["report", "a.ckpt", "-o", "new/page.html"])
    assert len(report.findings) == 3
    assert [text.removesuffix(", a.ckpt") for text in Page("new/page.html").texts] == Page(report.path).texts


@pytest.mark.usefixtures("no_charts")
def test_a_checkpoint_from_the_middle_of_a_run_knows_its_model():
    saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(Regressor(), regression(3), kit.GradientReport(print_summary=False), saver, enable_checkpointing=True)
    run = load_run("step=2.ckpt")
    assert (run.model.name, run.model.sizes["middle"], len(run.curves.of("loss")[""])) == ("Regressor", 72, 2)


@pytest.mark.usefixtures("no_charts")
def test_the_report_is_found_inside_gradkit():
    fit(Regressor(), regression(3), kit.GradKit(), logger=MemoryLogger()).save_checkpoint("a.ckpt")
    run = load_run("a.ckpt")
    assert (run.histories[""].used, len(run.curves.of("loss")[""])) == (3, 3)


def test_runs_stand_side_by_side_and_their_names_stay_text():
    name = r"_<script>$\frac$&é.ckpt"
    save(name, 5)
    main(["report", name, str(DATA / "format_1" / "run.ckpt"), "-o", "page.html"])
    found = Page("page.html")
    at = found.texts.index("Steps applied")
    assert found.texts[at + 1 : at + 3] == ["5", "6"]
    assert [text.strip() for text in found.texts].count(f"Regressor, {name}") == 3  # legend, table and column
    assert found.texts.count("Gradient norm before clipping") == 3
    assert "script" not in found.tags
    assert all(link.startswith(("#", "data:")) for link in found.links)


@pytest.mark.integration
def test_the_command_draws_format_1():
    command = [sys.executable, "-m", "lightning_gradkit", "report", DATA / "format_1" / "run.ckpt"]
    subprocess.run(command, check=True, timeout=120)
    assert {"Gradient norm before clipping", "skipped: non-finite gradient"} <= set(Page("gradient_report.html").texts)


class Colour(enum.Enum):
    RED = 1


class Items(list):
    pass


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Mine(kit.GradientReport):
    pass


@pytest.mark.usefixtures("no_charts")
@pytest.mark.parametrize("protocol", [2, 5])
def test_other_peoples_objects_are_neither_run_nor_in_the_way(protocol):
    save("a.ckpt", report=Mine)
    checkpoint = torch.load("a.ckpt", weights_only=True)
    checkpoint["hyper_parameters"] = AttributeDict(
        code=MakesAFolder(),
        things=[Path("data"), argparse.Namespace(a=1), Colour.RED, nn.LSTM(2, 2), nn.GELU, math.sqrt, b"x", 1j],
        arrays=[np.arange(3), np.float32(2), torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.bfloat16)],
        containers=[Items([1, 2]), {1}, collections.deque([1]), collections.defaultdict(list, a=[]), {Colour.RED: 1}],
    )
    checkpoint["callbacks"]["Other"] = MakesAFolder()
    torch.save(checkpoint, "a.ckpt", pickle_protocol=protocol)
    main(["report", "a.ckpt", "-o", "page.html"])
    assert Page("page.html").after("Steps applied") == "3"
    assert not Path("ran").exists()


@pytest.mark.usefixtures("no_charts")
def test_a_sharded_checkpoint_is_read_from_its_folder():
    def run(rank):
        model, report = Regressor(), kit.GradientReport(print_summary=False)
        fit(model, regression(3), report, **parallel("fsdp2", model)).save_checkpoint("sharded")

    on_ranks(2, run)
    assert Path("sharded").is_dir()
    assert load_run("sharded").stats.counts["applied_steps"] == 3


def history(checkpoint):
    return checkpoint["callbacks"]["GradientReport"]["histories"][""]


FAULTS = {
    "empty": (lambda: Path("a.ckpt").write_bytes(b""), "damaged, or is no checkpoint"),
    "cut short": (lambda: os.truncate("a.ckpt", 3000), "damaged, or is no checkpoint"),
    "a tensor": (lambda: torch.save(torch.ones(1), "a.ckpt"), "no history"),
    "weights only": (lambda: save("a.ckpt", weights_only=True), "no history"),
    "no report": (lambda: fit(Regressor(), regression(1)).save_checkpoint("a.ckpt"), "no history"),
    "a folder": (lambda: (os.remove("a.ckpt"), os.mkdir("a.ckpt")), "a folder"),
    "a lost key": (lambda: edit("a.ckpt", lambda c: history(c).pop("width")), "lacks the key"),
    "a wrong shape": (lambda: edit("a.ckpt", lambda c: history(c).update(peaks=torch.ones(2))), "does not fit"),
    "newer": (lambda: edit("a.ckpt", lambda c: c["lightning_gradkit"].update(format_version=9)), "Upgrade"),
    "wrong curves": (
        lambda: edit("a.ckpt", lambda c: c["lightning_gradkit_report"]["curves"].update(rows=torch.ones(1, 4))),
        "do not fit",
    ),
}


@pytest.mark.usefixtures("no_charts")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_gets_one_line_and_no_page(fault):
    spoil, phrase = FAULTS[fault]
    save("a.ckpt")
    spoil()
    line = refusal("a.ckpt", "-o", "page.html")
    assert line.startswith("error: a.ckpt: ")
    assert phrase in line
    assert not Path("page.html").exists()


@pytest.mark.usefixtures("no_charts")
def test_a_flipped_byte_is_refused_or_changes_nothing():
    save("a.ckpt")
    whole, rng, refused = Path("a.ckpt").read_bytes(), random.Random(0), 0
    main(["report", "a.ckpt", "-o", "wanted.html"])
    for at in rng.sample(range(len(whole)), 150):
        Path("a.ckpt").write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :])
        try:
            main(["report", "a.ckpt", "-o", "page.html"])
        except SystemExit:
            refused += 1
        else:
            assert Path("page.html").read_bytes() == Path("wanted.html").read_bytes()
    assert refused > 30


@pytest.mark.usefixtures("no_charts")
def test_bad_arguments_get_one_line_and_overwrite_nothing():
    save("a.pt")
    assert "no such file" in refusal("two\nlines.ckpt")
    assert "a folder" in refusal("a.pt", "-o", ".")
    assert "checkpoint's place" in refusal("a.pt", "-o", "./a.pt")
    assert "checkpoint's place" in refusal("a.pt", "-o", "b.ckpt")
    assert "can't be written" in refusal("a.pt", "-o", "a.pt/page.html")
    assert "at most 10 runs" in refusal(*["a.pt"] * 11)
    assert load_run("a.pt").histories


@pytest.mark.usefixtures("no_charts")
def test_damaged_curves_are_refused_on_resume():
    save("a.ckpt")
    FAULTS["wrong curves"][0]()
    with pytest.raises(ValueError, match="'lightning_gradkit_report' state is damaged"):
        fit(Regressor(), regression(1), kit.GradientReport(), ckpt_path="a.ckpt")


class Configured(Regressor):
    class Config:
        width = 3

    def on_save_checkpoint(self, checkpoint):
        checkpoint["config"] = self.Config()


def test_an_object_of_a_nested_class_is_passed_over():
    fit(Configured(), regression(3), kit.GradientReport(print_summary=False)).save_checkpoint("run.ckpt")
    assert load_run("run.ckpt").stats.counts["applied_steps"] == 3


def test_long_paths_that_end_alike_are_told_apart_in_the_key():
    paths = [f"{name}_seed0/lightning_logs/version_0/checkpoints/epoch=99-step=1100.ckpt" for name in ("low", "high")]
    for path in paths:
        save(path)
    main(["report", *paths, "-o", "page.html"])
    assert all(f"{name}_seed0/...<" in Path("page.html").read_text() for name in ("low", "high"))


def test_the_tables_have_lazy_sizes_and_call_a_mean_a_mean():
    class Warming(Regressor):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.01)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 10, 1))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    model = Warming()
    model.last = nn.LazyLinear(2)
    fit(model, regression(520), kit.GradientReport(print_summary=False)).save_checkpoint("run.ckpt")
    run = load_run("run.ckpt")
    assert run.model.sizes["last"] == model.last.weight.numel() + 2
    assert dict(summary.rows(run))["Learning rate"] == "first 0.0005 (mean of 2 steps), highest 0.01, last 0.01"
