"""Fused and packed work gives what a loop over the tensors gives, in any layout."""

import math
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from lightning_gradkit.histograms.histogram import histograms
from lightning_gradkit.ops import foreach
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.room import Room
from lightning_gradkit.ops.updates import WeightChange
from lightning_gradkit.precision.masters import MasterWeights
from lightning_gradkit.utils.devices import to_device


@pytest.fixture
def device(both_paths):
    return torch.device("cpu")


def assorted(device, dtypes=(torch.float32, torch.float64, torch.bfloat16, torch.float16)):
    """Tensors of every layout, most of which straddle packs, with some zeros."""
    views = [
        lambda t: t,
        lambda t: t[:20].t(),
        lambda t: t[::2, ::3],
        lambda t: t[0],
        lambda t: t[1, :5],
        lambda t: t[2, 2],
        lambda t: t[:0],
        lambda t: t[:4].view(4, 5, 3, 2).contiguous(memory_format=torch.channels_last),
    ]
    return [view((torch.randn(40, 30) * (torch.rand(40, 30) < 0.7)).to(device, d)) for view in views for d in dtypes]


def as_gradients(tensors):
    parameters = [nn.Parameter(torch.randn_like(tensor)) for tensor in [*tensors, tensors[0].new_ones(3)]]
    for parameter, tensor in zip(parameters, tensors, strict=False):
        parameter.grad = tensor
    return Gradients(parameters, [str(index) for index in range(len(parameters))])


def clipped_by_unit(gradient, weight, ratio, eps):
    units = len(gradient) if gradient.dim() > 1 else 1
    rows, weights = (t.double().reshape(units, -1) for t in (gradient, weight.detach()))
    limit = ratio * weights.norm(dim=1, keepdim=True).clamp(min=eps)
    return (rows * (limit / rows.norm(dim=1, keepdim=True)).clamp(max=1)).view(gradient.shape).to(gradient.dtype)


