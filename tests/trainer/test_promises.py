"""The promises that hold for the pack as a whole."""

import copy
import itertools
import math
import pickle
import subprocess
import sys
import warnings
from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.strategies import SingleDeviceStrategy

import lightning_gradkit as kit
from tests.helpers import (
    Applied,
    Given,
    MemoryLogger,
    Regressor,
    Tagger,
    adamw,
    fit,
    flat,
    joined,
    loader,
    make_trainer,
    pack_warnings,
    poisoned,
    read_events,
    regression,
    relative_error,
    rows,
    scheduler_steps,
    sgd,
    short_at,
    stock_fp16,
    token_batches,
    weights,
)


def five_pieces():
    return [
        kit.GradientHistogramLogger(1),
        kit.GradientNormClipping(0.1),
        kit.GradientAccumulation(3, "tokens"),
        kit.OOMSkip(),
    ]


def watchers():
    return [kit.GradientHistogramLogger(1), kit.GradientStatsLogger(), kit.GradientReport(print_summary=False)]


def everything():
    acting = [kit.GradientGuard(spike_sigmas=6), kit.ZClip(), kit.GradientAccumulation(2), kit.OOMSplit()]
    return watchers() + acting


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("16-mixed", 5e-3), ("bf16-mixed", 3e-2)])
def test_all_five_pieces_in_every_order_apply_the_clipped_big_batch_gradient(precision, tolerance):
    batches = token_batches([2, 40, 11])
    wanted = Tagger().double()
    wanted.loss(joined([batches[0], batches[2]])).backward()
    assert torch.nn.utils.clip_grad_norm_(wanted.parameters(), 0.1) > 0.2
    found = []
    for order in itertools.permutations(range(4)):
        model, applied, pieces = Tagger(), Applied(), five_pieces()
        short_at(model, {1: "forward"})
        with pytest.warns(kit.GradKitWarning, match="Out of memory"):
            fit(
                model,
                batches,
                *(pieces[i] for i in order),
                applied,
                plugins=kit.GradKitPrecision(precision),
                logger=MemoryLogger(),
            )
        found.append(applied.gradients[0])
    assert relative_error(found[0], flat(p.grad for p in wanted.parameters())) < tolerance
    assert all(torch.equal(found[0], other) for other in found)


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"gradient_clip_val": 0.1, "accumulate_grad_batches": 3},
        lambda: {"precision": "bf16-mixed"},
        lambda: {"precision": "bf16-true"},
        lambda: {"plugins": stock_fp16(2.0**20), "accumulate_grad_batches": 2},
    ],
)
@pytest.mark.parametrize("optimizer", ["plain", "fused", "sparse"])
def test_watching_changes_nothing(optimizer, options):
    class Restless(Tagger):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 5 else self.loss(batch) * (1 + torch.rand(()))

    def run(*callbacks):
        torch.manual_seed(0)
        model = Restless(sparse=optimizer == "sparse")
        model.using(sgd() if optimizer == "sparse" else adamw(fused=optimizer == "fused"), scheduled=True)
        settings = options()
        if optimizer == "sparse":
            settings.pop("gradient_clip_val", None)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of")  # stock steps schedulers on an overflow
            trainer = fit(model, token_batches([9] * 11), *callbacks, logger=MemoryLogger(), **settings)
        return weights(model).tolist(), scheduler_steps(trainer)

    assert run(*watchers()) == run()


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e38, 1e-45, 0.0])
def test_no_gradient_value_ends_a_watched_run(value, tmp_path):
    logger = pl.loggers.TensorBoardLogger(tmp_path)
    assert fit(Given(3), rows(*[[value, -value, value]] * 3), *watchers(), logger=logger).global_step == 3


class Recorder(pl.Callback):
    def __init__(self):
        self.calls = []
        for name in dir(pl.Callback):
            if name.startswith("on_"):
                setattr(self, name, lambda *_, name=name: self.calls.append(name))


@pytest.mark.parametrize("fp16", [False, True])
def test_a_users_hooks_fire_as_without_the_pack(fp16):
    def run(*callbacks, **options):
        recorder, model = Recorder(), Regressor().using(scheduled=True)
        for name in (
            "optimizer_step",
            "optimizer_zero_grad",
            "configure_gradient_clipping",
            "backward",
            "lr_scheduler_step",
        ):
            method = getattr(model, name)
            setattr(
                model, name, lambda *a, name=name, method=method, **k: (recorder.calls.append(name), method(*a, **k))[1]
            )
        fit(model, regression(5), recorder, *callbacks, logger=MemoryLogger(), **options)
        return recorder.calls

    ours = run(*everything(), plugins=kit.GradKitPrecision(init_scale=256) if fp16 else None)
    assert ours == run(accumulate_grad_batches=2, plugins=stock_fp16(256.0) if fp16 else None)


def test_the_final_gradient_hook_sees_and_edits_what_is_applied():
    seen = []

    def halve(trainer, module, optimizer):
        seen.append(module.weight.grad.item())
        module.weight.grad /= 2

    applied = Applied()
    callbacks = kit.FinalGradientHook(halve), kit.GradientNormClipping(2), applied
    fit(Given(), rows(1, math.inf, 8), *callbacks, plugins=stock_fp16())
    assert seen == pytest.approx([1, 2])
    assert applied.values == pytest.approx([0.5, 1])


