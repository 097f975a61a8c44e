import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from lightning_gradkit.ops.outputs import rounding_step


@pytest.mark.parametrize(
    ("make", "precision", "like"),
    [
        (lambda: nn.Linear(2, 2), "highest", torch.float32),
        (lambda: nn.Linear(2, 2), "high", torch.float16),
        (lambda: nn.Conv1d(2, 2, 1), "highest", torch.float16),
        (lambda: nn.GRU(2, 2), "highest", torch.float16),
    ],
)
def test_fp32_on_cuda_is_rounded_as_fp16_only_where_tf32_may_be_used(make, precision, like):
    with FakeTensorMode():
        output = torch.empty(2, device="cuda")
    torch.set_float32_matmul_precision(precision)
    try:
        assert rounding_step(make(), [output]) == torch.finfo(like).eps
    finally:
        torch.set_float32_matmul_precision("highest")
