"""Today's code against a release, in most of the timed cases that version 0.1.0 published. See `make bench-release`."""

import importlib
import sys
from functools import partial

import lightning_gradkit
from benchmarks.common import start, table
from benchmarks.gradients import measure, our_clipping
from benchmarks.steps import pack, race, report, tiny


def _released(folder):
    """Only for a fresh process, since it takes the place of today's package."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "lightning_gradkit"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    package = importlib.import_module("lightning_gradkit")
    if package.__file__ == lightning_gradkit.__file__:
        sys.exit(f"{folder} holds no release. `make bench-release` puts one there.")
    return package


def _alone(name, *arguments):
    return lambda kit: {"callbacks": [getattr(kit, name)(*arguments)]}


def _plugin(*arguments):
    return lambda kit: {"plugins": kit.GradKitPrecision(*arguments)}


def _pack(kit):
    return {"callbacks": pack(kit=kit)}


# A CPU without matrix units for half types takes seconds for a step at full size.
HALF = {"turns": 20, "shape": (2, 12)}
TINY = {"model": tiny, "batches": 100, "turns": 10, "shape": (2, 2)}
RUNS = {
    "The pack": (_pack, {"turns": 100}),
    "The pack under 2-rank DDP": (_pack, {"turns": 100, "ranks": 2, "repeats": 6}),
    "`GradientAccumulation(4, 'tokens')`": (_alone("GradientAccumulation", 4, "tokens"), {"batches": 4, "turns": 8}),
    "`OOMSkip`": (_alone("OOMSkip"), {}),
    "`OOMSplit`": (_alone("OOMSplit"), {}),
    "`OOMSplit` under 2-rank DDP": (_alone("OOMSplit"), {"ranks": 2}),
    "`GradKitPrecision('16-mixed')`": (_plugin(), HALF),
    "`GradKitPrecision('bf16-mixed')`": (_plugin("bf16-mixed"), HALF),
    "100 tiny steps: the pack": (_pack, TINY),
    "100 tiny steps: `GradientNormClipping`": (_alone("GradientNormClipping", 1), TINY),
    "100 tiny steps: `GradKitPrecision`": (_plugin("16-mixed", 1024), TINY),
}
SINGLE_STEPS = {
    "Histograms, 29M": ("29M", lambda kit: [kit.GradientHistogramLogger(1, weights=False)]),
    "Statistics, 29M": ("29M", lambda kit: [kit.GradientStatsLogger(1)]),
    "Clipping and guard, 29M": ("29M", partial(our_clipping, 1e-2)),
    "Clipping and guard, 2,000 tensors": ("2,000 tensors of 1,024", partial(our_clipping, 1e-2)),
}


def _seconds(size, make):
    return measure(size, {"ours": make}, rounds=1, steps=12, flush=True)["ours"] / 1000


def against(folder, *words):
    """Runs the cases whose names hold one of the words, or all."""

    def sides(make):
        return lambda: make(_released(folder)), partial(make, lightning_gradkit)

    def chosen(cases):
        return [(name, case) for name, case in cases.items() if not words or any(word in name for word in words)]

    table("Against the release", "Case", "Its time", "Extra time")
    for name, (make, case) in chosen(RUNS):
        report(name, race(*sides(make), **case))
    for name, (size, make) in chosen(SINGLE_STEPS):
        report(name, [[start(_seconds, size, side)() for side in sides(make)] for _ in range(8)])


if __name__ == "__main__":
    against(*sys.argv[1:])
