"""Several runs in one process, as in a notebook, a cross-validation or a sweep."""

import copy
import math
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import lightning_gradkit as kit
from lightning_gradkit.report import charts
from tests.helpers import (
    Given,
    MemoryLogger,
    Regressor,
    fit,
    loader,
    make_trainer,
    pack_warnings,
    regression,
    rows,
    weights,
)

LEARNERS = {
    "AutoClip": kit.AutoClip,
    "ZClip": kit.ZClip,
    "AdaGC": lambda: kit.AdaGC(warmup_steps=5),
    "guard": lambda: kit.GradientGuard(spike_sigmas=6),
    "rollback": lambda: kit.DivergenceRollback(5, lr_factor=0.1),
}
SMALL, LARGE = rows(*[0.01 + step % 3 / 1000 for step in range(120)]), rows(*[1.0] * 10)
WAIT = 30


class Evaluated(Given):
    def validation_step(self, batch):
        pass

    test_step = validation_step


def first_run(callback, folder, **options):
    """It has small gradients, and for a rollback a NaN."""
    spoil = LambdaCallback(
        on_train_batch_start=lambda t, m, _, at: t.global_step == 10 and m.weight.data.fill_(math.nan)
    )
    with pack_warnings():
        trainer = fit(Evaluated(), SMALL, callback, *[spoil] * isinstance(callback, kit.DivergenceRollback), **options)
    trainer.save_checkpoint(folder / "first.ckpt")
    return trainer


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize("name", LEARNERS)
def test_a_checkpoint_that_was_only_evaluated_teaches_the_next_run_nothing(name, stage, is_reused, tmp_path):
    first_run(callback := LEARNERS[name](), tmp_path)
    trainer = make_trainer(callback if is_reused else LEARNERS[name]())
    getattr(trainer, stage)(Evaluated(), loader(LARGE), ckpt_path=tmp_path / "first.ckpt", verbose=False)
    trainer.fit(model := Given(), loader(LARGE))
    assert model.weight.item() == pytest.approx(-10, rel=1e-3)


