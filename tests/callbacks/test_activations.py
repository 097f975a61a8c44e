import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_gradkit as kit
from tests.helpers import (
    MemoryLogger,
    Regressor,
    Tagger,
    fit,
    joined,
    pack_warnings,
    regression,
    sgd,
    short_at,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")

MODULES = ["embed", "layers.0", "layers.1", "head"]
KINDS = ["activation_rms", "activation_max", "activation_zero_fraction", "activation_grad_rms"]


class Rectified(Tagger):
    def __init__(self, checkpointing=None, in_place=True):
        super().__init__()
        self.layers[1] = nn.Sequential(self.layers[1], nn.ReLU())
        self.checkpointing, self.tanh = checkpointing, torch.tanh_ if in_place else torch.tanh

    def forward(self, tokens):
        hidden = self.tanh(self.layers[0](self.embed(tokens)))
        if self.checkpointing is None:
            return self.head(self.layers[1](hidden))
        return self.head(checkpoint(self.layers[1], hidden, use_reentrant=self.checkpointing))


def big_batch(batches):
    """The figures of one float64 pass over all the batches."""
    model, outputs = Rectified().double(), {}
    for name in MODULES:

        def keep(module, inputs, output, name=name):
            output.retain_grad()
            outputs[name] = output
            return output.clone()

        model.get_submodule(name).register_forward_hook(keep)
    model.loss(joined(batches)).backward()
    figures = {}
    for name, output in outputs.items():
        values = [output.square().mean().sqrt(), output.abs().max(), (output == 0).double().mean()]
        values.append(output.grad.square().mean().sqrt())
        figures.update({f"{kind}/{name}": value.item() for kind, value in zip(KINDS, values, strict=True)})
    return figures


def logged(model, batches, *callbacks, **options):
    logger = MemoryLogger()
    fit(model, batches, kit.ActivationStatsLogger(), *callbacks, logger=logger, **options)
    return {tag: logger.series(tag)[0] for tag in logger.tags if tag.startswith("activation")}


@pytest.mark.parametrize("checkpointing", [None, False, True])
@pytest.mark.parametrize("failure", [None, "forward", "backward"])
@pytest.mark.parametrize("window", [1, 3])
def test_the_figures_are_those_of_one_big_batch(window, failure, checkpointing):
    batches, model = token_batches([19, 24, 21], width=6), Rectified(checkpointing)
    short_at(model, {window - 1: failure}, fits=1)
    callbacks = [kit.OOMSplit(), *[kit.GradientAccumulation(window)] * (window > 1)]
    assert logged(model, batches, *callbacks) == pytest.approx(big_batch(batches[:window]), rel=1e-5)


@pytest.mark.parametrize("plugin", [lambda: stock_fp16(1024.0), lambda: kit.GradKitPrecision(init_scale=1024)])
def test_the_loss_scale_and_the_trainers_own_window_are_taken_out(plugin):
    batches = token_batches([9, 9], width=6)
    found = logged(Rectified(), batches, plugins=plugin(), accumulate_grad_batches=2)
    assert found == pytest.approx(big_batch(batches), rel=1e-2)


def test_a_dropped_batch_is_left_out():
    batches, model = token_batches([5, 19, 2], width=6), Rectified()
    short_at(model, {1: "forward"}, layer=model.head)
    found = logged(model, batches, kit.OOMSkip(), kit.GradientAccumulation(3))
    assert found == pytest.approx(big_batch(batches[::2]), rel=1e-5)


def test_manual_optimisation_with_accumulation():
    class Manual(Rectified):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    batches, model, logger = token_batches([5, 19, 2], width=6), Manual(), MemoryLogger()
    model.automatic_optimization = False
    fit(model, batches, kit.ActivationStatsLogger(), kit.GradientAccumulation(3), logger=logger)
    found = {tag: logger.values(tag)[0] for tag in logger.tags if tag.startswith("activation")}
    assert found == pytest.approx(big_batch(batches), rel=1e-5)


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_the_figures_span_ranks(kind):
    data = [token_batches([5, 19], 1, width=6), token_batches([11, 2], 2, width=6)]

    def run(rank):
        model = Rectified(in_place=kind == "ddp")  # FSDP itself loses track of an output that is changed in place
        return logged(model, data[rank], kit.GradientAccumulation(2), **parallel(kind, model))

    assert on_ranks(2, run)[0] == pytest.approx(big_batch(data[0] + data[1]), rel=1e-5)


def test_a_compiled_model_is_read_after_it_has_been_compiled_and_is_not_compiled_again():
    class Compiled(Rectified):
        def on_train_start(self):
            self.forward = torch.compile(self.forward, backend=lambda graph, _: graphs.append(graph) or graph)

    batches, graphs, logger = token_batches([5, 19, 2, 7], width=6), [], MemoryLogger()
    torch.compiler.reset()
    fit(Compiled().using(sgd(0.0)), batches, kit.ActivationStatsLogger(2), logger=logger)
    wanted = big_batch(batches[2:3])
    assert {tag: logger.series(tag)[2] for tag in wanted} == pytest.approx(wanted, rel=1e-5)
    assert len(graphs) == 1


def test_it_changes_nothing_and_holds_no_hook_between_its_steps():
    class Counting(Regressor):
        def training_step(self, batch):
            hooked.append(any(module._forward_hooks for module in self.modules()))
            return self.loss(batch)

        def on_train_batch_end(self, *_):
            assert not any(module._forward_hooks for module in self.modules())

    hooked, model, stock, logger = [], Counting(norm=True), Regressor(norm=True), MemoryLogger()
    fit(model, regression(7), kit.ActivationStatsLogger(3), logger=logger)
    fit(stock, regression(7))
    assert hooked == [True, False, False, True, False, False, True]
    assert list(logger.series("activation_rms/first")) == [0, 3, 6]
    assert torch.equal(weights(model), weights(stock))


@pytest.mark.parametrize(
    ("modules", "wanted"),
    [
        ("layers.*", {"layers.0", "layers.1"}),
        (["layers", "head"], {"layers.0", "layers.1", "head"}),
        ("1.1", {"layers.1.1"}),
        ({"body": ["embed", "layers.0"]}, {"body"}),
    ],
)
def test_modules_are_chosen_by_pattern(modules, wanted):
    logger = MemoryLogger()
    fit(Rectified(), token_batches([5]), kit.ActivationStatsLogger(modules=modules), logger=logger)
    assert {tag.partition("/")[2] for tag in logger.tags if tag.startswith("activation")} == wanted


def test_a_pattern_that_matches_nothing_is_named():
    with pytest.raises(ValueError, match="'haed' in `modules` matches no module. Did you mean 'head'"):
        fit(Rectified(), token_batches([5]), kit.ActivationStatsLogger(modules="haed"))


def test_a_frozen_module_has_no_gradient_figure_and_nan_shows_as_inf():
    model = Rectified()
    model.embed.requires_grad_(False)
    model.head.bias.data[0] = math.nan
    found = logged(model, token_batches([5]))
    assert "activation_grad_rms/embed" not in found
    assert math.isfinite(found["activation_rms/embed"])
    assert found["activation_rms/head"] == found["activation_max/head"] == math.inf


def test_a_module_that_is_replaced_in_mid_run_is_followed():
    class Replacing(Regressor):
        def on_train_epoch_end(self):
            self.last = nn.Linear(self.last.in_features, 2)
            nn.init.zeros_(self.last.weight), nn.init.constant_(self.last.bias, 7)
            self.trainer.strategy.setup_optimizers(self.trainer)

    logger = MemoryLogger()
    fit(Replacing(), regression(2), kit.ActivationStatsLogger(1), logger=logger, max_epochs=2)
    assert logger.series("activation_rms/last")[2] == pytest.approx(7)


def test_a_module_whose_parent_is_compiled_in_mid_run_is_followed():
    class Compiling(Regressor):
        def on_train_epoch_start(self):
            if self.current_epoch:
                self.last = torch.compile(self.last, backend="eager")

    model, logger = Compiling(), MemoryLogger()
    model.last = nn.Sequential(model.last)
    fit(model, regression(2), kit.ActivationStatsLogger(1, "last.0"), logger=logger, max_epochs=2)
    assert list(logger.series("activation_rms/last.0")) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_resumed_run_keeps_to_the_schedule(tmp_path):
    saving, logger = ModelCheckpoint(tmp_path, every_n_train_steps=3), MemoryLogger()
    fit(Regressor(), regression(3), saving, enable_checkpointing=True)
    options = {"ckpt_path": saving.best_model_path, "logger": logger, "max_epochs": 2}
    fit(Regressor(), regression(3), kit.ActivationStatsLogger(2), **options)
    assert list(logger.series("activation_rms/last")) == [4]


@pytest.mark.parametrize(("modules", "backward"), [(None, "own"), (["first", "last"], "Lightning's"), (None, None)])
def test_modules_that_are_never_read_are_named_once(modules, backward):
    class Bypassing(Regressor):
        def training_step(self, batch):
            loss = self.last(self.middle(self.first.forward(batch[0]))).sum()
            loss.backward() if backward == "own" else self.manual_backward(loss)
            self.optimizers().step()

    model = Bypassing().using(sgd(0.0))
    model.automatic_optimization = False
    with pack_warnings() as texts:
        fit(model, regression(8), kit.ActivationStatsLogger(1, modules), logger=MemoryLogger())
    wanted = {"own": ["first, middle, last"], "Lightning's": ["first"], None: []}[backward]
    assert [text.partition("from ")[2].partition(". ")[0] for text in texts] == wanted


@pytest.mark.parametrize("gives_logits", [False, True])
def test_a_loss_is_no_activation(gives_logits):
    class Head(nn.Linear):
        def forward(self, hidden):
            logits = super().forward(hidden)
            return logits.square().mean(), logits if gives_logits else None

    class WithHead(Regressor):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.head = Head(2, 3)

        def loss(self, batch):
            return self.head(self(batch[0]))[0]

    whole, model = logged(WithHead(), regression(1)), WithHead()
    short_at(model, {0: "forward"}, fits=2)
    assert logged(model, regression(1), kit.OOMSplit()) == pytest.approx(whole, rel=1e-5)
    assert ("activation_rms/head" in whole) == gives_logits
