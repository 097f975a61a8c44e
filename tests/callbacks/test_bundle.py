import math
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

import lightning_gradkit as kit
from tests.helpers import (
    Given,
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
    rows,
    scheduler_steps,
    short_at,
    weights,
)
from tests.ranks import on_ranks, parallel


@pytest.mark.parametrize(
    "options", [{}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}, {"precision": "bf16-mixed"}]
)
def test_a_healthy_run_has_the_weights_of_stock(options):
    model, stock = (Regressor(norm=True).using(adamw(), scheduled=True) for _ in range(2))
    fit(model, regression(7), kit.GradKit(), logger=MemoryLogger(), max_epochs=2, **options)
    fit(stock, regression(7), max_epochs=2, **options)
    assert torch.equal(weights(model), weights(stock))


@pytest.mark.parametrize("place", [2, 3])
@pytest.mark.parametrize(("gap", "window"), [("returns -1", 1), ("returns -1", 2), ("the loader gives None", 1)])
@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
def test_a_batch_that_is_never_run_moves_the_scheduler_as_in_stock(gap, place, window):
    def run(*callbacks):
        model, batches = Regressor().using(scheduled=True), regression(6)
        if "None" in gap:
            batches[place] = None
        else:
            model.on_train_batch_start = lambda _, index: -1 if index == place else None
        trainer = fit(model, batches, *callbacks, max_epochs=2, accumulate_grad_batches=window, logger=MemoryLogger())
        return weights(model).tolist(), scheduler_steps(trainer), trainer.global_step

    assert run(kit.GradKit()) == run()


def test_a_line_search_gets_the_loss_of_stock_in_a_short_window():
    model, stock = (Regressor().using(partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")) for _ in range(2))
    fit(model, regression(1), kit.GradKit(), logger=MemoryLogger(), accumulate_grad_batches=4)
    fit(stock, regression(1), accumulate_grad_batches=4)
    assert torch.equal(weights(model), weights(stock))


def test_it_logs_guards_splits_and_reports(capsys):
    batches, model, logger = regression(4), Regressor(), MemoryLogger()
    short_at(model, {2: "backward"}, fits=4)
    with pack_warnings() as texts:
        fit(model, [batches[0], poisoned(batches[1]), *batches[2:]], kit.GradKit(), logger=logger)
    assert_same_training(
        weights(model), plain_torch(Regressor(), in_windows([batches[0], *batches[2:]], 1)), Regressor()
    )
    assert len(texts) == 2
    assert {"gradients/first/max", "grad/norm", "grad/split_batches"} <= logger.tags
    assert "batch[0] holds NaN" in Path("gradient_report.html").read_text(encoding="utf-8")
    assert "Steps skipped" in capsys.readouterr().out


def test_a_listed_piece_takes_the_place_of_its_own():
    model, logger = Regressor(), MemoryLogger()
    short_at(model, {1: "forward"}, fits=4)
    listed = kit.GradientHistogramLogger(1, groups="last"), kit.OOMSkip(), kit.GradientGuard(max_consecutive=1)
    with pack_warnings(), pytest.raises(RuntimeError, match="max_consecutive=1"):
        fit(model, [*regression(2), poisoned(regression(1)[0])], *listed, kit.GradKit(), logger=logger)
    assert {tag.split("/")[1] for tag in logger.tags if tag.startswith("gradients/")} == {"last"}
    assert logger.values("grad/dropped_batches")[-1] == 1


def test_what_cannot_work_is_left_out_with_one_warning():
    def run(rank):
        model, stock = Regressor(), Regressor()
        with pack_warnings() as texts:
            fit(model, regression(3), kit.GradKit(), logger=MemoryLogger(), **parallel("ddp", static_graph=True))
        fit(stock, regression(3), **parallel("ddp", static_graph=True))
        return texts, torch.equal(weights(model), weights(stock))

    ((text,), same), other = on_ranks(2, run)
    assert "leaves out OOMSplit" in text
    assert "static_graph" in text
    assert (same, other) == (True, ([], True))


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_without_a_second_gloo_group_it_leaves_out_splitting_in_training_and_validation(kind):
    class Validating(Regressor):
        def on_fit_start(self):
            os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"

        def validation_step(self, batch):
            return self.loss(batch)

    def run(rank):
        model, options = Validating(), {"val": loader(regression(1)), "num_sanity_val_steps": 1}
        with pack_warnings() as texts:
            fit(model, regression(3), kit.GradKit(), logger=MemoryLogger(), **options, **parallel(kind, model))
        return texts, weights(model)

    ((text,), trained), (others, _) = on_ranks(2, run)
    assert "leaves out OOMSplit" in text
    assert "GLOO_SOCKET_IFNAME" in text
    assert others == []
    assert_same_training(trained, plain_torch(Regressor(), in_windows(regression(3), 1)), Regressor())


def test_it_stays_out_of_a_strategy_that_suits_no_piece_and_needs_no_logger():
    model = Given()
    with pack_warnings() as texts:
        fit(model, rows(1), kit.GradKit(), strategy=type("XLAStrategy", (SingleDeviceStrategy,), {})())
        fit(model, rows(2), kit.GradKit())
    assert [text.count("Logger") for text in texts] == [2, 2]
    assert ["GradientGuard" in text for text in texts] == [True, False]
    assert model.weight.item() == -3


def test_its_state_survives_a_resume_and_a_new_run_starts_afresh(capsys):
    def run(epochs, checkpoint=None):
        with pack_warnings():
            options = {"logger": MemoryLogger(), "max_epochs": epochs, "ckpt_path": checkpoint}
            fit(Given(), rows(1, math.nan, 3), bundle, **options).save_checkpoint("a.ckpt")
        saved = torch.load("a.ckpt", weights_only=True)
        totals = saved["callbacks"]["GradKit"]["GradientReport"]["histories"][""]["totals"]
        return totals.tolist(), saved["lightning_gradkit"]["counts"]

    bundle = kit.GradKit()
    whole = run(2)
    assert len(run(1)[0]) == 3
    assert run(2, "a.ckpt") == whole


def test_a_subclass_that_leaves_out_super_still_has_its_pieces():
    class Mine(kit.GradKit):
        def setup(self, trainer, pl_module, stage):
            self.stage = stage

    def run(callback):
        """A second run with the same callback starts afresh."""
        for _ in range(2):
            with pack_warnings():
                fit(Regressor(), regression(3), callback, logger=MemoryLogger())
        return callback.state_dict()["GradientReport"]["histories"][""]["totals"][:, 0].sum()

    assert run(Mine()) == run(kit.GradKit()) == 3
