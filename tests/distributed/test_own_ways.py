"""Steps in which the ranks must stay alike by themselves: in their layers, their draws and their weights."""

import math
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lightning_gradkit as kit
from tests.diagnosis.marked import dropping
from tests.helpers import (
    Module,
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    loader,
    make_trainer,
    pack_warnings,
    plain_torch,
    regression,
    short_at,
)
from tests.ranks import all_weights, on_ranks, parallel, whole_weights


class Heads(nn.Module):
    is_checkpointed = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 2) for _ in range(3))

    def forward(self, x, y, routes):
        if self.is_checkpointed:
            return checkpoint(self.error, self.trunk(x), y, routes, use_reentrant=True)
        return self.error(self.trunk(x), y, routes)

    def error(self, hidden, y, routes):
        errors = (self.heads[k](hidden[routes == k]) - y[routes == k] for k in routes.long().unique().tolist())
        return torch.cat(list(errors)).square().mean()


class Routed(Module):
    def __init__(self):
        super().__init__()
        self.net = Heads()

    def loss(self, batch):
        return self.net(*batch)


def routed(rank, routes):
    return [(x, y, torch.tensor(routes)) for x, y in regression(3, len(routes), seed=rank)]


@pytest.mark.parametrize(("head_is_unit", "is_checkpointed"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("routes", "steps"),
    [
        ([[0, 1, 2, 2], [0, 2, 1, 1]], [0, 2]),
        ([[0, 0, 1, 2], [0, 1, 2, 2]], [0, 2]),
        ([[0, 1, 2, 2], [0, 1, 2, 2]], [0, 1, 2]),
    ],
)
def test_fsdp2_drops_a_batch_whose_chunks_take_other_ways_on_each_rank(routes, steps, head_is_unit, is_checkpointed):
    data = [routed(rank, each) for rank, each in enumerate(routes)]

    def configure_model(self):
        for unit in (*(self.net.heads if head_is_unit else ()), self.net):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def run(rank):
        options = parallel("fsdp2", model := Routed())
        type(model).configure_model, model.net.is_checkpointed = configure_model, is_checkpointed
        short_at(model, {1: "forward"} if rank else {}, model.net.trunk, fits=2)
        with pack_warnings() as said:
            trainer = fit(model, data[rank], kit.OOMSplit(), **options)
        return whole_weights(trainer), any("different layers" in text and "dropped" in text for text in said)

    found, told = zip(*on_ranks(2, run), strict=True)
    assert any(told) == (len(steps) < 3)
    for each in found:
        assert_same_training(each, plain_torch(Routed(), [[own[step] for own in data] for step in steps]), Routed())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.experts = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 2) for _ in range(3))

    def forward(self, x, routes):
        hidden, output = self.trunk(x), x.new_zeros(len(x), 2)
        for k in routes.long().unique().tolist():
            output[routes == k] = self.experts[k](hidden[routes == k])
        return output


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layer = nn.Linear(4, 4), Experts()

    def forward(self, x, routes):
        return self.layer(self.first(x), routes)


