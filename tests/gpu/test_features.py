"""Every row of docs/support.md on a CUDA device, against plain torch in float64."""

from dataclasses import replace

import pytest

from tests import test_support as support
from tests.gpu import ON_DEVICE

pytestmark = [pytest.mark.gpu, *support.pytestmark]


@pytest.mark.parametrize(
    "title", ["One process", "Manual", "Stock bf16-mixed", "Our 16-mixed", "Our 16-true", "Our bf16-true"]
)
def test_one_device(title):
    column = replace(support.COLUMNS[title], options=lambda: {**support.COLUMNS[title].options(), **ON_DEVICE})
    for name in (name for name, cell in support.CELLS[title].items() if cell == "yes"):
        support.check(name, column, [support.train(support.FEATURES[name], column, 0)])
