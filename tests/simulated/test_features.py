"""Every row of docs/support.md on the simulated device, against plain torch in float64."""

from dataclasses import replace

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from tests import test_support as support
from tests.simulated import device
from tests.simulated.trainers import on_sim, on_sim_ddp, on_sim_ranks

pytestmark = support.pytestmark

STOCK_PLUGINS = {
    "Stock bf16-mixed": lambda: {"plugins": MixedPrecision("bf16-mixed", "sim")},
    "Stock 16-mixed": lambda: {"plugins": MixedPrecision("16-mixed", "sim", torch.amp.GradScaler("sim", 256.0))},
}
# Recovery of all ranks together follows collectives through torch's dispatcher. The simulated process group is
# written in Python and bypasses that, so they are refused. docs/support.md lists these as not simulated.
BEYOND_THE_SIMULATION = {("`OOMSkip`", "Manual, DDP"), ("`OOMSplit`", "Manual, DDP")}


def supported(title):
    cells = support.CELLS[title].items()
    return [name for name, cell in cells if cell == "yes" and (name, title) not in BEYOND_THE_SIMULATION]


def column_on_sim(title):
    column = support.COLUMNS[title]
    own, where = STOCK_PLUGINS.get(title, column.options), on_sim_ddp if column.strategy else on_sim
    return replace(column, options=lambda: {**own(), **where()})


@pytest.mark.parametrize(
    "title", ["One process", "Manual", *STOCK_PLUGINS, "Our 16-mixed", "Our 16-true", "Our bf16-true"]
)
def test_one_device(title):
    column = column_on_sim(title)
    for name in supported(title):
        support.check(name, column, [support.train(support.FEATURES[name], column, 0)])


def train_all(rank, title):
    results = {name: support.train(support.FEATURES[name], column_on_sim(title), rank) for name in supported(title)}
    return results, device.races()


@pytest.mark.parametrize("title", ["DDP", "Manual, DDP"])
def test_two_ranks(title):
    by_rank = on_sim_ranks(train_all, title)
    assert not [race for _, races in by_rank for race in races]
    for name in supported(title):
        support.check(name, support.COLUMNS[title], [results[name] for results, _ in by_rank])
