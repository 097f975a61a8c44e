"""On a CUDA device, the paths that other tests run on CPU tensors."""

import lightning.pytorch as pl
import pytest
import torch

import lightning_gradkit as kit
from tests.callbacks.test_clipping import QUICK
from tests.helpers import (
    Applied,
    MemoryLogger,
    Tagger,
    assert_same_training,
    fit,
    flat,
    joined,
    relative_error,
    sgd,
    token_batches,
    weights,
)

pytestmark = pytest.mark.gpu

CUDA = {"accelerator": "cuda", "devices": 1}


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("16-mixed", 5e-3), ("bf16-true", 5e-2)])
@pytest.mark.parametrize("fused", [False, True])
def test_the_whole_pack(precision, tolerance, fused):
    batches, logger, applied = token_batches([2, 40, 11, 9]), MemoryLogger(), Applied()
    watching = kit.GradientHistogramLogger(1), kit.GradientStatsLogger(), kit.GradientReport()
    acting = kit.GradientGuard(), kit.GradientNormClipping(0.1), kit.OOMSplit(), kit.GradientAccumulation(2, "tokens")
    fit(
        Tagger().using(sgd(fused=fused)),
        batches,
        *watching,
        *acting,
        applied,
        plugins=kit.GradKitPrecision(precision),
        logger=logger,
        **CUDA,
    )
    wanted = Tagger().double()
    wanted.loss(joined(batches[:2])).backward()
    assert logger.values("gradients/embed/max")[0] == pytest.approx(
        wanted.embed.weight.grad.max().item(), rel=tolerance
    )
    assert logger.values("grad/norm")[0] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(wanted.parameters(), 0.1).item(), rel=tolerance
    )
    assert relative_error(applied.gradients[0].cpu(), flat(p.grad for p in wanted.parameters())) < tolerance


@pytest.mark.parametrize("rule", QUICK)
def test_clipping_never_waits_for_the_device(rule):
    class Strict(pl.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("error" if trainer.global_step else "default")

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    on_gpu, on_cpu, batches = Tagger(), Tagger(), token_batches([9, 3, 20, 1])
    try:
        fit(on_gpu, batches, QUICK[rule](), Strict(), log_every_n_steps=50, **CUDA)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    fit(on_cpu, batches, QUICK[rule]())
    assert_same_training(weights(on_gpu), weights(on_cpu), Tagger(), 1e-3)
