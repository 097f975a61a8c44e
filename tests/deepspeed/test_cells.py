"""Every cell of the tables in docs/deepspeed.md, against plain torch in float64 on one big batch."""

import contextlib
import io

import pytest
import torch
from lightning.pytorch.plugins import Precision

import lightning_gradkit as kit
from lightning_gradkit.trainer.piece import Piece
from tests import reference
from tests.deepspeed.cpu import ZERO, master_weights, under
from tests.helpers import MemoryLogger, Tagger, fit, pack_warnings, sgd, weights
from tests.ranks import on_ranks
from tests.tables import tables
from tests.test_support import BF16, FEATURES, FP16, LR, Column, Feature, check, even_batches, one_batch_without_labels

PRECISIONS = {"32-true": (torch.float32, 1e-5), "bf16-mixed": (torch.bfloat16, BF16), "16-mixed": (torch.float16, FP16)}
ROWS = {row.pop("Piece"): row for row in next(tables("deepspeed.md"))}


class Halving(kit.GradientClipping):
    def clip(self, gradients, state):
        for shard in gradients.parameters:
            shard.grad = shard.grad / 2


WORKING = {
    **FEATURES,
    "`GradientClipping`, your own rule": Feature(Halving, lambda: [reference.multiply(0.5)]),
    "`GradKit`, which leaves out `OOMSplit`": Feature(
        kit.GradKit, data=one_batch_without_labels, printed={r"Steps applied +(\d+)": len}
    ),
    # test_training.py checks its figures.
    "`ActivationStatsLogger`": Feature(lambda: kit.ActivationStatsLogger(1)),
}
REFUSED = {
    "`FinalGradientHook`": lambda: kit.FinalGradientHook(print),
    "`AdaptiveGradientClipping`": kit.AdaptiveGradientClipping,
    "`GradientGuard` with `drop_bad_samples`": lambda: kit.GradientGuard(drop_bad_samples=True),
    "`GradientNoiseScale`": kit.GradientNoiseScale,
    "`ChunkedForward`": lambda: kit.ChunkedForward("head", 2),
    "`DivergenceRollback`": kit.DivergenceRollback,
    "`OOMSkip`": kit.OOMSkip,
    "`OOMSplit`": kit.OOMSplit,
    "`GradKitPrecision`": kit.GradKitPrecision,
}


def rows_that_say(cell, setup):
    return [name for name, row in ROWS.items() if row[setup] == cell]


def train(feature, setup, precision, rank):
    model, logger = Tagger().using(sgd(LR)), MemoryLogger()
    with contextlib.redirect_stdout(io.StringIO()) as output, pack_warnings():
        fit(model, feature.data(rank, rank == 1), feature.make(), logger=logger, **under(setup, precision))
    # DeepSpeed makes its masters from the half weights, and that first rounding is no part of what is learned.
    rounding = weights(Tagger().to(PRECISIONS[precision][0])) - weights(Tagger())
    return master_weights(model) - rounding, logger, output.getvalue()


def refusal(piece, setup):
    model, options = Tagger(), under(setup)
    callbacks, plugins = ([], piece) if isinstance(piece, Precision) else ([piece], options["plugins"])
    with pytest.raises(ValueError, match="under DeepSpeed|under CPUDeepSpeed") as error:
        fit(model, even_batches(0, False), *callbacks, **{**options, "plugins": plugins})
    assert model.global_step == 0
    return str(error.value)


@pytest.mark.usefixtures("no_charts")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("setup", ZERO)
def test_each_cell_that_says_yes(setup, precision, monkeypatch):
    names = rows_that_say("yes", setup)
    by_rank = on_ranks(2, lambda rank: {name: train(WORKING[name], setup, precision, rank) for name in names})
    monkeypatch.setattr("tests.test_support.FEATURES", WORKING)
    for name in names:
        check(name, Column("deepspeed", tolerance=PRECISIONS[precision][1]), [each[name] for each in by_rank])


def test_each_cell_that_says_refused():
    cells = [(name, setup) for setup in ZERO for name in rows_that_say("refused", setup)]
    for texts in on_ranks(2, lambda rank: [refusal(REFUSED[name](), setup) for name, setup in cells]):
        for (name, _), text in zip(cells, texts, strict=True):
            assert text.startswith(name.split("`")[1])
            assert ". Remove " in text


def test_the_table_has_a_cell_for_every_piece_under_each_stage():
    exported = (getattr(kit, name) for name in kit.__all__)
    pieces = {each.__name__ for each in exported if isinstance(each, type) and issubclass(each, Piece)}
    assert pieces <= {name.split("`")[1] for name in ROWS}
    for row in ROWS.values():
        assert list(row) == list(ZERO)
        assert set(row.values()) <= {"yes", "refused"}
