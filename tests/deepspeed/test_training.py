"""The pieces together under real DeepSpeed on two ranks. Each test is one launch, with a run for each setup."""

import math
import re
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

import lightning_gradkit as kit
from lightning_gradkit.__main__ import main
from tests import reference
from tests.callbacks.test_activations import Rectified, big_batch, logged
from tests.deepspeed.cpu import ZERO, CPUDeepSpeedStrategy, deepspeed, master_weights, under
from tests.helpers import (
    Given,
    MemoryLogger,
    Regressor,
    Tagger,
    adamw,
    assert_same_training,
    fit,
    in_windows,
    joined,
    pack_warnings,
    plain_torch,
    poisoned,
    read_events,
    regression,
    rows,
    scheduler_steps,
    sgd,
    token_batches,
    weights,
)
from tests.ranks import on_ranks
from tests.report.pages import Page
from tests.scripts import EXAMPLES, ROOT

pytestmark = pytest.mark.usefixtures("no_charts")

TOKENS = [token_batches(counts, rank, width=6) for rank, counts in enumerate([[9, 1, 22, 20, 2], [2, 17, 4, 0, 11]])]
SAMPLES = [regression(6, seed=rank) for rank in range(2)]


def in_each_setup(run, setups=ZERO, ranks=2):
    """Yields each result of `run(setup, rank)`, from every rank."""
    for results in on_ranks(ranks, lambda rank: {setup: run(setup, rank) for setup in setups}):
        for setup, result in results.items():
            print("checking", setup)
            yield result


def windows_of(data, size):
    """The batches of all ranks in each window."""
    parts = zip(*(in_windows(batches, size) for batches in data), strict=True)
    return [[batch for part in each for batch in part if batch is not None] for each in parts]


class InTurns(Regressor):
    """Every other batch skips a layer."""

    def loss(self, batch):
        x, y, is_deep = batch
        hidden = self.first(x).tanh()
        if is_deep.any():
            hidden = torch.where(is_deep.bool()[:, None], self.middle(hidden), hidden)
        return (self.last(hidden) - y).square().mean()


def test_a_layer_that_the_last_batch_of_a_window_skips():
    data = [[(x, y, torch.full((8,), 1.0 - index % 2)) for index, (x, y) in enumerate(own)] for own in SAMPLES]

    def run(setup, rank):
        fit(model := InTurns(), data[rank], kit.GradientAccumulation(2), **under(setup))
        return master_weights(model)

    for found in in_each_setup(run):
        assert_same_training(found, plain_torch(InTurns(), windows_of(data, 2)), InTurns())


class Awkward(Tagger):
    """Tied, frozen and one-value parameters, two groups, and a loss that is a module."""

    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight
        self.layers[0].bias.requires_grad_(False)
        self.bend = nn.PReLU()
        self.criterion = nn.CrossEntropyLoss()
        self.using(self.two_groups)

    def loss(self, batch):
        return self.criterion(self.bend(self(batch["tokens"])).flatten(0, 1), batch["labels"].flatten())

    @staticmethod
    def two_groups(parameters):
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        return torch.optim.SGD([{"params": trained[1::2]}, {"params": trained[::2], "lr": 0.2}], 0.5, momentum=0.9)


@pytest.mark.parametrize(
    "zero",
    [
        {},
        {"overlap_comm": False, "round_robin_gradients": True, "sub_group_size": 20},
        {"contiguous_gradients": False, "stage3_param_persistence_threshold": 0},
    ],
    ids=["default", "reordered", "scattered"],
)
def test_uneven_tokens_and_a_short_last_window_give_the_big_batch(zero):
    def run(setup, rank):
        model = Awkward()
        callbacks = kit.GradientAccumulation(3), kit.GradientNormClipping(0.5), kit.GradientGuard()
        trainer = fit(model, TOKENS[rank], *callbacks, max_epochs=2, **under(setup, zero=zero))
        return master_weights(model), trainer.global_step, trainer.strategy.model.global_steps

    wanted = plain_torch(Awkward(), 2 * windows_of(TOKENS, 3), 0.5, Awkward.two_groups)
    for learned, steps, deepspeed_steps in in_each_setup(run):
        assert_same_training(learned, wanted, Awkward())
        assert steps == deepspeed_steps == 4


def test_one_rank_and_windows_by_size():
    def run(setup, rank):
        model = Tagger()
        callbacks = kit.GradientAccumulation(tokens_per_step=20), kit.GradientNormClipping(0.2)
        fit(model, TOKENS[0], *callbacks, **under(setup, ranks=1))
        return master_weights(model)

    wanted = plain_torch(Tagger(), [TOKENS[0][:3], TOKENS[0][3:4], TOKENS[0][4:]], 0.2)
    for learned in in_each_setup(run, ranks=1):
        assert_same_training(learned, wanted, Tagger())


