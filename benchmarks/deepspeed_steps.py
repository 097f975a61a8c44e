"""What the guard, clipping and accumulation add to a step of real DeepSpeed on two CPU ranks.

It needs the libraries that `make test-deepspeed` installs:

    PYTHONPATH=.venv/deepspeed .venv/bin/python -m benchmarks.deepspeed_steps [pairs of runs]
"""

import sys

import lightning_gradkit as kit
from benchmarks.common import table
from benchmarks.steps import race, report
from tests.deepspeed.cpu import under

WINDOW = 4


def deepspeed_steps(repeats=2, turns=5):
    table(
        f"Cost of a DeepSpeed step of {WINDOW} batches, against its own accumulation and clipping",
        "Stage",
        "Stock step",
        "Extra time",
    )
    for setup in ("ZeRO 1", "ZeRO 2", "ZeRO 3"):

        def stock(setup=setup):
            return {**under(setup), "accumulate_grad_batches": WINDOW, "gradient_clip_val": 1.0}

        def ours(setup=setup):
            callbacks = [kit.GradientGuard(), kit.GradientNormClipping(1.0), kit.GradientAccumulation(WINDOW)]
            return {**under(setup), "callbacks": callbacks}

        report(setup, race(stock, ours, repeats=repeats, ranks=2, batches=WINDOW, turns=turns))


if __name__ == "__main__":
    deepspeed_steps(*map(int, sys.argv[1:]))
