"""`Given`'s gradient is the mean of its rows, so the noise scale is their summed variance over their squared mean."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lightning_gradkit as kit
from tests.helpers import Given, MemoryLogger, Shortage, Tagger, fit, pack_warnings, sgd, stock_fp16, token_batches
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")

WIDTH, DEVIATION = 400, 5.0


def noisy(sizes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [1 + DEVIATION * torch.randn(size, WIDTH, generator=generator) for size in sizes]


def scales(batches, *callbacks, model=None, smoothing=0.99, **options):
    logger, model = MemoryLogger(), (model or Given(WIDTH)).using(sgd(0.0))
    fit(model, batches, kit.GradientNoiseScale(1, smoothing), *callbacks, logger=logger, **options)
    return logger.values("grad/noise_scale")


def test_one_step_follows_the_papers_formula():
    batches = noisy([8] * 4)
    small = torch.stack([batch.double().mean(dim=0).square().sum() for batch in batches]).mean()
    big = torch.cat(batches).double().mean(dim=0).square().sum()
    wanted = float(((small - big) / (1 / 8 - 1 / 32)) / ((32 * big - 8 * small) / (32 - 8)))
    assert scales(batches, kit.GradientAccumulation(4)) == pytest.approx([wanted], rel=1e-4)
    assert scales(batches, accumulate_grad_batches=4) == pytest.approx([wanted], rel=1e-4)
    assert scales(batches, accumulate_grad_batches=4, plugins=stock_fp16(64.0)) == pytest.approx([wanted], rel=1e-3)


@pytest.mark.parametrize("splits", [False, True])
def test_uneven_and_split_micro_batches_find_the_true_scale(splits):
    model = Given(WIDTH)
    model.entry = torch.nn.Identity()
    model.loss = lambda batch: model.entry(model.weight * batch).sum(dim=1).mean()
    Shortage(model, model.entry, lambda index, size: splits and size > 7 and "backward")
    found = scales(noisy([3, 20, 9] * 25), kit.GradientAccumulation(3), kit.OOMSplit(), model=model)
    assert found[-1] == pytest.approx(DEVIATION**2, rel=0.07)


@pytest.mark.parametrize("beside", [(), (kit.OOMSplit,)])
@pytest.mark.parametrize("limit", [1.0, 1e9])
def test_steps_that_on_after_backward_has_changed_are_left_out_with_one_warning(limit, beside):
    class Clipping(Given):
        def on_after_backward(self):
            self.weight.grad.data.clamp_(-limit, limit)

    batches, model = noisy([8] * 8), Clipping(WIDTH)
    with pack_warnings() as texts:
        found = scales(batches, *(make() for make in beside), model=model, accumulate_grad_batches=2)
    assert found == ([] if limit == 1 else pytest.approx(scales(batches, accumulate_grad_batches=2)))
    assert ["on_before_optimizer_step" in text for text in texts] == [True] * (limit == 1)
    assert "on_after_backward" not in vars(model)


@pytest.mark.parametrize("beside", [(), (kit.OOMSplit,)])
def test_a_time_major_batch_is_counted_in_samples_and_not_in_time_steps(beside):
    def found(dim):
        model, samples = Given(WIDTH), list(torch.cat(noisy([20] * 16)).view(-1, 10, WIDTH))
        model.loss = lambda batch: (model.weight * batch).sum(dim=2).mean()
        batches = torch.utils.data.DataLoader(samples, 4, collate_fn=lambda rows: torch.stack(rows, dim))
        return scales(batches, *(make() for make in beside), model=model, accumulate_grad_batches=2)

    assert found(1) == pytest.approx(found(0), rel=1e-4)
    assert found(1)[-1] == pytest.approx(DEVIATION**2 / 10, rel=0.15)


def test_one_outlier_does_not_set_the_figure_for_long():
    batches = noisy([8] * 200)
    batches[100][0] *= 1e4
    assert scales(batches, kit.GradientAccumulation(2))[-1] == pytest.approx(DEVIATION**2, rel=0.3)


def test_rare_samples_that_recur_count_as_noise():
    batches = noisy([8] * 800)
    for batch in batches[::40]:
        batch[0] = 1 + 100 * (batch[0] - 1)
    wanted = DEVIATION**2 * (1 + 100**2 / (8 * 40))
    assert scales(batches, kit.GradientAccumulation(2))[-1] == pytest.approx(wanted, rel=0.5)


def test_ranks_serve_as_the_small_batches():
    found = on_ranks(2, lambda rank: scales(noisy([16] * 40, rank), **parallel("ddp")))[0]
    assert found[-1] == pytest.approx(DEVIATION**2, rel=0.07)


def test_it_runs_no_extra_backward_pass_and_resumes():
    def run(epochs, checkpoint=None):
        model, logger, passes = Given(WIDTH), MemoryLogger(), []
        model.weight.register_hook(passes.append)
        callbacks = kit.GradientNoiseScale(2), kit.GradientAccumulation(2)
        fit(model, noisy([8] * 8), *callbacks, logger=logger, max_epochs=epochs, ckpt_path=checkpoint).save_checkpoint(
            "a"
        )
        return logger.series("grad/noise_scale"), len(passes)

    whole, passes = run(2)
    assert (list(whole), passes) == ([0, 2, 4, 6], 16)
    run(1)
    assert run(2, "a")[0] == {step: whole[step] for step in (4, 6)}


def test_one_batch_a_step_on_one_rank_says_so_once():
    with pack_warnings() as texts:
        assert scales(noisy([8] * 6), max_epochs=2) == []
    assert len(texts) == 1
    assert "one batch a step on one rank" in texts[0]


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_what_it_cannot_measure_is_refused():
    model = Given()
    model.automatic_optimization = False
    with pytest.raises(ValueError, match="manual optimisation"):
        fit(model, noisy([1]), kit.GradientNoiseScale())

    class Fetching(Given):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    with pytest.raises(ValueError, match="can't count the samples"):
        fit(Fetching(), noisy([1]), kit.GradientNoiseScale())
    with pytest.raises(ValueError, match="`smoothing`"):
        kit.GradientNoiseScale(smoothing=1)

    def run(rank):
        model = Tagger()
        with pytest.raises(ValueError, match="under DDP"):
            fit(model, token_batches([3]), kit.GradientNoiseScale(), **parallel("fsdp2", model))
        return model.global_step

    assert on_ranks(2, run) == [0, 0]


@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_in_a_hook_does_not_change_it(scaled):
    class Clipping(Given):
        def on_before_optimizer_step(self, optimizer):
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)

    def found(model):
        plugins = stock_fp16(64.0) if scaled else None
        return scales(noisy([8, 3, 5] * 2), kit.GradientAccumulation(3), model=model, plugins=plugins)

    assert len(found(Given(WIDTH))) == 2
    assert found(Clipping(WIDTH)) == pytest.approx(found(Given(WIDTH)), rel=1e-4)


def test_a_window_that_loses_bad_rows_is_measured_without_them():
    clean = noisy([8] * 4)
    spoiled = [torch.cat([batch, torch.full((1, WIDTH), torch.nan)]) for batch in clean]
    with pack_warnings():
        found = scales(spoiled, kit.GradientAccumulation(2), kit.GradientGuard(drop_bad_samples=True))
    assert len(found) == 2
    assert found == pytest.approx(scales(clean, kit.GradientAccumulation(2)), rel=1e-4)


def test_a_weight_that_several_reentrant_checkpoints_use():
    def found(is_reentrant):
        model = Given(WIDTH)

        def half(rows):
            return checkpoint(lambda x: model.weight * x / 2, rows.clone().requires_grad_(), use_reentrant=is_reentrant)

        model.loss = lambda batch: (half(batch) + half(batch)).sum(dim=1).mean()
        return scales(noisy([8] * 8), kit.GradientAccumulation(2), model=model, smoothing=0.0)

    assert found(True) == pytest.approx(found(False)[1:], rel=1e-4)