@pytest.mark.parametrize("overlap", [True, False])
def test_windows_that_end_without_a_batch_or_hold_none(overlap):
    data = [[a, None, None, None, b, c, d, None] for a, b, c, d, *_ in SAMPLES]

    def run(setup, rank):
        model = Regressor().using(sgd(momentum=0.9))
        with pack_warnings():
            callbacks = kit.GradientAccumulation(2), kit.GradientNormClipping(0.3)
            fit(model, data[rank], *callbacks, **under(setup, overlap_comm=overlap))
        return master_weights(model)

    wanted = plain_torch(Regressor(), filter(None, windows_of(data, 2)), 0.3, sgd(momentum=0.9))
    for learned in in_each_setup(run):
        assert_same_training(learned, wanted, Regressor())


@pytest.mark.parametrize("fault", ["nonfinite", "empty"])
def test_a_skipped_step_leaves_no_trace_on_any_rank(fault):
    data = [token_batches([5 + rank, 9, 3, 7, 8, 2 + rank], rank, width=6) for rank in range(2)]
    good = [window for index, window in enumerate(windows_of(data, 2)) if index != 1]

    class Faulty(Tagger):
        def training_step(self, batch, batch_idx):
            factor = math.inf if (fault, batch_idx, self.global_rank) == ("nonfinite", 2, 1) else 1
            count = 0 if fault == "empty" and batch_idx in (2, 3) else (batch["labels"] != -100).sum()
            return {"loss": self.loss(batch) * factor, "count": count}

    def run(setup, rank):
        model, batches = Faulty().using(adamw(eps=1e-3), scheduled=True), data[rank]
        with pack_warnings():
            trainer = fit(model, batches, kit.GradientAccumulation(2, "output"), kit.GradientGuard(), **under(setup))
        skipped = trainer.strategy.model.skipped_steps, trainer.callback_metrics[f"grad/skipped_{fault}"]
        return master_weights(model), scheduler_steps(trainer), skipped

    def scheduled(parameters):
        optimizer = adamw(eps=1e-3)(parameters)
        optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0].update(lr=0.009))
        return optimizer

    for learned, scheduler, skipped in in_each_setup(run):
        assert_same_training(learned, plain_torch(Tagger(), good, None, scheduled), Tagger())
        assert (scheduler, skipped) == (2, (1, 1))


def test_a_spike_is_dropped_though_deepspeed_sees_nothing_wrong():
    values = [[1 + index % 3 / 8] * 4 for index in range(66)]

    def run(setup, rank):
        model, batches = Given(4), rows(*values)
        batches[64] *= 1000 if rank else 1
        with pack_warnings():
            trainer = fit(model, batches, kit.GradientGuard(spike_sigmas=6), **under(setup))
        return master_weights(model), trainer.strategy.model.skipped_steps

    wanted = torch.tensor(values[64]) - torch.tensor(values).sum(dim=0)
    for learned, skipped in in_each_setup(run):
        assert (learned.tolist(), skipped) == (wanted.tolist(), 1)


def test_the_guard_names_a_bad_input_and_a_parameter_without_gradient():
    def run(setup, rank):
        model, batches = Regressor(), list(SAMPLES[rank][:3])
        model.spare = nn.Linear(3, 3, bias=False)
        if rank:
            batches[1] = poisoned(batches[1])
        with pack_warnings() as texts:
            fit(model, batches, kit.GradientGuard(), **under(setup))
        return rank, texts, master_weights(model)[:-9]

    wanted = plain_torch(Regressor(), windows_of(SAMPLES, 1)[:3:2])
    for rank, texts, learned in in_each_setup(run):
        assert_same_training(learned, wanted, Regressor())
        if not rank:
            assert "on rank 1" in texts[0]
            assert "had no gradient in 3 steps: spare.weight." in texts[1]


def test_overflows_move_the_loss_scale_as_without_the_pack():
    def run(setup, rank):
        results = []
        for callbacks in ([], [kit.GradientGuard(), kit.GradientValueClipping(1e3), kit.GradientAccumulation(1)]):
            model = Given(4)
            options = under(setup, "16-mixed", initial_scale_power=15, loss_scale_window=2)
            trainer = fit(model, rows(*[[0.5, 1, 3 + 4 * rank, 2]] * 8), *callbacks, **options)
            engine = trainer.strategy.model
            results.append((master_weights(model).tolist(), engine.optimizer.loss_scale, engine.skipped_steps))
        return results, trainer.callback_metrics["grad/skipped_overflow"]

    for (stock, ours), overflows in in_each_setup(run):
        assert ours == stock
        assert 0 < overflows == stock[2] < 8


