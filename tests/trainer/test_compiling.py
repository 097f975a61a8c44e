"""Models that use operators which compile themselves, `torch.func`, or a compiled optimizer."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention

import lightning_gradkit as kit
from tests.helpers import (
    MemoryLogger,
    Regressor,
    adamw,
    assert_same_training,
    fit,
    in_windows,
    loader,
    pack_warnings,
    plain_torch,
    poisoned,
    regression,
    short_at,
    weights,
)

pytestmark = [
    pytest.mark.integration,
    pytest.mark.usefixtures("no_charts"),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated"),
]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Branch(nn.Module):
    def forward(self, hidden):
        return torch.cond(hidden.isfinite().all(), lambda x: x.sin(), lambda x: x.cos(), (hidden,))


class Flex(nn.Module):
    def forward(self, hidden):
        heads = hidden.detach().view(-1, 1, 2, 4)  # a CPU has no backward pass for it
        return hidden + flex_attention(heads, heads, heads).flatten(1)


class With(Regressor):
    def __init__(self, layer):
        super().__init__()
        self.middle = nn.Sequential(self.middle, layer())

    def validation_step(self, batch):
        self.log("loss", self.loss(batch))


@pytest.mark.parametrize("layer", [Branch, Flex])
def test_the_check_of_a_split_leaves_such_an_operator_working(layer):
    batches, model = regression(3), With(layer)
    short_at(model, {1: "forward", 2: "forward"}, fits=4)
    with pack_warnings() as said:
        ours = fit(
            model, batches, kit.OOMSplit(), kit.ActivationStatsLogger(2), val=loader(batches), logger=MemoryLogger()
        )
    stock = fit(wanted := With(layer), batches, val=loader(batches))
    assert all("ran in 2 chunks" in text for text in said), said
    assert_same_training(weights(model), weights(wanted), Regressor())
    assert ours.callback_metrics["loss"].item() == pytest.approx(stock.callback_metrics["loss"].item())


@pytest.mark.parametrize("layer", [Branch, Flex])
def test_so_does_that_of_chunked_forward_and_the_guards_search(layer):
    batches, model, wanted = regression(2), With(layer), With(layer)
    x, y = batches[1]
    bad = torch.cat([x, poisoned((x[:1], y[:1]))[0]]), torch.cat([y, y[:1]])
    with pack_warnings() as said:
        fit(model, [batches[0], bad], kit.ChunkedForward("middle", 2), kit.GradientGuard(drop_bad_samples=True))
    fit(wanted, batches)
    assert all("dropped 1 bad sample" in text for text in said), said
    assert_same_training(weights(model), weights(wanted), Regressor())


def test_a_compiled_optimizer_does_not_compile_the_engine():
    def compiled(parameters):
        optimizer = adamw()(parameters)
        optimizer.step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
        return optimizer

    graphs, model, logger = [], Regressor().using(compiled), MemoryLogger()
    short_at(model, {1: "forward"}, fits=4)
    with pack_warnings() as said:
        fit(model, regression(3), kit.OOMSplit(), kit.GradientStatsLogger(1), kit.GradientGuard(), logger=logger)
    fit(wanted := Regressor().using(adamw()), regression(3))
    assert len(said) == 1
    assert len(logger.values("grad/norm")) == 3
    assert any("adam.py" in text for text in sources(graphs))
    assert [text for text in sources(graphs) if "lightning_gradkit" in text] == []
    assert_same_training(weights(model), weights(wanted), Regressor(), 1e-4)


@pytest.mark.parametrize("has_closure", [False, True])
def test_nor_does_a_compiled_manual_step_whose_model_stays_compiled(has_closure):
    class Manual(Regressor):
        def training_step(self, batch):
            def closure():
                self.optimizers().zero_grad()
                self.manual_backward(self.loss(batch))

            if not has_closure:
                closure()
            self.optimizers().step(closure if has_closure else None)

    graphs, model = [], Manual()
    model.automatic_optimization = False
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    fit(compiled, regression(4), kit.GradientAccumulation(2), kit.GradientGuard(), kit.GradientNormClipping(0.3))
    assert any("tanh" in graph.code for graph in graphs)
    assert [text for text in sources(graphs) if "lightning_gradkit" in text] == []
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(regression(4), 2), 0.3), Regressor())


def sources(graphs):
    """The innermost frame of each operation."""
    return {(node.meta.get("stack_trace") or "").rpartition("File ")[2] for each in graphs for node in each.graph.nodes}


def cached(layer, x):
    with nn.utils.parametrize.cached():
        return layer(x)


def dual(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


CALLS = {
    "vmap": lambda layer, x: torch.vmap(layer)(x.view(2, 4, -1)).flatten(0, 1),
    "grad": lambda layer, x: torch.func.grad(lambda x: layer(x).square().sum())(x),
    "jvp": lambda layer, x: torch.func.jvp(layer, (x,), (torch.ones_like(x),))[1],
    "dual": dual,
    "cached": cached,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_backward_could_not_repeat_gets_the_whole_batch(name):
    class Transformed(Regressor):
        def __init__(self):
            super().__init__()
            nn.utils.parametrize.register_parametrization(self.middle, "weight", nn.Tanh())

        def forward(self, x):
            return self.last(CALLS[name](self.middle, self.first(x)))

    with pytest.warns(kit.GradKitWarning, match="on the whole batch while it is called"):
        fit(model := Transformed(), regression(2), kit.ChunkedForward("middle", 2))
    fit(wanted := Transformed(), regression(2))
    assert torch.equal(weights(model), weights(wanted))
