import warnings

import pytest

from tests.simulated import device


@pytest.fixture(autouse=True)
def _no_unsafe_access():
    """No test may see a race, a device-side assert, or a copy to the host that the pack does not wait for."""
    warnings.filterwarnings("ignore", "SIM reports that you have 2")  # from the test models' `fork_rng`
    device.log.clear()
    yield
    assert not device.races()
    assert not [event for event in device.log if event.kind == "assert"]
    assert not [event for event in device.of_the_pack("transfer") if event.operator == "to_host"]