def test_at_the_least_loss_scale_the_guard_stops_the_run_and_not_deepspeed():
    def run(setup, rank):
        options = under(setup, "16-mixed", initial_scale_power=1)
        with pack_warnings(), pytest.raises(RuntimeError) as error:
            fit(Given(4), rows(*[[math.nan] * 4] * 6), kit.GradientGuard(4), **options)
        return str(error.value)

    for message in in_each_setup(run):
        assert "GradientGuard stops the run" in message


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_watching_changes_nothing_and_says_that_stock_accumulation_divides_twice(precision):
    def run(setup, rank):
        results, logger = [], MemoryLogger()
        watchers = kit.GradientStatsLogger(), kit.GradientHistogramLogger(1), kit.GradientReport(print_summary=False)
        for callbacks in ([], watchers):
            model = Tagger().using(adamw(), scheduled=True)
            options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05, "max_epochs": 2, "logger": logger}
            with pack_warnings() as texts:
                fit(model, TOKENS[0][rank:][:3], *callbacks, **options, **under(setup, precision))
            results.append(master_weights(model))
        if not rank:
            page = Page(watchers[-1].path)
            assert page.after("Learning rate").startswith("first 0.01,")
            assert not {"In no optimizer", "Frozen"} & set(page.texts)
        return rank, results, texts, [row for _, row in logger.rows if "grad/norm" in row]

    first = reference.Training(Tagger(), 0.1)
    sum(first.model.loss(TOKENS[0][index]) / 4 for index in (0, 1, 1, 2)).backward()
    for rank, (stock, watched), texts, figures in in_each_setup(run):
        assert torch.equal(stock, watched)
        if not rank:
            assert ["1/2 of the mean gradient" in text for text in texts] == [True]
            norm = reference.total_norm(list(first.model.parameters()))
            assert figures[0]["grad/norm"] == pytest.approx(norm / 2, rel=1e-2)
            assert figures[0]["grad/norm_clipped"] == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize("limit", [0.0, 0.15])
def test_deepspeeds_own_norm_is_that_of_the_window_before_its_clipping(limit):
    def run(setup, rank):
        options = under(setup, config={"gradient_clipping": limit})
        with pack_warnings():
            trainer = fit(Tagger(), TOKENS[rank][:3], kit.GradientAccumulation(3, "tokens"), **options)
        return float(trainer.strategy.model.get_global_grad_norm())

    wanted = reference.Training(Tagger(), 1.0, [])
    wanted.step(joined(windows_of(TOKENS, 3)[0]))
    assert (norm := float(wanted.steps[0].applied.norm())) > limit
    for found in in_each_setup(run):
        assert found == pytest.approx(norm, rel=1e-4)


def test_deepspeeds_own_clipping_is_announced_and_goes_by_the_final_gradient():
    def run(setup, rank):
        model, options = Tagger().using(sgd(1.0)), under(setup, config={"gradient_clipping": 0.15})
        with pack_warnings() as texts:
            fit(model, TOKENS[rank], kit.GradientAccumulation(3, "tokens"), kit.GradientValueClipping(0.03), **options)
        return rank, master_weights(model), texts

    wanted = reference.Training(Tagger(), 1.0, [reference.by_value(0.03), reference.by_norm(0.15)])
    for window in windows_of(TOKENS, 3):
        wanted.step(joined(window))
        assert float(wanted.steps[-1].applied.norm()) == pytest.approx(0.15, rel=1e-4)
    for rank, learned, texts in in_each_setup(run):
        assert_same_training(learned, weights(wanted.model), Tagger())
        assert ["own `gradient_clipping` of 0.15" in text for text in texts] == ([] if rank else [True])


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_users_hook_runs_once_a_step_and_its_edit_is_clipped(precision):
    class Doubling(pl.Callback):
        calls = 0

        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            self.calls += 1
            deepspeed.utils.safe_set_full_grad(
                pl_module.weight, 2 * deepspeed.utils.safe_get_full_grad(pl_module.weight)
            )

    def run(setup, rank):
        model, hook = Given(4), Doubling()
        callbacks = kit.GradientAccumulation(2), kit.GradientValueClipping(5), hook
        fit(model, rows(*[[1, 2, 3, 2 * rank]] * 3), *callbacks, **under(setup, precision))
        return master_weights(model).tolist(), hook.calls

    for result in in_each_setup(run):
        assert result == ([-4, -8, -10, -4], 2)


