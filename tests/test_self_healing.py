import json
import re
from pathlib import Path

import pytest

from tests.scripts import EXAMPLES, python


@pytest.mark.integration
def test_the_example_breaks_its_training_heals_and_reports_both(monkeypatch):
    output = python(EXAMPLES / "self_healing.py")
    clean, stock, healed = map(float, re.search(r"(\S+)% clean, (\S+)% broken, (\S+)% broken and", output).groups())
    assert stock < 20 < 90 < clean
    assert healed > 0.98 * clean
    rollbacks = re.findall(r"went back from step (\d+) to the weights of step (\d+)", output)
    assert len(rollbacks) == 3
    path = Path(re.search(r"dropped samples are in (.*)", output)[1])
    page = path.read_text(encoding="utf-8")
    assert all(f">{step}<" in page for pair in rollbacks for step in pair)

    monkeypatch.syspath_prepend(EXAMPLES)
    from self_healing import BATCH_SIZE, STEPS, samples

    x, _ = samples(STEPS * BATCH_SIZE, seed=0, with_nan=0.002).tensors
    bad = set(x.isnan().any(dim=1).nonzero().flatten().tolist())
    listed = [
        json.loads(line)["dataset_index"] for line in (path.parent / "bad_samples.jsonl").read_text().splitlines()
    ]
    assert set(listed) <= bad
    assert len(listed) > 0.9 * len(bad)  # a step with NaN weights is not searched
    assert f">{listed[-1]}<" in page.replace(",", "")
