"""The tests of fused and packed work and of snapshots, on a device that refuses stray CPU tensors."""

import pytest
import torch

from lightning_gradkit.model.snapshots import ModuleState
from tests.model.test_buffers import LARGE, TestSnapshots, holding  # noqa: F401
from tests.ops.test_foreach import TestAgainstALoop  # noqa: F401
from tests.simulated import kernels  # noqa: F401


@pytest.fixture
def device():
    return torch.device("sim", 0)


def test_a_buffer_on_another_device_than_the_current_one_stays_there():
    module = holding(torch.ones(LARGE, device="sim:1"))
    snapshot = ModuleState(module).snapshot().buffers
    module.bank.add_(1)
    snapshot.restore()
    assert module.bank.untyped_storage().device.index == 1
    assert module.bank.max() == 1