def test_bf16_with_fp32_gradients():
    def run(setup, rank):
        model, options = Given(5), under(setup, "bf16-true", config={"data_types": {"grad_accum_dtype": "fp32"}})
        callbacks = kit.GradientAccumulation(2), kit.GradientValueClipping(3)
        fit(model, rows(*[[1, 2, 4, 2 * rank, 8]] * 3), *callbacks, **options)
        return master_weights(model).tolist()

    for learned in in_each_setup(run, list(ZERO)[1:]):
        assert learned == [-2, -4, -6, -2, -6]


def test_histograms_count_every_value_once():
    def run(setup, rank):
        logger = pl.loggers.TensorBoardLogger(setup, name="", version="")
        fit(Awkward(), TOKENS[rank][:2], kit.GradientHistogramLogger(1, {"all": "*"}), logger=logger, **under(setup))
        return setup

    parameters = list(Awkward().parameters())
    for setup in in_each_setup(run):
        for kind, counted in (("weights", parameters), ("gradients", [p for p in parameters if p.requires_grad])):
            sizes = [event.histogram_value.num for event in read_events(setup).Histograms(f"{kind}/all")]
            assert sizes == [sum(map(torch.numel, counted))] * 2


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("16-mixed", 1e-2)])
def test_activations_are_those_of_the_big_batch(precision, tolerance):
    def run(setup, rank):
        model = Rectified(in_place=False)
        return rank, logged(model, TOKENS[rank][:2], kit.GradientAccumulation(2), **under(setup, precision))

    for rank, figures in in_each_setup(run):
        assert rank or figures == pytest.approx(big_batch(windows_of(TOKENS, 2)[0]), rel=tolerance)


@pytest.mark.filterwarnings("ignore:When saving the DeepSpeed Stage 3 checkpoint")
def test_a_resumed_run_equals_an_unbroken_one():
    def train(setup, rank, epochs, ckpt_path=None):
        model, batches = Regressor().using(adamw(), scheduled=True), list(SAMPLES[rank][:5])
        batches[0] = poisoned(batches[0])
        clipping, report = kit.AutoClip(30, 8), kit.GradientReport(print_summary=False)
        callbacks = kit.GradientAccumulation(2), kit.GradientGuard(diagnose=False), clipping, report
        with pack_warnings():
            trainer = fit(model, batches, *callbacks, max_epochs=epochs, ckpt_path=ckpt_path, **under(setup))
        seen = int(clipping._states["0/"]["seen"])
        return trainer, (master_weights(model).tolist(), seen, int(trainer.callback_metrics["grad/skipped_steps"]))

    def run(setup, rank):
        train(setup, rank, 1)[0].save_checkpoint(setup)
        return train(setup, rank, 2, setup)[1], train(setup, rank, 2)[1]

    for resumed, unbroken in in_each_setup(run):
        assert resumed == unbroken
        assert resumed[1:] == (4, 2)
    main(["report", *ZERO, "-o", "page.html"])
    assert all(f"Regressor, {setup}" in Path("page.html").read_text() for setup in ZERO)


def test_nothing_is_left_behind():
    def run(setup, rank):
        model = Regressor()
        model.spare = nn.Linear(3, 3)
        trainer = fit(model, SAMPLES[rank][:2], kit.GradientAccumulation(2), **under(setup))
        engine = trainer.strategy.model
        owners = engine, engine.optimizer, trainer.precision_plugin, trainer.strategy
        hooks = [hook for p in model.parameters() for hook in (p._post_accumulate_grad_hooks or {}).values()]
        ours = [each for each in (*hooks, *(v for o in owners for v in vars(o).values())) if callable(each)]
        return [
            repr(each) for each in ours if "lightning_gradkit" in repr(each)
        ], engine._is_gradient_accumulation_boundary

    for left in in_each_setup(run):
        assert left == ([], None)


def test_the_overlay_is_the_manuals_and_trains_the_example(monkeypatch):
    overlay = EXAMPLES / "overlays" / "deepspeed.yaml"
    assert (
        re.search("```yml\n(.*?)```", (ROOT / "docs" / "deepspeed.md").read_text(), re.DOTALL)[1] in overlay.read_text()
    )
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    for name, method in vars(CPUDeepSpeedStrategy).items():
        if callable(method):
            monkeypatch.setattr(pl.strategies.DeepSpeedStrategy, name, method)
    from byte_lm import ByteLM, Text

    def run(rank):
        configs = [f"--config={path}" for path in (EXAMPLES / "config.yaml", overlay)]
        small = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=6", "--trainer.limit_val_batches=1"]
        cpu = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy.reduce_bucket_size=1000000"]
        trainer = LightningCLI(ByteLM, Text, args=["fit", *configs, *small, *cpu]).trainer
        return trainer.strategy.model.global_steps, trainer.strategy.model.skipped_steps, scheduler_steps(trainer)

    assert on_ranks(2, run) == [(2, 0, 2)] * 2
