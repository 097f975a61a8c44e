"""torch's GradScaler starts at its first loss, which a rank that drops its first batch has not given it."""

import pytest

import lightning_gradkit as kit
from tests import reference
from tests.helpers import Applied, Tagger, fit, joined, pack_warnings, relative_error, sgd, stock_fp16, token_batches
from tests.ranks import on_ranks, parallel

PLUGINS = {"stock": lambda: stock_fp16(1024.0), "ours": lambda: kit.GradKitPrecision("16-mixed", 1024)}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_rank_without_a_backward_pass_in_the_first_step_takes_the_others_gradient(plugin, fused):
    first, second, third = token_batches([9, 5, 7])

    def run(rank):
        model = Tagger().using(sgd(0.1, fused=fused))
        applied, batches = Applied(), [None, third] if rank else [first, second]
        options = {"plugins": PLUGINS[plugin](), **parallel("ddp")}
        with pack_warnings():
            fit(model, batches, kit.GradientAccumulation(1, "tokens"), applied, **options)
        return applied.gradients

    wanted = reference.Training(Tagger(), 0.1, [])
    for batch in (first, joined([second, third])):
        wanted.step(batch, 1)
    for gradients in on_ranks(2, run):
        for gradient, step in zip(gradients, wanted.steps, strict=True):
            assert relative_error(gradient, step.applied) < 1e-2
