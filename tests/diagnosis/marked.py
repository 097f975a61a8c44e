"""Batches with marked rows, and a model that fails on them."""

import json
import math
from pathlib import Path

from torch.utils.data import TensorDataset

from lightning_gradkit import GradientGuard
from tests.helpers import regression

MARK = 77.0


def dropping(**options):
    return GradientGuard(drop_bad_samples=True, **options)


def spoiled(batches, plan, phase="input"):
    """The batches with the rows in `plan` made bad, and the batches without those rows."""
    bad, clean = [], []
    for index, (x, y) in enumerate(batches):
        rows = plan.get(index, [])
        kept = [row for row in range(len(x)) if row not in rows]
        clean.append((x[kept], y[kept]))
        x, y = x.clone(), y.clone()
        (x if phase == "input" else y)[rows, 0] = math.nan if phase == "input" else MARK
        bad.append((x, y))
    return bad, clean


def lines():
    return [json.loads(line) for line in Path("bad_samples.jsonl").read_text().splitlines()]


def dataset(bad=(3, 17, 18, 40)):
    ((x, y),) = regression(1, 48)
    x[list(bad), 1] = math.nan
    return TensorDataset(x, y)
