"""The simulation notices what the other tests rely on it to notice."""

import pytest
import torch

from tests.simulated import device, kernels  # noqa: F401


def launches(function):
    device.log.clear()
    function()
    return sum(event.kind == "launch" for event in device.log)


@pytest.mark.parametrize("other", ["cpu", "sim:1"])
def test_devices_do_not_mix(other):
    here, there = torch.ones(2, device="sim:0"), torch.ones(2, device=other)
    with pytest.raises(RuntimeError, match="same device"):
        here + there
    with pytest.raises(RuntimeError, match="same device"):
        torch._foreach_add_([here], [there])


def test_foreach_operators_fuse_by_cudas_rule():
    tensors, one = [torch.ones(4, device="sim") for _ in range(5)], torch.ones((), device="sim")
    halves = [tensor.half() for tensor in tensors]
    assert launches(lambda: torch._foreach_mul_(tensors, one)) == 1
    assert launches(lambda: torch._foreach_copy_(tensors, halves)) == 1
    assert launches(lambda: torch._foreach_mul_(halves, one)) == 5
    assert launches(lambda: torch._foreach_mul_(tensors, [one] * 5)) == 5
    assert launches(lambda: torch._foreach_norm([*tensors, tensors[0][::2]])) == 6


def test_an_access_from_another_stream_is_a_race_until_it_is_ordered():
    tensor = torch.ones(2, device="sim")
    with device.stream(3):
        tensor + 1
        assert len(device.races()) == 1
        device.log.clear()
        device.native.sim_wait(3, 0)
        tensor + 1


def test_memory_is_counted_and_runs_out():
    tensor = torch.ones(1000, device="sim")
    assert device.scratch_bytes(lambda: torch.count_nonzero(tensor)) == 9000
    with device.memory_limit(3999), pytest.raises(torch.OutOfMemoryError):
        tensor.clone()
