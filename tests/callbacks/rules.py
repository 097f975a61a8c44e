"""Each clipping rule, ready for a short run."""

import math

from lightning_gradkit import (
    AdaGC,
    AdaptiveGradientClipping,
    AutoClip,
    GradientNormClipping,
    GradientValueClipping,
    ZClip,
)

# Settings that make each rule act within a few steps of a real model.
QUICK = {
    "norm": lambda: GradientNormClipping(0.1),
    "norm-3": lambda: GradientNormClipping(0.05, 3),
    "norm-inf": lambda: GradientNormClipping(0.02, math.inf),
    "value": lambda: GradientValueClipping(0.01),
    "agc": lambda: AdaptiveGradientClipping(0.01),
    "autoclip": AutoClip,
    "zclip": lambda: ZClip(warmup_steps=2, z_threshold=0.5, max_norm=0.4),
    "adagc": lambda: AdaGC(warmup_steps=2, max_norm=0.2),
}