class Mixture(Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = Stack()

    def predict_step(self, batch):
        return self.net(batch[0], batch[2])

    def loss(self, batch):
        return F.mse_loss(self.predict_step(batch), batch[1])


def sharded_mixture(kind):
    def configure_model(self):
        for unit in (*(self.net.layer.experts if kind == "experts" else ()), self.net.layer, self.net):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    model = Mixture()
    if kind == "fsdp1":
        return model, parallel(kind, auto_wrap_policy={nn.Linear})
    options = parallel("fsdp2", model)
    type(model).configure_model = configure_model
    return model, options


ALIKE, UNLIKE = [[0, 1, 1, 2, 2]] * 2, [[0, 1, 1, 2, 2], [0, 2, 2, 1, 1]]


@pytest.mark.parametrize("kind", ["experts", "layer", "fsdp1"])
@pytest.mark.parametrize(
    ("first", "later", "steps"),
    [(ALIKE, ALIKE, 3), ([[0, 0, 1, 2, 2], [0, 1, 2, 2, 2]], ALIKE, 0), (ALIKE, UNLIKE, 1)],
)
def test_chunks_that_take_other_ways_on_each_rank_stop_the_run_before_their_step(kind, first, later, steps):
    data = [routed(rank, first[rank])[:1] + routed(rank, later[rank])[1:] for rank in range(2)]

    def run(rank):
        model, options = sharded_mixture(kind)
        trainer = make_trainer(kit.ChunkedForward("net", 2), **options)
        with pack_warnings(), pytest.raises(RuntimeError, match="different layers") if steps < 3 else nullcontext():
            trainer.fit(model, loader(data[rank]))
        return trainer.global_step, all_weights(trainer) if steps == 3 else None

    for step, found in on_ranks(2, run):
        assert step == steps
        if found is not None:
            assert_same_training(found, plain_torch(Mixture(), list(zip(*data, strict=True))), Mixture())


@pytest.mark.filterwarnings("ignore:predict returned None")
@pytest.mark.parametrize("kind", ["experts", "fsdp1"])
@pytest.mark.parametrize("routes", [ALIKE, UNLIKE, [[0, 0, 0, 1, 2], [0, 0, 1, 2, 2]]])
def test_no_prediction_comes_from_chunks_that_take_other_ways(kind, routes):
    data = [[*routed(rank, routes[rank])[:1], *routed(rank, [0, 1, 2])[1:]] for rank in range(2)]

    def run(rank):
        model, options = sharded_mixture(kind)
        Shortage(model, model.net.layer.trunk, lambda _, rows: rows > 3 and "forward")
        with pack_warnings() as said:
            found = make_trainer(kit.OOMSplit(), **options).predict(model, loader(data[rank]))
        wanted = [Mixture().predict_step(batch) for batch in data[rank]]
        is_dropped = found[0] is None
        torch.testing.assert_close(found[is_dropped:], wanted[is_dropped:])
        return is_dropped, any("different layers" in text for text in said)

    parts = routes != ALIKE
    assert on_ranks(2, run) == [(parts, parts)] * 2


def test_ranks_may_decode_for_different_lengths_with_weights_that_stay_gathered():
    class Decoding(Regressor):
        def configure_model(self):
            for layer in (self.first, self.middle):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=False)

        def predict_step(self, batch):
            hidden = self.first(batch[0])
            for _ in range(1 + self.global_rank):
                hidden = self.middle(hidden)
            return hidden

    def run(rank):
        def predict(fits):
            Shortage(model := Decoding(), model.first, lambda _, rows: rows > fits and "forward")
            with pack_warnings():
                return make_trainer(kit.OOMSplit(), **parallel("fsdp2", Regressor())).predict(
                    model, loader(regression(2))
                )

        torch.testing.assert_close(predict(5), predict(8))

    on_ranks(2, run)


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
@pytest.mark.parametrize("unlabelled", [[0, 1], [2, 3]])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_step_may_return_none_for_rows_that_only_the_check_runs_alone(kind, unlabelled, is_early):
    class Sparse(Regressor):
        def loss(self, batch):
            x, y, kept = *batch[:2], batch[2].bool()
            output = None if is_early and not kept.any() else self(x)
            return F.mse_loss(output[kept], y[kept]) if kept.any() else None

    data = [[(x, y, torch.ones(8, dtype=torch.bool)) for x, y in regression(2, seed=rank)] for rank in range(2)]
    data[1][1][2][unlabelled] = False

    def run(rank):
        short_at(model := Sparse(), {1: "forward"}, fits=4)
        with pack_warnings() as said:
            trainer = fit(model, data[rank], kit.OOMSplit(), kit.GradientAccumulation(1), **parallel(kind, model))
        return all_weights(trainer), any("different layers" in text for text in said)

    for found, has_parted in on_ranks(2, run):
        assert has_parted == is_early
        assert_same_training(found, plain_torch(Sparse(), list(zip(*data, strict=True))), Sparse())


