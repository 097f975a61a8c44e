"""Gradient callbacks and a precision plugin for PyTorch Lightning.

The names below are the public API. The modules that they come from are not.
"""

# First, because it imports Lightning in a way that leaves the process as it is.
import lightning_gradkit.trainer.packages  # noqa: F401
from lightning_gradkit.callbacks.accumulation import GradientAccumulation
from lightning_gradkit.callbacks.activations import ActivationStatsLogger
from lightning_gradkit.callbacks.adaptive_clipping import AdaGC, AutoClip, ZClip
from lightning_gradkit.callbacks.bundle import GradKit
from lightning_gradkit.callbacks.chunked import ChunkedForward
from lightning_gradkit.callbacks.clipping import GradientClipping
from lightning_gradkit.callbacks.fixed_clipping import (
    AdaptiveGradientClipping,
    GradientNormClipping,
    GradientValueClipping,
)
from lightning_gradkit.callbacks.guard import GradientGuard
from lightning_gradkit.callbacks.histograms import GradientHistogramLogger
from lightning_gradkit.callbacks.hook import FinalGradientHook
from lightning_gradkit.callbacks.noise_scale import GradientNoiseScale
from lightning_gradkit.callbacks.oom import OOMSkip, OOMSplit
from lightning_gradkit.callbacks.report import GradientReport
from lightning_gradkit.callbacks.rollback import DivergenceRollback
from lightning_gradkit.callbacks.stats import GradientStatsLogger
from lightning_gradkit.diagnosis.incidents import replay_incident
from lightning_gradkit.diagnosis.probes import find_sample_leaks, receptive_field
from lightning_gradkit.histograms.metric import TensorHistogram
from lightning_gradkit.ops.vectors import gradients_to_vector, vector_to_gradients
from lightning_gradkit.precision.autograd import unscaled_grad
from lightning_gradkit.precision.plugin import GradKitPrecision
from lightning_gradkit.utils.messages import GradKitWarning

__version__ = "0.2.0"

__all__ = [
    "ActivationStatsLogger",
    "AdaGC",
    "AdaptiveGradientClipping",
    "AutoClip",
    "ChunkedForward",
    "DivergenceRollback",
    "FinalGradientHook",
    "GradKit",
    "GradKitPrecision",
    "GradKitWarning",
    "GradientAccumulation",
    "GradientClipping",
    "GradientGuard",
    "GradientHistogramLogger",
    "GradientNoiseScale",
    "GradientNormClipping",
    "GradientReport",
    "GradientStatsLogger",
    "GradientValueClipping",
    "OOMSkip",
    "OOMSplit",
    "TensorHistogram",
    "ZClip",
    "find_sample_leaks",
    "gradients_to_vector",
    "receptive_field",
    "replay_incident",
    "unscaled_grad",
    "vector_to_gradients",
]
