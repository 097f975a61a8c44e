"""Ways in which people write LightningModules, each with the whole pack on, against a plain torch loop."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_gradkit as kit
from tests.callbacks.test_accumulation import Stream
from tests.helpers import (
    VOCABULARY,
    Given,
    MemoryLogger,
    Module,
    Regressor,
    Tagger,
    assert_same_training,
    fit,
    in_windows,
    joined,
    plain_torch,
    regression,
    rows,
    scheduler_steps,
    sgd,
    short_at,
    token_batches,
    weights,
)

LIMIT = 0.3


def train(model, batches, window=1, weight_by="samples", **options):
    callbacks = [
        kit.GradientHistogramLogger(2),
        kit.GradientStatsLogger(),
        kit.GradientReport(print_summary=False),
        kit.GradientGuard(missing_gradients="ignore"),
        kit.GradientNormClipping(LIMIT),
        kit.OOMSplit(),
        *([kit.GradientAccumulation(window, weight_by, shift_labels=True)] if window else []),
    ]
    options.setdefault("plugins", kit.GradKitPrecision("32-true"))
    return fit(model, batches, *callbacks, logger=MemoryLogger(), **options)


@pytest.fixture(autouse=True)
def _no_charts(monkeypatch):
    monkeypatch.setattr("lightning_gradkit.report.page._chart", lambda history: "")


def clip_and_step(optimizer):
    nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], LIMIT)
    optimizer.step()


def check_automatic(model, window=2, count=8):
    """`model.before(optimizer, step)` and `model.edit()` stand for the hooks that a plain loop does not have."""
    batches, plain, start = regression(count), copy.deepcopy(model), copy.deepcopy(model)
    train(model, batches, window)
    optimizer = plain.configure_optimizers()
    for step, batch in enumerate(in_windows(batches, window)):
        plain.before(optimizer, step)
        optimizer.zero_grad()
        plain.loss([part.float() for part in joined(batch)]).backward()
        plain.edit()
        clip_and_step(optimizer)
    assert_same_training(weights(model), weights(plain), start, 1e-4)
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))


class Hooked(Regressor):
    def before(self, optimizer, step):
        pass

    def edit(self):
        pass

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx % 2 == 0:
            self.before(self.trainer.optimizers[0], self.global_step)

    def on_before_optimizer_step(self, optimizer):
        self.edit()


class FreezesAndThaws(Hooked):
    def before(self, optimizer, step):
        self.first.requires_grad_(step in (1, 3))


class AddsAGroup(Hooked):
    def configure_optimizers(self):
        self.first.requires_grad_(False)
        return sgd(momentum=0.9)([*self.middle.parameters(), *self.last.parameters()])

    def before(self, optimizer, step):
        if step == 2:
            optimizer.add_param_group({"params": self.first.requires_grad_().parameters(), "lr": 0.5})


class GrowsALayer(Hooked):
    def before(self, optimizer, step):
        if step == 1:
            self.norm = nn.LayerNorm(8)
            optimizer.add_param_group({"params": self.norm.parameters()})


class FrozenStatistics(Hooked):
    def __init__(self):
        super().__init__(norm=True)

    def before(self, optimizer, step):
        self.norm.eval()


class Reinitialises(Hooked):
    def before(self, optimizer, step):
        if step == 2:
            nn.init.constant_(self.last.weight, 0.1)


class EditsItsGradient(Hooked):
    def edit(self):
        self.first.weight.grad.mul_(3).add_(0.01)
        self.last.bias.grad = None


class Checkpointed(Hooked):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return self.last(checkpoint(self.middle, self.first(x), use_reentrant=self.reentrant))


@pytest.mark.parametrize(
    "make",
    [
        FreezesAndThaws,
        AddsAGroup,
        FrozenStatistics,
        Reinitialises,
        EditsItsGradient,
        lambda: Checkpointed(True),
        lambda: Checkpointed(False),
    ],
)
def test_automatic_patterns(make):
    check_automatic(make())


def test_a_layer_that_is_added_in_mid_run():
    model, plain = GrowsALayer(), GrowsALayer()
    logger = train(model, regression(8), 2).logger
    fit(plain, regression(8), accumulate_grad_batches=2, gradient_clip_val=LIMIT)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert list(logger.series("grad_norm/norm")) == [1, 2, 3]


def test_lazy_modules():
    def run(trainer):
        torch.manual_seed(0)
        model = Regressor()
        model.first, model.norm = nn.LazyLinear(8), nn.LazyBatchNorm1d()
        trainer(model)
        return model.state_dict()

    ours = run(lambda model: train(model, regression(3)))
    torch.testing.assert_close(ours, run(lambda model: fit(model, regression(3), gradient_clip_val=LIMIT)))


class TwoRates(Regressor):
    def configure_optimizers(self):
        return [sgd(0.3)(self.first.parameters()), sgd(0.05)([*self.middle.parameters(), *self.last.parameters()])]

    def play(self, batch, optimizers, backward, step):
        self.zero_grad()
        backward(self.loss(batch))
        for optimizer in optimizers:
            step(optimizer)


class Adversarial(Regressor):
    def configure_optimizers(self):
        return [sgd()(self.parameters())]

    def play(self, batch, optimizers, backward, step):
        x, y = batch
        noise = torch.zeros_like(x, requires_grad=True)
        for _ in range(3):
            optimizers[0].zero_grad()
            backward(self.loss((x + noise, y)))
            step(optimizers[0])
            noise = (noise + 0.1 * noise.grad / noise.grad.norm()).detach().requires_grad_()


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("16-mixed", 5e-3)])
@pytest.mark.parametrize("kind", [TwoRates, Adversarial])
def test_manual_patterns(kind, precision, tolerance):
    class Manual(kind):
        def training_step(self, batch):
            self.play(batch, self.trainer.strategy._lightning_optimizers, self.manual_backward, lambda o: o.step())

    model, plain, batches = Manual(), kind(), regression(4)
    model.automatic_optimization = False
    train(model, batches, window=None, plugins=kit.GradKitPrecision(precision, 4, growth_interval=1))
    optimizers = plain.configure_optimizers()
    for batch in batches:
        plain.play(batch, optimizers, torch.Tensor.backward, clip_and_step)
    assert_same_training(weights(model), weights(plain), kind(), tolerance)


class SharpnessAware(torch.optim.SGD):
    """Takes its gradient at a point uphill, so it calls the closure twice."""

    def step(self, closure):
        closure()
        parameters = self.param_groups[0]["params"]
        climbs = [0.1 * parameter.grad for parameter in parameters]
        torch._foreach_add_([p.data for p in parameters], climbs)
        closure()
        torch._foreach_sub_([p.data for p in parameters], climbs)
        super().step()


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.LBFGS(p, 1, 4),  # at a small rate, it turns one rounding into 1e-8
        lambda p: torch.optim.LBFGS(p, 1, 3, line_search_fn="strong_wolfe"),
        lambda p: SharpnessAware(p, 0.1),
    ],
)
def test_optimizers_that_call_the_closure_again(make):
    model, plain, batches = Regressor().using(make), Regressor().double(), regression(3, dtype=torch.float64)
    trainer = train(model, batches, plugins=None, precision=64)
    optimizer = make(plain.parameters())
    for batch in batches:

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := plain.loss(batch)).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), LIMIT)
            return loss

        optimizer.step(closure)
    assert_same_training(weights(model), weights(plain), Regressor(), 1e-9)
    assert list(trainer.logger.series("grad/norm")) == [0, 1, 2]
    with pytest.raises((ValueError, RuntimeError), match="several times a step"):
        train(Regressor().using(make), regression(4), window=2)


@pytest.mark.parametrize("automatic", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_module_without_an_optimizer(automatic, precision):
    class ByHand(Given):
        def configure_optimizers(self):
            return None

        def training_step(self, batch):
            self.weight.data -= batch[0]
            return self.loss(batch)

    model = ByHand()
    model.automatic_optimization = automatic
    train(model, rows(1, 2), plugins=kit.GradKitPrecision(precision))
    assert model.weight.item() == -3


@pytest.mark.filterwarnings("ignore:.*configure_optimizers. returned .None")
@pytest.mark.filterwarnings("ignore:The loss does not show what it averages over")
@pytest.mark.parametrize("weight_by", ["auto", "samples"])
def test_a_module_that_only_collects_features_is_not_stopped_and_keeps_its_logs(weight_by):
    """As anomalib's Padim and PatchCore do."""

    class MemoryBank(Given):
        def configure_optimizers(self):
            return None

        def training_step(self, batch):
            self.log("feature", batch.mean(), on_step=False, on_epoch=True)
            return torch.tensor(0.0, requires_grad=True)

    accumulation = kit.GradientAccumulation(2, weight_by, max_consecutive=2)
    trainer = fit(MemoryBank(), rows(*range(9)), accumulation, kit.GradientGuard(), kit.OOMSplit())
    assert trainer.callback_metrics["feature"] == 4


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("per_step", [1, 2])
def test_steps_that_fetch_their_own_batches(per_step, sized):
    class Fetching(Regressor):
        def training_step(self, dataloader_iter):
            batch = [part.float() for part in joined([next(dataloader_iter)[0] for _ in range(per_step)])]
            return {"loss": self.loss(batch), "count": len(batch[0])}

    model, batches = Fetching().using(scheduled=False), regression(0, [3, 5, 8, 2, 7, 4, 6, 1, 9, 2])
    train(model, batches if sized else DataLoader(Stream(batches), batch_size=None), 3, "output")
    assert_same_training(
        weights(model), plain_torch(Regressor(), in_windows(batches, 3 * per_step), LIMIT), Regressor()
    )
    with pytest.raises(ValueError, match="no batch to count beforehand.*'output'"):
        train(Fetching(), batches, 3, "samples")