def test_nor_does_one_whose_evaluation_failed(tmp_path):
    first_run(clipping := kit.AutoClip(), tmp_path)
    failing = LambdaCallback(on_test_start=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make_trainer(clipping, failing).test(Evaluated(), loader(LARGE), tmp_path / "first.ckpt")
    fit(model := Given(), LARGE, clipping)
    assert model.weight.item() == pytest.approx(-10, rel=1e-3)


def test_nor_does_it_reach_the_next_report_of_gradkit(tmp_path):
    bundle = kit.GradKit()
    first_run(bundle, tmp_path, logger=MemoryLogger()).test(Evaluated(), loader(LARGE), tmp_path / "first.ckpt")
    states = [
        fit(Given(), LARGE, each, logger=MemoryLogger()) and each.state_dict() for each in (bundle, kit.GradKit())
    ]
    assert repr(states[0]) == repr(states[1])


def test_a_trainer_goes_on_with_a_reloaded_module(tmp_path):
    trainer = first_run(kit.AutoClip(), tmp_path)
    trainer.fit_loop.max_epochs, trainer.fit_loop._combined_loader = 2, None
    trainer.fit(model := Given(), loader(LARGE))
    assert model.weight.item() == pytest.approx(-0.1, rel=0.1)


@pytest.mark.parametrize("is_by_hand", [False, True])
@pytest.mark.parametrize("evaluated", ["weights", "no such callback", "Tuner"])
def test_an_evaluation_that_loads_no_other_runs_state_changes_nothing(evaluated, is_by_hand, tmp_path):
    class Tuned(Evaluated):
        batch_size = 1

        def val_dataloader(self):
            return DataLoader(torch.ones(8, 1), self.batch_size)

    first_run(clipping := kit.AutoClip(), tmp_path)
    if is_by_hand:
        clipping.load_state_dict(clipping.state_dict())
    trainer = make_trainer(clipping, default_root_dir=tmp_path)
    if evaluated == "Tuner":
        Tuner(trainer).scale_batch_size(Tuned(), method="validate", max_trials=1)
    else:
        fit(Tuned(), LARGE).save_checkpoint(tmp_path / "other.ckpt", weights_only=evaluated == "weights")
        trainer.validate(Tuned(), ckpt_path=tmp_path / "other.ckpt", verbose=False)
    fit(model := Given(), LARGE, clipping)
    assert model.weight.item() == pytest.approx(-0.1 if is_by_hand else -10, rel=0.1)


def test_state_that_is_loaded_by_hand_is_kept(tmp_path):
    first_run(clipping := kit.AutoClip(), tmp_path).test(Evaluated(), loader(LARGE), tmp_path / "first.ckpt")
    clipping.load_state_dict(clipping.state_dict())
    fit(model := Given(), LARGE, clipping)
    assert model.weight.item() == pytest.approx(-0.1, rel=0.1)


def test_each_run_warns_of_its_own_evaluation_splits():
    class Validated(Regressor):
        def validation_step(self, batch):
            if len(batch[0]) > 4:
                raise torch.OutOfMemoryError

    split, said = kit.OOMSplit(), []
    for _ in range(3):
        with pack_warnings() as texts:
            fit(Validated(), regression(1), split, val=loader(regression(1)))
        said.append(texts)
    assert said[0]
    assert said == [said[0]] * 3


SHARED = {
    **LEARNERS,
    "accumulation": lambda: kit.GradientAccumulation(batches=3),
    "clipping": lambda: kit.GradientNormClipping(0.5),
    "GradKit": kit.GradKit,
}


@pytest.mark.parametrize("has_plugin", [False, True])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end", "on_fit_end"])
@pytest.mark.parametrize("name", SHARED)
def test_a_fit_inside_a_fit_may_share_its_callbacks(name, hook, has_plugin):
    def train(batches, *callbacks):
        plugins = [kit.GradKitPrecision("32-true")] * has_plugin
        with pack_warnings():
            fit(model := Given(), batches, *callbacks, max_epochs=2, plugins=plugins, logger=MemoryLogger())
        return model.weight.item()

    def nest(trainer, _, *args):
        if not inner and (not args or args[-1] == 31):
            inner.append(train(LARGE, shared))

    inner, shared, batches = [], SHARED[name](), [*SMALL[:40], *LARGE[:2]]
    assert train(batches, shared, LambdaCallback(**{hook: nest})) == train(batches, SHARED[name]())
    assert inner == [train(LARGE, SHARED[name]())]


def test_a_nested_fit_that_fails_gives_the_callback_back():
    def nest(trainer, *_):
        if trainer.global_step == 1:
            with pytest.raises(ZeroDivisionError):
                fit(Given(), LARGE, clipping, LambdaCallback(on_train_batch_end=lambda *_: 1 / 0))

    clipping = kit.GradientNormClipping(1.0)
    fit(model := Given(), rows(100, 100, 100), clipping, LambdaCallback(on_train_batch_end=nest))
    assert model.weight.item() == pytest.approx(-3)


@pytest.mark.parametrize("shared", ["callback in a thread", "plugin", "plugin and callback", "plugin in validation"])
def test_what_cannot_be_lent_is_refused_and_goes_on_serving_its_fit(shared):
    def nest(trainer, *_):
        if trainer.global_step == 1:
            with pytest.raises(ValueError, match="in use by another Trainer's `fit`"), ThreadPoolExecutor(1) as pool:
                {
                    "callback in a thread": lambda: pool.submit(fit, Given(), LARGE, clipping).result(),
                    "plugin": lambda: fit(Given(), LARGE, plugins=plugin),
                    "plugin and callback": lambda: fit(Given(), LARGE, clipping, plugins=plugin),
                    "plugin in validation": lambda: make_trainer(plugins=plugin).validate(Evaluated(), loader(LARGE)),
                }[shared]()
            fit(Given(), LARGE, copy.deepcopy(clipping))

    clipping, plugin = kit.GradientNormClipping(1.0), kit.GradKitPrecision("16-mixed", init_scale=8)
    fit(model := Given(), rows(100, 100, 100), clipping, LambdaCallback(on_train_batch_end=nest), plugins=plugin)
    assert model.weight.item() == pytest.approx(-3)


def overlapping(train):
    """Two threads call `train(pause)`. The first begins before the second, and ends while that one pauses."""
    first_has_paused, second_has_paused, first_has_ended = (threading.Event() for _ in range(3))

    def pause(mine, other):
        mine.set()
        assert other.wait(WAIT)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(train, lambda: pause(first_has_paused, second_has_paused))
        assert first_has_paused.wait(WAIT)
        second = pool.submit(train, lambda: pause(second_has_paused, first_has_ended))
        first.result()
        first_has_ended.set()
        return first.result(), second.result()


def test_a_half_precision_run_outlives_another_threads():
    class Scattered(Regressor):
        def loss(self, batch):
            self.pause()
            return torch.zeros(8, 2).index_add(0, torch.arange(8), self(batch[0])).square().mean()

    def train(pause):
        model = Scattered()
        model.pause = pause
        fit(model, regression(1), plugins=kit.GradKitPrecision("bf16-true"))
        return weights(model)

    first, second = overlapping(train)
    assert first.equal(second)


def test_compiling_works_after_two_threads_have_logged_activations():
    def train(pause):
        model = Regressor()
        model.first.register_forward_hook(lambda *_: pause())
        fit(model, regression(1), kit.ActivationStatsLogger(every_n_steps=1), logger=MemoryLogger())

    overlapping(train)
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert len(graphs) == 1


def test_charts_that_threads_draw_leave_the_style_and_the_warnings_alone():
    before = dict(matplotlib.rcParams), list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: charts._svg([charts.Panel("", 1, lambda axes: axes.plot([1, 2]))], "step"), range(8)))
    assert (dict(matplotlib.rcParams), warnings.filters) == before
