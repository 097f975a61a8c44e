"""Peak memory by mode, and memory over a long run."""

import tempfile

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger

import lightning_gradkit as kit
from benchmarks.common import exact_memory, make_trainer, peak, reset_peak, row, start, table
from benchmarks.steps import Transformer, batches, pack, stock_fp16, tiny


class Meter(pl.Callback):
    def __init__(self, *at):
        self.at, self.readings = at, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx in self.at:
            self.readings.append((peak(), reset_peak()))


def _peak(make_options, window):
    """The peak of a step after the first, above that of a process that has trained next to nothing."""
    exact_memory()
    make_trainer(**make_options()).fit(Transformer(8, 1), batches(2))
    empty, meter, options = reset_peak(), Meter(window, 2 * window), make_options()
    make_trainer([meter, *options.pop("callbacks", [])], **options).fit(
        Transformer(512, 6), batches(2 * window + 1, 2, 12)
    )
    return meter.readings[1][0] - empty


def modes():
    def plugin(precision):
        return lambda: {"plugins": kit.GradKitPrecision(precision, 1024)}

    cases = [
        ("32-true", dict, plugin("32-true"), 1),
        ("16-mixed", stock_fp16, plugin("16-mixed"), 1),
        ("bf16-mixed", lambda: {"precision": "bf16-mixed"}, plugin("bf16-mixed"), 1),
        ("16-true (stock has no masters)", lambda: {"precision": "16-true"}, plugin("16-true"), 1),
        ("bf16-true (stock has no masters)", lambda: {"precision": "bf16-true"}, plugin("bf16-true"), 1),
        (
            "Accumulating 2 batches",
            lambda: {"accumulate_grad_batches": 2},
            lambda: {"callbacks": [kit.GradientAccumulation(2, "tokens")]},
            2,
        ),
    ]
    table("Peak memory of a step (19M parameters, AdamW)", "Mode", "Stock", "Ours", "Ratio")
    for name, stock, ours, window in cases:
        theirs, mine = (start(_peak, make, window)() for make in (stock, ours))
        row(name, f"{theirs:.0f} MB", f"{mine:.0f} MB", f"{mine / theirs:.2f}")


def _long_run(with_pack):
    torch.set_num_threads(1)
    meter = Meter(2_000, 10_000, 19_999)
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [*pack(), kit.GradientReport(print_summary=False)] if with_pack else []
        make_trainer([meter, *callbacks], logger=TensorBoardLogger(folder)).fit(tiny(), batches(20_000, 2, 8))
    return [f"{now:.1f} MB" for _, now in meter.readings]


def long_run():
    table("Memory over 20,000 steps", "Run", "Step 2,000", "Step 10,000", "Step 20,000")
    stock, ours = start(_long_run, False), start(_long_run, True)
    row("Stock", *stock())
    row("The pack with `GradientReport`", *ours())
