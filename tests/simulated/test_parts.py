"""The GPU's tests of passes over part of a batch, where an index out of range is noted as a device-side assert."""

import pytest

from tests.gpu import test_parts
from tests.simulated.trainers import on_sim

globals().update({name: each for name, each in vars(test_parts).items() if name.startswith("test_")})


@pytest.fixture
def where():
    return on_sim
