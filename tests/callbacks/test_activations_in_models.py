"""Models that use more of torch than plain layers, under `ActivationStatsLogger`."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import lightning_gradkit as kit
from lightning_gradkit.model.modules import choose_modules
from tests.helpers import MemoryLogger, Module, Regressor, Tagger, fit, regression, token_batches, weights


class Selective(Regressor):
    def forward(self, x):
        keeps_all = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        return checkpoint(lambda h: self.last((-self.first(h)).tanh()), x, use_reentrant=False, context_fn=keeps_all)


class Branching(Regressor):
    def forward(self, x):
        output = super().forward(x)
        return torch.cond(output.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (output,))


class OnFrozenEncoder(Regressor):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).requires_grad_(False)

    def forward(self, x):
        return super().forward(self.encoder.eval()(x[None])[0])

    def on_fit_start(self):
        self.encoder.eval()


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
@pytest.mark.parametrize(
    ("make", "precision"), [(Selective, "32-true"), (Branching, "32-true"), (OnFrozenEncoder, "bf16-true")]
)
def test_the_weights_are_those_without_it(make, precision):
    logger, plain = MemoryLogger(), make()
    fit(plain, regression(2), precision=precision)
    names = ["first", *(["encoder"] if make is OnFrozenEncoder else [])]
    fit(watched := make(), regression(2), kit.ActivationStatsLogger(1, names), logger=logger, precision=precision)
    assert torch.equal(weights(watched), weights(plain))
    assert [len(logger.values(f"activation_rms/{name}")) for name in names] == [2] * len(names)
    assert not any("forward" in vars(module) for module in watched.modules())


@pytest.mark.parametrize("shape", [(1, 6), (6,)])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("rows", [4, 6])
def test_an_output_that_all_rows_share_has_a_gradient_figure_only_from_one_pass(window, shape, rows):
    model, logger = Tagger(), MemoryLogger()
    model.places = nn.Embedding(6, model.embed.embedding_dim)
    model.embed.register_forward_hook(lambda _, __, tokens: tokens + model.places(torch.arange(6).view(shape)))
    callbacks = kit.ActivationStatsLogger(), kit.GradientAccumulation(window)
    fit(model, token_batches([9] * window, samples=rows, width=6), *callbacks, logger=logger)
    wanted = [model.places.weight.grad.square().mean().sqrt().item()] if window == 1 else []
    assert logger.values("activation_grad_rms/places") == pytest.approx(wanted)
    assert logger.values("activation_grad_rms/embed")


def test_an_output_that_is_used_and_then_changed_in_place_gets_its_whole_gradient():
    def figure(rectify):
        class Gated(Tagger):
            def forward(self, tokens):
                hidden = self.layers[0](self.embed(tokens))
                return self.head(hidden.sigmoid() * rectify(hidden))

        logger = MemoryLogger()
        fit(Gated(), token_batches([9]), kit.ActivationStatsLogger(modules=["layers.0"]), logger=logger)
        return logger.values("activation_grad_rms/layers.0")[0]

    assert figure(torch.relu_) == pytest.approx(figure(torch.relu))


def test_a_view_of_what_the_block_also_uses_has_only_its_own_gradient():
    class Router(nn.Linear):
        def forward(self, hidden):
            logits = super().forward(hidden.flatten(0, 1))
            self.penalty = logits.square().mean()
            return self.finish(logits.view(hidden.shape))

    class Routed(Tagger):
        def loss(self, batch):
            return super().loss(batch) + self.layers[0].penalty

    def figure(finish):
        torch.manual_seed(0)
        model, logger = Routed(), MemoryLogger()
        model.layers[0] = Router(8, 8)
        model.layers[0].finish = finish
        fit(model, token_batches([9]), kit.ActivationStatsLogger(modules=["layers.0"]), logger=logger)
        return logger.values("activation_grad_rms/layers.0")[0]

    assert figure(lambda view: view) == pytest.approx(figure(torch.clone))


def test_a_view_of_an_input_that_is_then_added_to_keeps_its_own_gradient():
    def figure(add):
        class Residual(Tagger):
            def forward(self, tokens):
                hidden = self.embed(tokens).tanh() * 1
                return self.head(add(hidden, 0.1 * self.flat(hidden).view_as(hidden)))

        model, logger = Residual(), MemoryLogger()
        model.flat = nn.Flatten()
        fit(model, token_batches([9]), kit.ActivationStatsLogger(modules=["flat"]), logger=logger)
        return logger.values("activation_grad_rms/flat")[0]

    assert figure(torch.Tensor.add_) == pytest.approx(figure(torch.add))


def test_a_view_that_a_module_only_hands_on_gets_its_whole_gradient():
    def figure(add):
        class Residual(Tagger):
            def forward(self, tokens):
                hidden = self.drop(self.project(self.embed(tokens)))
                return self.head(add(hidden, hidden.relu()))

        model, logger = Residual(), MemoryLogger()
        model.project, model.drop = model.layers[0], nn.Dropout(0.0)
        fit(model, token_batches([9]), kit.ActivationStatsLogger(modules=["drop"]), logger=logger)
        return logger.values("activation_grad_rms/drop")[0]

    assert figure(torch.Tensor.add_) == pytest.approx(figure(torch.add))


def test_a_view_under_a_function_transform_ends_no_run():
    class Inner(Tagger):
        def forward(self, tokens):
            return self.head(torch.func.grad(lambda hidden: self.layers[0](hidden).tanh().sum())(self.embed(tokens)))

    fit(watched := Inner(), token_batches([9]), kit.ActivationStatsLogger(modules=["layers.0"]), logger=MemoryLogger())
    fit(plain := Inner(), token_batches([9]))
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_pooled_output_beside_a_time_first_one_is_not_taken_for_shared():
    class TimeFirst(Regressor):
        def forward(self, x):
            return self.last(self.middle(self.first(x.expand(3, -1, -1)).mean(0)))

    logger = MemoryLogger()
    fit(TimeFirst(), regression(2), kit.ActivationStatsLogger(), kit.GradientAccumulation(2), logger=logger)
    assert logger.values("activation_grad_rms/middle")


def test_an_optimizer_that_steps_every_fifth_batch_gets_its_figures():
    class InTurns(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.often, self.seldom = False, nn.Linear(4, 2), nn.Linear(4, 2)

        def training_step(self, batch, batch_idx):
            for layer, optimizer in list(zip(self.children(), self.optimizers(), strict=True))[
                : 1 + batch_idx % 5 // 4
            ]:
                optimizer.zero_grad()
                self.manual_backward(layer(batch[0]).square().mean())
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), 0.1) for layer in self.children()]

    logger = MemoryLogger()
    fit(InTurns(), regression(30), kit.ActivationStatsLogger(10), logger=logger)
    assert list(logger.series("activation_grad_rms/often/opt0")) == [0, 10, 20]
    assert list(logger.series("activation_grad_rms/seldom/opt1")) == [4, 14, 24]


def test_the_default_has_a_tied_head_and_both_ends_of_a_deep_model():
    model = nn.ModuleDict({"embed": nn.Embedding(3, 2), "layers": nn.ModuleList(nn.Linear(2, 2) for _ in range(47))})
    model["head"] = nn.Linear(2, 3, bias=False)
    model.head.weight = model.embed.weight
    names = list(choose_modules(model, None, "modules"))
    assert (len(names), names[:2], names[-1]) == (48, ["embed", "layers.0"], "head")