class TestAgainstALoop:
    """The tests for other devices import this class, and give it their own `device`."""

    @pytest.fixture(autouse=True)
    def _small_packs(self, monkeypatch):
        monkeypatch.setattr(foreach, "LEAST_SCRATCH_BYTES", 1024)
        monkeypatch.setattr(foreach, "WORTH_A_LAUNCH", 600)

    @pytest.mark.parametrize("size", [7, 100, 5000])
    def test_packs_cover_every_value_once(self, device, size):
        tensors = [tensor.zero_() for tensor in assorted(device, [torch.float32])]
        for pack in foreach.packs(tensors, size):
            assert 0 < len(pack.joined()) <= size
            for piece, owner in zip(*pack, strict=True):
                piece += owner + 1
        assert all((tensor == index + 1).all() for index, tensor in enumerate(tensors))

    @pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
    def test_norms_keep_their_order(self, device, p):
        tensors = assorted(device)
        wanted = [tensor.double().norm(p).item() if tensor.numel() else 0 for tensor in tensors]
        assert as_gradients(tensors).norms(p).tolist() == pytest.approx([*wanted, 0], rel=1e-5)

    def test_each_gradient_gets_its_own_factor(self, device):
        tensors = assorted(device)
        factors = torch.rand(len(tensors) + 1, dtype=torch.float64)
        wanted = [(tensor.double() * factor).to(tensor.dtype) for tensor, factor in zip(tensors, factors, strict=False)]
        as_gradients(tensors).scale_(factors)
        torch.testing.assert_close(tensors, wanted)

    def test_a_vector_of_the_wrong_length_is_refused(self, device):
        with pytest.raises(ValueError, match="one for each of the 2 parameters"):
            as_gradients([torch.ones(2, device=device)]).scale_(torch.ones(3))

    def test_a_factor_outside_fp16s_range_is_not_rounded_to_zero(self, device):
        gradient = torch.full((4,), 6e4, dtype=torch.float16, device=device)
        as_gradients([gradient]).scale_(1e-8)
        assert gradient.tolist() == pytest.approx([6e-4] * 4, rel=1e-3)

    def test_counts_and_histograms_see_every_value(self, device):
        tensors = assorted(device)
        tensors[0][3, 3], tensors[6][1, 1], tensors[21][...] = math.nan, -math.inf, math.inf
        values = torch.cat([tensor.double().flatten() for tensor in tensors])
        shares = [float(share) for share in as_gradients(tensors).fractions()]
        assert shares == pytest.approx([3 / len(values), int((values == 0).sum()) / len(values)])
        groups = {str(row): [(tensor, tensor) for tensor in tensors[row::3]] for row in range(3)}
        for name, (found, _) in histograms(groups, device).items():
            own = torch.cat([tensor.double().flatten() for tensor, _ in groups[name]])
            finite = own.cpu()[own.cpu().isfinite()]
            assert (found.count, found.nan + found.inf) == (len(finite), len(own) - len(finite))
            assert (found.quantile(0), found.quantile(1)) == (finite.min(), finite.max())
            assert found.quantile(0.9) == pytest.approx(finite.quantile(0.9).item(), rel=0.07)

    def test_the_extremes_of_a_short_tensor_of_one_sign_beside_a_long_one(self, device, monkeypatch):
        monkeypatch.setattr(foreach, "LEAST_SCRATCH_BYTES", 8 << 20)
        tensors = {"long": torch.randn(100_000), "up": torch.tensor([2.0, 3]), "down": torch.tensor([-5.0, -4])}
        found = histograms({name: [(tensor, tensor.to(device))] for name, tensor in tensors.items()}, device)
        for name, tensor in tensors.items():
            assert (found[name][0].quantile(0), found[name][0].quantile(1)) == (tensor.min(), tensor.max())

    @pytest.mark.parametrize("magnitude", [1, 1e20, 1e30])
    def test_units_are_clipped_at_any_magnitude(self, device, magnitude):
        tensors = [tensor for tensor in assorted(device) if tensor.numel()]
        for tensor in tensors[:3]:
            tensor[:20] *= magnitude
        gradients = as_gradients(tensors)
        wanted = [clipped_by_unit(p.grad, p, 0.8, 1e-3) for p in gradients.parameters[:-1]]
        gradients.clip_units_(0.8, 1e-3)
        torch.testing.assert_close(tensors, wanted)

    def test_the_change_of_each_weight(self, device):
        gradients = as_gradients(assorted(device, [torch.float32, torch.float64]))
        change = WeightChange(gradients, {}, Room())
        for parameter in gradients.parameters[:-1]:
            parameter.detach().sub_(parameter.grad)
        assert change.norms().tolist() == pytest.approx(gradients.norms().tolist(), rel=1e-4)

    def test_masters_adopt_edits_and_keep_their_precision_elsewhere(self, device):
        model = nn.ParameterList(tensor.add_(3) for tensor in assorted(device, [torch.float32]))
        exact, masters = [parameter.detach().clone() for parameter in model], MasterWeights(torch.bfloat16)
        masters.convert(model)
        model[0].data = model[0].data.t().contiguous().t()
        wanted = [torch.where(p > 3.5, 3.5, before) for p, before in zip(model, exact, strict=True)]
        for parameter in model:
            parameter.data.clamp_(max=3.5)
            parameter.grad = parameter.detach().clone()
        masters.widen_gradients(list(model))
        torch.testing.assert_close([masters.weight_of(parameter) for parameter in model], wanted, rtol=0, atol=0)
        torch.testing.assert_close([p.grad for p in model], [p.detach().float() for p in model], rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "runs_ahead"), [("cuda", True), ("mps", False), ("cpu", False)])
def test_a_copy_runs_ahead_only_where_that_is_safe(kind, runs_ahead):
    tensor = Mock()
    to_device(tensor, torch.device(kind))
    tensor.to.assert_called_once_with(torch.device(kind), non_blocking=runs_ahead)
