"""A window of batches of which some really don't fit on the device."""

import pytest
import torch

import lightning_gradkit as kit
from lightning_gradkit.ops.room import FRAGMENTED, unused
from tests.callbacks.test_real_memory import MEGABYTE, Hungry
from tests.gpu import ON_DEVICE
from tests.helpers import Regressor, assert_same_training, fit, in_windows, plain_torch, regression, weights

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Out of memory at step")]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_split_on_a_real_cuda_failure(phase):
    batches, model = regression(0, [2, 3, 64, 2, 64, 3]), Hungry(phase)
    torch.cuda.set_per_process_memory_fraction(500 * MEGABYTE / torch.cuda.get_device_properties(0).total_memory)
    try:
        trainer = fit(model, batches, kit.OOMSplit(), kit.GradientAccumulation(3), **ON_DEVICE)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.callback_metrics["grad/split_batches"] == 2
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(batches, 3)), Regressor())


def test_the_room_on_a_device_follows_its_limit_and_its_peak():
    gpu = torch.device("cuda", 0)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(500 * MEGABYTE / torch.cuda.get_device_properties(0).total_memory)
    try:
        torch.empty(100 * MEGABYTE, dtype=torch.uint8, device=gpu)
        room = unused(gpu)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    free = (1 - FRAGMENTED) * 500 * MEGABYTE - torch.cuda.memory_allocated()
    assert room == pytest.approx((free, free - 100 * MEGABYTE), abs=2 * MEGABYTE)
