import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gradkit.ops.norms import BATCH, ROW, tensor_norms, total_norm

CPU = torch.device("cpu")


def norm(tensors, p=2.0):
    return total_norm(tensor_norms(tensors, p, CPU), p).item()


@pytest.mark.parametrize("make", [torch.randn, torch.rand, lambda size: torch.full((size,), 0.1)])
def test_the_norm_of_50_million_values(make):
    values = make(50_000_001)
    exact = math.sqrt(sum(chunk.double().square().sum().item() for chunk in values.split(1 << 20)))
    assert norm([values]) == pytest.approx(exact, rel=1e-5)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("p", [0.5, 1, 2, 3, 16, math.inf])
@pytest.mark.parametrize("exponent", [-30, -22, -12, 0, 19, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_norms_are_right_at_any_magnitude(dtype, exponent, p):
    base = torch.randn(70, 130, dtype=dtype) * 10.0**exponent
    tensors = [base, base.t(), base[::2, ::3], base[0, 0], base[:0], None, torch.zeros(3)]
    values = np.abs(np.concatenate([t.to(torch.complex128).numpy().ravel() for t in tensors if t is not None]))
    assert norm(tensors, p) == pytest.approx(
        np.linalg.norm(values / 10.0**exponent, p) * 10.0**exponent, rel=1e-5, abs=0
    )


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_one_bad_value_makes_the_norm_non_finite(dtype, value, p):
    tensor = torch.ones(300_000, dtype=dtype)
    tensor[-7] = value
    assert not math.isfinite(norm([torch.ones(3), tensor], p))


@pytest.mark.parametrize("count", [8, BATCH, BATCH + 1, 3 * BATCH + 7])
def test_few_tensors_and_many_each_get_their_own_norm(count):
    values = [0.1, 1e-30, 1e30, 0.0, math.nan, -math.inf, -3.0]
    shapes = [(ROW,), (), (3, 5), (ROW + 1,), (2, ROW)]
    tensors = [torch.full(shapes[i % 5], values[i % 7]) for i in range(count)]
    exact = [np.linalg.norm(tensor.detach().double().numpy().ravel()) for tensor in tensors]
    np.testing.assert_allclose(tensor_norms(tensors, 2.0, CPU).numpy(), exact, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("p", [2, 3])
def test_a_norm_copies_no_whole_tensor(dtype, p):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view:
                self.size = max(self.size, result.numel())
            return result

    tensor = torch.ones(3000, 1000, dtype=dtype)
    with Largest() as largest:
        norm([tensor, tensor.t(), tensor[:, ::2], tensor[:1].expand(3000, -1)], p)
    assert largest.size <= 1 << 18
