"""Every public piece with arguments that pickle, for tests of what holds for all of them."""

from lightning.pytorch.plugins import Precision

import lightning_gradkit as kit
from tests.helpers import MemoryLogger, make_trainer


def leave_alone(trainer, pl_module, optimizer):
    pass


PIECES = {
    "histograms": lambda: kit.GradientHistogramLogger(1),
    "stats": kit.GradientStatsLogger,
    "report": lambda: kit.GradientReport(print_summary=False),
    "hook": lambda: kit.FinalGradientHook(leave_alone),
    "norm": lambda: kit.GradientNormClipping(0.5),
    "value": lambda: kit.GradientValueClipping(0.5),
    "agc": kit.AdaptiveGradientClipping,
    "autoclip": kit.AutoClip,
    "zclip": lambda: kit.ZClip(warmup_steps=2),
    "adagc": lambda: kit.AdaGC(warmup_steps=2),
    "guard": lambda: kit.GradientGuard(spike_sigmas=6),
    "accumulation": lambda: kit.GradientAccumulation(2),
    "skip": kit.OOMSkip,
    "split": kit.OOMSplit,
    "activations": lambda: kit.ActivationStatsLogger(1),
    "bundle": kit.GradKit,
    "mixed": lambda: kit.GradKitPrecision("16-mixed", 256),
    "masters": lambda: kit.GradKitPrecision("16-true", 256),
}


def build(*names):
    return [PIECES[name]() for name in names]


def all_together():
    """One of each, with the plugin that has the most state."""
    return build(*(name for name in PIECES if name != "mixed"))


def trainer_with(*pieces, **options):
    """A Trainer with a logger. A precision plugin among the pieces goes where it belongs."""
    plugins = [piece for piece in pieces if isinstance(piece, Precision)]
    callbacks = [piece for piece in pieces if piece not in plugins]
    return make_trainer(*callbacks, **{"logger": MemoryLogger(), "plugins": plugins or None, **options})
