import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import read_events
from tests.scripts import EXAMPLES, python

pytestmark = pytest.mark.integration

FIT = ("fit", "--config", EXAMPLES / "config.yaml")


def test_the_main_job_runs_from_a_copy_with_every_overlay():
    shutil.copytree(EXAMPLES, "copy")
    overlays = [f"--config={path}" for path in sorted(Path("copy/overlays").iterdir()) if path.stem != "deepspeed"]
    output = python("copy/train.py", "fit", "--config=copy/config.yaml", *overlays, "--trainer.max_epochs=1")
    events = read_events("lightning_logs/version_0")
    losses = [event.value for event in events.Scalars("train_loss")]
    assert losses[-1] < losses[0] - 0.3
    assert events.Scalars("val_perplexity")[-1].value < 30
    for block in ("embed", "position", "blocks.0", "blocks.1", "blocks.2", "head"):
        assert len(events.Histograms(f"gradients/{block}")) == len(events.Histograms(f"weights/{block}")) == 5
    assert "No findings" in output


def test_the_python_script_does_the_same_as_the_yaml():
    python(EXAMPLES / "train.py", *FIT, "--trainer.max_epochs=1")
    python(EXAMPLES / "train_in_python.py", 1)
    first, second = (read_events(f"lightning_logs/version_{run}").Scalars("train_loss") for run in range(2))
    assert [event.value for event in first] == [event.value for event in second]


def test_a_users_text_file(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from byte_lm import Text

    for encoding in ("utf-16", "cp1252"):
        Path("mine.txt").write_bytes("café\r\n".encode(encoding))
        with pytest.raises(SystemExit, match="mine.txt is not UTF-8. Save it again"):
            Text("mine.txt")
    for encoding in ("utf-8", "utf-8-sig"):
        Path("mine.txt").write_bytes("café\r\n\r\nau lait\r\n".encode(encoding))
        assert sorted(Text("mine.txt").training_lines) == [b"au lait", "café".encode()]
    python(EXAMPLES / "train.py", *FIT, "--data.text_file=mine.txt")
    Path("mine.txt").write_text(" \n")
    with pytest.raises(SystemExit, match="mine.txt is empty"):
        Text("mine.txt")
    output = python(EXAMPLES / "train.py", *FIT, "--data.text_file=gone.txt", succeeds=False)
    assert "gone.txt can't be read" in output
    assert "Traceback" not in output


def test_the_gan_trains_in_fp16():
    before, after = re.search(r"ring: (\S+) before, (\S+) after", python(EXAMPLES / "gan.py")).groups()
    assert float(after) < float(before) / 3


@pytest.mark.skipif(sys.platform != "linux" and not torch.cuda.is_available(), reason="needs RLIMIT_DATA or a GPU")
def test_a_real_allocation_failure_kills_the_run_only_without_a_callback():
    script = EXAMPLES / "out_of_memory.py"
    assert re.search("can't allocate memory|out of memory", python(script, "none", succeeds=False))
    assert "Finished, with 16 samples dropped" in python(script, "skip")
    assert "Finished, with 0 samples dropped" in python(script, "split")
