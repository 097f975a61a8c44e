import copy
import gc
import weakref
from contextvars import ContextVar
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.func import functional_call

import lightning_gradkit as kit
from tests.batches.test_chunk_inputs import Calling, Stepping, assert_exact
from tests.helpers import (
    ReadsPerBatch,
    assert_same_training,
    fit,
    loader,
    pack_warnings,
    plain_torch,
    regression,
)
from tests.ranks import all_weights, on_ranks, parallel


class Switchable(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.heads, self.active = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), [0]
        self.activation, self.config = nn.Tanh(), SimpleNamespace(gain=1.0)
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x):
        gain = self.scale * self.gain * self.config.gain * (1 if self.training else 2)
        return self.activation(gain * sum(self.heads[index](x) for index in self.active))


def between(switch):
    def step(self, x):
        switch(self.encoder, 0)
        first = self.encoder(x)
        switch(self.encoder, 1)
        return first * self.encoder(x + 1)

    return step


def test_backward_sees_the_context_variables_of_the_call():
    gains = ContextVar("gains", default=(1.0,))

    def step(self, x):
        token = gains.set([3.0])
        output = self.encoder(x)
        gains.reset(token)
        return output

    assert_exact(lambda: Calling(lambda linear, x: (linear(x) * gains.get()[0]).tanh()), step)


def scale(encoder, on):
    encoder.scale = 1.0 + on


def class_default(encoder, on):
    vars(encoder).update(scale=2.0) if on else vars(encoder).pop("scale", None)


def mode(encoder, on):
    encoder.train(bool(on))


def list_in_place(encoder, on):
    encoder.active[0] = on


def child(encoder, on):
    encoder.activation = nn.Sigmoid() if on else nn.Tanh()


def buffer(encoder, on):
    encoder.gain = torch.full_like(encoder.gain, 1.0 + on)


def frozen(encoder, on):
    encoder.heads.requires_grad_(bool(on))


@pytest.mark.parametrize("switch", [scale, class_default, mode, list_in_place, child, buffer, frozen])
def test_each_call_is_computed_again_under_its_own_settings(switch):
    assert_exact(Switchable, between(switch))


def test_a_hook_that_is_gone_by_backward_still_counts():
    def step(self, x):
        with self.encoder.heads[0].register_forward_hook(lambda _, __, output: output + 1):
            return self.encoder(x)

    assert_exact(Switchable, step)


def test_parameters_that_are_swapped_for_one_call_count():
    def step(self, x):
        return functional_call(self.encoder, {"heads.0.weight": 2 * self.encoder.heads[0].weight}, x)

    assert_exact(Switchable, step)


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_a_switch_is_exact_on_several_ranks(kind):
    def run(rank):
        model = copy.deepcopy(start)
        return all_weights(fit(model, data[rank], kit.ChunkedForward("encoder", 2), **parallel(kind, model)))

    data, start = [regression(2, seed=rank) for rank in range(2)], Stepping(Switchable, between(scale))
    del start.encoder.heads[1]
    wanted = plain_torch(copy.deepcopy(start), [list(pair) for pair in zip(*data, strict=True)])
    for found in on_ranks(2, run):
        assert_same_training(found, wanted, start)


@pytest.mark.parametrize("call", range(3))
@pytest.mark.parametrize("place", ["config", "buffer"])
def test_a_switch_that_cannot_be_put_back_is_named_in_the_first_step(place, call):
    def step(self, x):
        def set_gain(gain):
            self.encoder.gain.data.fill_(gain) if place == "buffer" else vars(self.encoder.config).update(gain=gain)

        outputs = []
        for index in range(3):
            set_gain(2.0 if index == call else 1.0)
            outputs.append(self.encoder(x + index))
        set_gain(1.0)
        return sum(outputs)

    model, batches = Stepping(Switchable, step), regression(1)
    with pack_warnings() as said:
        fit(model, batches, kit.ChunkedForward("encoder", 2))
    (message,) = said
    assert "runs `encoder` on the whole batch" in message
    assert "this step's gradient is wrong" in message


@pytest.mark.filterwarnings("ignore:Found 5 module.* in eval mode")
def test_validation_does_not_use_up_the_check_of_a_submodule_in_eval_mode():
    class Validated(Stepping):
        def validation_step(self, batch):
            self.loss(batch)

    model = Validated(
        lambda: Switchable().eval(), between(lambda encoder, on: vars(encoder.config).update(gain=1 + on))
    )
    with pack_warnings() as said:
        fit(model, regression(1), kit.ChunkedForward("encoder", 2), val=loader(regression(1)), num_sanity_val_steps=1)
    assert "this step's gradient is wrong" in said[0]


def test_only_checked_steps_wait_for_the_device():
    reads = ReadsPerBatch()
    fit(Stepping(Switchable, between(scale)), regression(4), kit.ChunkedForward("encoder", 2), reads)
    assert reads.counts[1:] == [0, 0, 0]


def test_a_graph_that_the_submodule_keeps_for_one_step_is_freed():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.square = self.weight.square()
            if torch.is_grad_enabled():
                kept.append(weakref.ref(self.square))
            return super().forward(x)

    kept, model = [], Stepping(lambda: Keeping(4, 4))
    fit(model, regression(3), kit.ChunkedForward("encoder", 2))
    del model.encoder.square
    gc.collect()
    assert not any(each() is not None for each in kept)
