"""The one test that needs a download."""

import re
from pathlib import Path

from tests.scripts import EXAMPLES, python


def test_the_fine_tuning_example_learns_and_writes_its_report():
    output = python(EXAMPLES / "finetune.py", 4, HF_HUB_OFFLINE="0")
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", output).groups())
    assert after < before - 0.1
    assert "GradKitWarning" not in output
    assert list(Path("lightning_logs").glob("*/gradient_report.html"))