@pytest.mark.parametrize("window", [None, 3])
def test_a_loader_that_yields_none(window):
    batches, model = regression(5), Regressor().using(scheduled=True)
    mixed = [None, batches[0], batches[1], batches[2], batches[3], None, batches[4], None]
    trainer = train(model, mixed, window)
    windows = [batches[:2], batches[2:4], batches[4:]] if window else in_windows(batches, 1)
    wanted = Regressor().using(scheduled=True)
    fit(wanted, [tuple(part.float() for part in joined(each)) for each in windows], gradient_clip_val=LIMIT)
    assert_same_training(weights(model), weights(wanted), Regressor())
    assert scheduler_steps(trainer) == len(windows)


def test_an_epoch_that_the_module_ends_early():
    class Impatient(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 4 else None

    batches, model = regression(9), Impatient()
    train(model, batches, 3, max_epochs=2)
    assert_same_training(weights(model), plain_torch(Regressor(), [batches[:3], batches[3:4]] * 2, LIMIT), Regressor())


@pytest.mark.integration
@pytest.mark.parametrize("whole", [False, True])
def test_torch_compile(whole):
    class Logging(Tagger):
        def training_step(self, batch):
            loss = self.loss(batch)
            if not whole:  # Dynamo can't trace `self.log`, with or without the pack
                self.log("loss", loss)
            return loss

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model, batches = Logging(), token_batches([5, 9, 2, 14, 7, 3, 8, 4])
    if not whole:
        model.layers[0] = torch.compile(model.layers[0], backend=backend)
    callbacks = kit.GradientStatsLogger(), kit.GradientGuard(), kit.OOMSplit(), kit.GradientAccumulation(2, "tokens")
    trainer = fit(torch.compile(model, backend=backend) if whole else model, batches, *callbacks, logger=MemoryLogger())
    assert_same_training(weights(model), plain_torch(Tagger(), in_windows(batches, 2)), Tagger())
    assert "grad_norm/layers.0" in trainer.logger.tags
    assert 1 <= len(graphs) <= 3


@pytest.mark.integration
def test_a_hugging_face_causal_model():
    from transformers import BatchEncoding, LlamaConfig, LlamaForCausalLM

    class Causal(Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
            self.lm = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes))

        def loss(self, batch):
            return self.lm(**batch).loss

    batches = [{"input_ids": b["tokens"], "labels": b["labels"]} for b in token_batches([6, 25, 11, 30], width=9)]
    model = Causal()
    start = copy.deepcopy(model)
    short_at(model, {1: "backward"}, layer=model.lm.model.layers[0].mlp, fits=2)
    with pytest.warns(kit.GradKitWarning, match="ran in 2 chunks"):
        trainer = train(model, [BatchEncoding(batch) for batch in batches], 2, "tokens")
    assert_same_training(weights(model), plain_torch(start, in_windows(batches, 2), LIMIT), start, 1e-4)
    assert {"grad_norm/lm.model.embed_tokens", "grad_norm/lm.model.layers.1"} <= trainer.logger.tags
