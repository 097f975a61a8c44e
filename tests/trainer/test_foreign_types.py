"""Tensor subclasses and lists from other libraries, each as a small stand-in that behaves as the real one does."""

from collections import UserList

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import lightning_gradkit as kit
from tests.healing import Damage
from tests.helpers import (
    MemoryLogger,
    Regressor,
    assert_same_training,
    fit,
    pack_warnings,
    plain_torch,
    regression,
    short_at,
    weights,
)

pytestmark = pytest.mark.usefixtures("no_charts")


class Mask(torch.Tensor):
    """As torchvision's: most operators give a plain tensor."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            output = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.clone, torch.Tensor.to, torch.Tensor.detach):
            output = output.as_subclass(cls)
            vars(output).update(vars(args[0]))
        return output


class Flipping(Regressor):
    def loss(self, batch):
        x, y = batch
        return super().loss((x, y.flip(y.axis) if isinstance(y, Mask) else y))


@pytest.mark.parametrize("cut_by", ["a split", "the guard"])
def test_a_subclass_that_slicing_strips_keeps_its_type_and_attributes(cut_by):
    ((x, y),), model = regression(1), Flipping()
    mask = y.as_subclass(Mask)
    mask.axis, kept = 1, slice(None)
    if cut_by == "a split":
        short_at(model, {0: "forward"}, fits=2)
    else:
        x[0], kept = torch.nan, slice(1, None)
    with pack_warnings():
        fit(model, [(x, mask)], kit.OOMSplit(on_inexact="raise"), kit.GradientGuard(drop_bad_samples=True))
    assert_same_training(weights(model), plain_torch(Regressor(), [[(x[kept], y[kept].flip(1))]]), Regressor())


class WithMetadata(torch.Tensor):
    """As MONAI's: it slices its metadata along with dimension 0, whatever that has become."""

    def __getitem__(self, index):
        assert self.dim() == 2
        return super().__getitem__(index)


def test_chunked_forward_compares_outputs_as_plain_tensors():
    batches, model = regression(2), Regressor()
    fit(model, [(x.as_subclass(WithMetadata), y) for x, y in batches], kit.ChunkedForward("first", 2))
    assert_same_training(weights(model), plain_torch(Regressor(), [[each] for each in batches]), Regressor())


class Int8(torch.Tensor):
    """As torchao's: it says that it is fp32, and has next to no operators."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def of(cls, values):
        scale = values.abs().max().clamp(min=1e-12) / 127
        return cls((values / scale).round().to(torch.int8), scale)

    def floats(self):
        return self.codes * self.scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, parts, *_):
        return cls(**parts)

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.detach.default:
            raise NotImplementedError(func)
        return tree_map_only(cls, lambda each: cls(each.codes, each.scale), args[0])


class LowBitMomentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure):
        closure()
        for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            state = self.state[parameter]
            momentum = parameter.grad + (0.9 * state["momentum"].floats() if state else 0)
            state["momentum"] = Int8.of(momentum)
            parameter.data -= 0.1 * momentum


class Quantised(Regressor):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(Int8.of(torch.eye(4) + 0.3), requires_grad=False)
        self.using(LowBitMomentum)

    def forward(self, x):
        return super().forward(F.linear(x, self.frozen.floats()))

    def trained(self):
        return [each.tolist() for each in self.parameters() if each.requires_grad]


def test_quantised_weights_and_state_are_passed_over_by_the_loggers():
    callbacks = kit.GradKit(), kit.GradientStatsLogger(1)
    fit(model := Quantised(), regression(5), *callbacks, logger=(logger := MemoryLogger()))
    fit(stock := Quantised(), regression(5))
    assert model.trained() == stock.trained()
    assert len(logger.values("weight_norm/first")) == 5


@pytest.mark.parametrize("dirpath", [None, "snapshots"])
def test_they_go_back_in_a_rollback(dirpath):
    batches = regression(10)
    with pytest.warns(kit.GradKitWarning, match="from step 7 to the weights of step 4"):
        fit(model := Quantised(), batches, Damage(6), kit.DivergenceRollback(4, dirpath=dirpath))
    fit(stock := Quantised(), batches[:4] + batches[7:])
    assert model.trained() == stock.trained()


def test_the_guard_finds_nan_in_the_scale_of_a_trained_one():
    class Spoiling(Quantised):
        def on_train_batch_end(self, *_):
            self.frozen.scale.fill_(torch.nan)

    model = Spoiling()
    model.frozen.requires_grad_()
    with pytest.raises(RuntimeError, match="has been written into frozen"):
        fit(model, regression(1), kit.GradientGuard(missing_gradients="ignore"))


def test_a_quantised_gradient_is_refused_and_not_taken_for_zero():
    class Compressing(Regressor):
        def on_before_optimizer_step(self, optimizer):
            self.first.weight.grad = Int8.of(self.first.weight.grad)

    with pytest.raises(TypeError, match="quantised can't be measured"):
        fit(Compressing(), regression(1), kit.GradientNormClipping(1.0))


def test_a_sequence_that_is_no_list_names_groups_and_modules():
    names = UserList(["first", "last"])  # as Hydra's ListConfig
    callbacks = (
        kit.GradientStatsLogger(1, {"ends": names}),
        kit.ActivationStatsLogger(1, names),
        kit.ChunkedForward(names, 2),
    )
    fit(Regressor(), regression(1), *callbacks, logger=(logger := MemoryLogger()))
    assert {"grad_norm/ends", "activation_rms/first", "activation_rms/last"} <= logger.tags
