"""Steps that run under Lightning's true half modes, where new tensors and buffers are half as well."""

import pytest
import torch
from torch.nn import functional as F

from lightning_gradkit import GradKitPrecision
from tests.helpers import Given, fit, weights

ROWS, KEPT = torch.tensor([0, 1, 1, 2]), torch.tensor([True, False, True, True])
CELLS = ROWS[:, None].expand(4, 4)


def ramp(*shape):
    """In the default dtype, with values that half precision holds exactly."""
    return (torch.arange(torch.Size(shape).numel()).view(shape) % 5 + 1) / 8


def assigned(target, source):
    target[KEPT] = source[KEPT]
    return target


STEPS = {
    "into zeros": lambda h: assigned(torch.zeros(4, 4), h),
    "into hidden": lambda h: assigned(h.clone(), ramp(4, 4)),
    "a scalar into zeros": lambda h: torch.zeros(4).index_put_((ROWS[:1],), h.sum() / 4),
    "index_add": lambda h: torch.zeros(4, 4).index_add(0, ROWS, h, alpha=2),
    "index_add_": lambda h: torch.zeros(4, 4).index_add_(0, ROWS, h),
    "index_copy_": lambda h: torch.zeros(4, 4).index_copy_(0, torch.tensor([3, 2, 1, 0]), h),
    "scatter_": lambda h: torch.zeros(4, 4).scatter_(1, torch.tensor([[1], [0], [3], [2]]), h[:, :1]),
    "scatter_add": lambda h: torch.zeros(4, 4).scatter_add(0, CELLS, h),
    "scatter_reduce_": lambda h: torch.zeros(4, 4).scatter_reduce_(0, CELLS, h, "mean", include_self=False),
    "masked_scatter": lambda h: h.masked_scatter(KEPT[:, None], ramp(3, 4)),
    "lerp": lambda h: torch.lerp(ramp(4, 4), h, ramp(4, 1)),
    "addmm_": lambda h: torch.zeros(4, 4).addmm_(h, h),
    "mv": lambda h: torch.mv(h, ramp(4)),
    "dot": lambda h: torch.dot(ramp(4), h[0]),
    "tensordot": lambda h: torch.tensordot(h, ramp(4, 4), 1),
    "inner": lambda h: torch.inner(h, ramp(4, 4)),
    "cross": lambda h: torch.linalg.cross(h[:, :3], ramp(4, 3).flip(1)),
    "sparse": lambda h: torch.sparse.mm(ramp(4, 4).to_sparse(), h),
    "embedding_bag": lambda h: F.embedding_bag(CELLS, h, mode="sum", per_sample_weights=ramp(4, 4)),
    "layer_norm": lambda h: F.layer_norm(ramp(4, 4), (4,), h[0], h[1]),
}


class Mixing(Given):
    def __init__(self, step):
        super().__init__(size=(4, 4))
        self.weight.data.copy_(ramp(4, 4).flip(0))
        self.step = step

    def loss(self, _):
        output = self.step(self.weight * 2)
        return (output * ramp(*output.shape)).mean()


def learned(step, **options):
    start = weights(model := Mixing(step))
    fit(model, [0], **options)
    return weights(model) - start


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_half_and_fp32_meet(precision, name):
    found = learned(STEPS[name], plugins=GradKitPrecision(precision, init_scale=8))
    wanted = learned(STEPS[name])
    assert wanted.any()
    torch.testing.assert_close(found, wanted, atol=0.004, rtol=0.01)


def test_in_compiled_code():
    def step(hidden):
        return torch.zeros(4, 4).index_add_(0, ROWS, hidden) + torch.zeros(4, 4).scatter_add(0, CELLS, hidden)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    found = learned(compiled, plugins=GradKitPrecision("bf16-true"))
    torch.testing.assert_close(found, learned(step), atol=0.004, rtol=0.01)


def test_a_sum_in_fp32_stays_accurate_and_what_torch_accepts_keeps_its_dtype():
    seen = []

    def step(hidden):
        ones = hidden.new_ones(1001)
        seen.append(torch.zeros(1).index_add_(0, torch.zeros(1001, dtype=torch.long), ones).item())
        seen.append(F.layer_norm(hidden, (4,), torch.ones(4)).dtype)
        seen.append(torch.lerp(hidden, hidden, torch.tensor(0.5)).dtype)
        return hidden

    learned(step, plugins=GradKitPrecision("bf16-true"))
    assert seen == [1001, torch.bfloat16, torch.bfloat16]


@pytest.mark.parametrize("fails", [False, True])
def test_autocast_is_as_before_after_a_run(fails):
    if fails:
        with pytest.raises(ZeroDivisionError):
            learned(lambda _: 1 / 0, plugins=GradKitPrecision("bf16-true"))
    else:
        learned(STEPS["index_add"], plugins=GradKitPrecision("bf16-true"))
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="same scalar type"):
        STEPS["index_add"](torch.ones(4, 4, dtype=torch.bfloat16))