def test_a_bad_row_that_alone_uses_a_head_is_not_dropped_under_plain_ddp():
    data = [routed(rank, [0, 1, 1, 2]) for rank in range(2)]
    data[1][1][0][0] = math.nan

    def run(rank):
        with pack_warnings() as said:
            return all_weights(fit(Routed(), data[rank], dropping(), **parallel("ddp"))), said

    (found, said), _ = on_ranks(2, run)
    assert "find_unused_parameters=True" in said[0]
    assert_same_training(found, plain_torch(Routed(), [[own[step] for own in data] for step in (0, 2)]), Routed())


@pytest.mark.parametrize("recovery", [kit.OOMSplit, kit.OOMSkip])
@pytest.mark.parametrize("is_manual", [False, True])
def test_generators_that_the_ranks_share_stay_in_step_and_others_stay_apart(recovery, is_manual):
    def run(rank):
        model = Regressor()
        options = parallel("fsdp2", model)
        random.seed(0), torch.manual_seed(rank)
        short_at(model, {1: "forward"} if rank else {}, fits=4)
        model.first.register_forward_hook(lambda *_: [random.random(), torch.rand(1)].clear())
        if is_manual:
            model.automatic_optimization = False
            model.training_step = lambda batch: model.manual_backward(model.loss(batch))
        with pack_warnings():
            fit(model, regression(3, seed=rank), recovery(), **options)
        return random.random(), torch.rand(1).item()

    (first, own), (second, other) = on_ranks(2, run)
    assert first == second
    assert own != other


@pytest.mark.parametrize("in_validation", [False, True])
def test_so_do_a_modules_own_generators_and_also_in_validation(in_validation):
    def run(rank):
        model = Regressor()
        model.validation_step = lambda batch: model.loss(batch)
        model.shared, model.own = np.random.default_rng(0), random.Random(rank)
        options = parallel("fsdp2", model)
        random.seed(0)
        Shortage(
            model, model.first, lambda _, rows: rank and rows > 4 and model.training != in_validation and "forward"
        )
        model.first.register_forward_hook(
            lambda *_: [each.random() for each in (random, model.shared, model.own)].clear()
        )
        with pack_warnings():
            fit(model, regression(1, seed=rank), kit.OOMSplit(), val=loader(regression(1, seed=rank)), **options)
        return (random.random(), model.shared.random()), model.own.random()

    (first, own), (second, other) = on_ranks(2, run)
    assert first == second
    assert own != other


@pytest.mark.parametrize("weighs", [False, True])
def test_ranks_that_weigh_their_own_losses_are_told(weighs):
    class Weighing(Regressor):
        def loss(self, batch):
            return super().loss(batch) * (len(batch[0]) / 8 * 2 if weighs else 0.5)

    def run(rank):
        with pack_warnings() as said:
            fit(Weighing(), regression(2, 3 + 2 * rank), kit.GradientAccumulation(1), **parallel("ddp"))
        return sum("multiply their losses by different numbers" in text for text in said)

    assert on_ranks(2, run) == [weighs] * 2


def test_a_first_batch_may_be_empty_under_a_shared_python_count():
    class Detector(Regressor):
        def training_step(self, batch):
            count = self.all_gather(torch.tensor(float(batch[1].numel()))).mean().item()
            return F.mse_loss(self(batch[0]), batch[1], reduction="sum") / count

    data = [regression(0, [4, 6]), regression(0, [0, 3], seed=1)]

    def run(rank):
        return all_weights(fit(Detector(), data[rank], kit.GradientAccumulation(1), **parallel("ddp")))

    for found in on_ranks(2, run):
        assert_same_training(found, plain_torch(Regressor(), list(zip(*data, strict=True))), Regressor())


def test_ranks_that_check_together_name_a_mean_that_is_taken_for_a_sum():
    class Scaled(Regressor):
        def loss(self, batch):
            return F.mse_loss(self(batch[0]), batch[1], reduction="sum") * (1 / len(batch[0]))

    def run(rank):
        short_at(model := Scaled(), {0: "forward"}, fits=4)
        with pack_warnings() as said:
            fit(model, regression(1, seed=rank), kit.OOMSplit(), **parallel("fsdp2", model))
        return any("is a mean over rows but is taken for a sum" in text for text in said)

    assert on_ranks(2, run) == [True, True]