def attributes(trainer, model):
    loop = trainer.fit_loop.epoch_loop
    plugin = trainer.precision_plugin
    owners = [trainer, trainer.strategy, plugin, plugin.scaler, trainer.fit_loop, loop, loop._results, model]
    owners += [loop.automatic_optimization, loop.manual_optimization]
    patched = [name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))]
    hooks = [p for p in model.parameters() if p._post_accumulate_grad_hooks or p._backward_hooks]
    hooks += [m for m in model.modules() if m._forward_hooks or m._forward_pre_hooks]
    hooks += [o for o in trainer.optimizers if o._optimizer_load_state_dict_pre_hooks]
    return patched, hooks, type(trainer), [name for name in vars(trainer) if "gradkit" in name]


@pytest.mark.parametrize("fault", [None, "training_step", "on_before_optimizer_step", "on_train_start", "setup"])
@pytest.mark.parametrize("with_callbacks", [False, True])
@pytest.mark.parametrize("plugin", [stock_fp16, lambda: kit.GradKitPrecision("16-true")])
def test_nothing_is_left_behind(plugin, with_callbacks, fault):
    class Failing(Regressor):
        pass

    def fail(*_, **__):
        raise KeyError(fault)

    callbacks = everything() if with_callbacks else []
    model, trainer = Failing(), make_trainer(*callbacks, plugins=plugin(), logger=MemoryLogger())
    if fault:
        setattr(Failing, fault, fail)
    with pytest.raises(KeyError) if fault else nullcontext(), pack_warnings():
        trainer.fit(model, loader([*regression(3), poisoned(regression(1)[0])]))
    assert attributes(trainer, model) == ([], [], pl.Trainer, [])
    if with_callbacks:
        pickle.loads(pickle.dumps([callbacks, trainer.precision_plugin]))


def test_callbacks_pickle_in_mid_run_and_serve_a_second_fit_and_another_trainer():
    class Pickling(pl.Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            pickle.dumps([callbacks, pl_module.state_dict()])
            copy.deepcopy(pl_module)

    def run(model, epochs, trainer=None):
        trainer = trainer or make_trainer(*callbacks, Pickling(), logger=MemoryLogger())
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(model, loader(regression(6)))
        return trainer

    callbacks = [*everything(), kit.AutoClip()]
    first, second, continued = Regressor(), Regressor(), Regressor()
    run(first, 2)
    run(second, 2)
    run(continued, 2, run(continued, 1))
    assert torch.equal(weights(first), weights(second))
    assert torch.equal(weights(first), weights(continued))
    assert callbacks[0]._run_state.stats.counts["applied_steps"] == 6


@pytest.mark.integration
def test_checkpoints_load_without_the_package():
    trainer = fit(
        Regressor(), regression(4), *everything(), plugins=kit.GradKitPrecision("16-true"), logger=MemoryLogger()
    )
    trainer.save_checkpoint("a.ckpt")
    code = "import sys, torch; sys.modules['lightning_gradkit'] = None; print(*torch.load('a.ckpt', weights_only=True))"
    assert (
        "lightning_gradkit"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_a_checkpoint_from_a_later_format_is_refused():
    fit(Given(), rows(1), kit.GradientGuard()).save_checkpoint("a.ckpt")
    saved = torch.load("a.ckpt")
    saved["lightning_gradkit"]["format_version"] = 99
    torch.save(saved, "a.ckpt")
    with pytest.raises(ValueError, match="format version 99.*Upgrade"):
        fit(Given(), rows(1), kit.GradientGuard(), ckpt_path="a.ckpt", max_epochs=2)


def test_a_missing_seam_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(_TrainingEpochLoop, "_accumulated_batches_reached")
    with pytest.raises(RuntimeError, match="_accumulated_batches_reached.*Upgrade lightning-gradkit"):
        fit(Given(), rows(1), kit.GradientGuard())


@pytest.mark.parametrize("name", ["XLAStrategy", "SingleDeviceXLAStrategy"])
def test_engines_that_own_the_step_are_refused(name):
    """XLA is not installed, so a strategy of the same name stands in."""
    strategy = type(name, (SingleDeviceStrategy,), {})
    with pytest.raises(ValueError, match=f"GradientGuard can't work under {name}.*Remove it"):
        fit(Given(), rows(1), kit.GradientGuard(), strategy=strategy())
    with pytest.raises(ValueError, match=f"GradKitPrecision can't work under {name}"):
        fit(Given(), rows(1), plugins=kit.GradKitPrecision(), strategy=strategy())


def test_stepping_a_raw_optimizer_is_not_silent():
    class Raw(Given):
        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            self.optimizers(use_pl_optimizer=False).step()

    model = Raw()
    model.automatic_optimization = False
    with pytest.warns(kit.GradKitWarning, match="not the raw ones"):
        fit(model, rows(1, 1), kit.GradientNormClipping(1))


@pytest.mark.parametrize("own_clipping", [False, True])
def test_the_other_lightning_package(own_clipping):
    class Legacy(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(2, 1, bias=False)

        def training_step(self, batch):
            self.log("loss", loss := self.model(batch).mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1, fused=True)

    model, logger = Legacy(), pytorch_lightning.loggers.TensorBoardLogger("logs")
    start = weights(model)
    callbacks = [callback for callback in everything() if not (own_clipping and isinstance(callback, kit.ZClip))]
    options = {"gradient_clip_val": 1.0 if own_clipping else None, "plugins": kit.GradKitPrecision(init_scale=8)}
    fit(model, rows([2, 4], [4, 4]), *callbacks, package=pytorch_lightning, logger=logger, **options)
    assert (start - weights(model)).tolist() == pytest.approx([0.6, 0.8], rel=1e-3)
    events = read_events(logger.log_dir)
    assert events.Scalars("grad/norm")[0].value == pytest.approx(5)
    assert events.Histograms("gradients/model")[0].histogram_value.max == pytest.approx(4)
