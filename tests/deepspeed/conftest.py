from datetime import timedelta
from pathlib import Path

import pytest

# DeepSpeed's own use of deprecated interfaces.
IGNORED = ("ignore:`torch.distributed.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated:FutureWarning",)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.filterwarnings(*IGNORED))


@pytest.fixture(autouse=True)
def _many_runs_to_a_launch(monkeypatch):
    monkeypatch.setattr("tests.ranks.TIMEOUT", timedelta(seconds=180))
