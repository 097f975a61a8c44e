import math

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gradkit import (
    GradientHistogramLogger,
    GradientNormClipping,
    GradientStatsLogger,
    GradientValueClipping,
    GradKitPrecision,
)
from lightning_gradkit.core import timer as clock
from tests.callbacks.test_manual_accumulation import GAN
from tests.helpers import (
    Given,
    MemoryLogger,
    Regressor,
    Tagger,
    adamw,
    fit,
    flat,
    regression,
    rows,
    sgd,
    stock_fp16,
    token_batches,
)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    ("clipping", "options"),
    [
        ([GradientNormClipping(1)], {}),
        ([GradientNormClipping(1, groups="weight")], {}),
        ([GradientValueClipping(1)], {}),
        ([], {"gradient_clip_val": 1}),
        ([], {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}),
    ],
)
def test_the_norm_is_visible_before_and_after_clipping(clipping, options):
    logger = MemoryLogger()
    fit(Given(), rows(4, 0.5), GradientStatsLogger(), *clipping, logger=logger, **options)
    assert logger.values("grad/norm") == [4, 0.5]
    assert logger.values("grad/norm_clipped") == pytest.approx([1, 0.5])
    assert logger.values("grad/clip_rate") == [1, 0.5]


@pytest.mark.usefixtures("both_paths")
def test_figures_by_group_match_plain_torch():
    batches, logger, wanted = token_batches([5]), MemoryLogger(), Tagger()
    groups = {"body": ["embed", "layers.*.weight"], "head": "head"}
    fit(Tagger().using(adamw(weight_decay=0.5)), batches, GradientStatsLogger(groups=groups), logger=logger)
    members = {
        "body": [wanted.embed.weight, *(x.weight for x in wanted.layers)],
        "head": list(wanted.head.parameters()),
    }
    before = {group: flat(parameters) for group, parameters in members.items()}
    wanted.loss(batches[0]).backward()
    adamw(weight_decay=0.5)(wanted.parameters()).step()
    for group, parameters in members.items():
        assert logger.values(f"grad_norm/{group}") == pytest.approx([flat(p.grad for p in parameters).norm().item()])
        assert logger.values(f"weight_norm/{group}") == pytest.approx([before[group].norm().item()])
        ratio = (flat(parameters) - before[group]).norm() / before[group].norm()
        assert logger.values(f"update_ratio/{group}") == pytest.approx([ratio.item()])
    zeros = flat(p.grad for p in wanted.parameters()).eq(0).double().mean()
    assert zeros > 0
    assert logger.values("grad/zero_fraction") == pytest.approx([zeros.item()])


@pytest.mark.usefixtures("both_paths")
def test_an_overflow_shows_in_the_figures():
    logger = MemoryLogger()
    batches = rows([1, 0, math.inf, 2], [1, 0, 0, 0])
    fit(Given(4).using(adamw(fused=True)), batches, GradientStatsLogger(), logger=logger, plugins=stock_fp16())
    assert logger.values("grad/nonfinite_fraction") == [0.25, 0]
    assert logger.values("grad/zero_fraction") == [0.25, 0.75]
    assert logger.values("grad/loss_scale") == [65536, 32768]
    assert logger.values("grad/norm") == [math.inf, 1]
    assert logger.values("grad/skipped_steps") == [1, 1]


def test_half_weights_report_their_masters_update():
    model, logger = Given().using(sgd(1e-4)), MemoryLogger()
    torch.nn.init.ones_(model.weight)
    fit(model, rows(1), GradientStatsLogger(), logger=logger, plugins=GradKitPrecision("bf16-true"))
    assert logger.values("update_ratio/weight") == pytest.approx([1e-4], rel=1e-3)


def test_steps_are_those_of_self_log_and_the_clip_rate_covers_all_steps():
    class Logging(Given):
        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch))
            return loss

    logger, options = MemoryLogger(), {"log_every_n_steps": 4, "accumulate_grad_batches": 2}
    fit(
        Logging(),
        rows(*[9, 9, 0, 0, 0, 0, 0, 0] * 3),
        GradientStatsLogger(),
        GradientNormClipping(1),
        logger=logger,
        **options,
    )
    assert logger.series("grad/clip_rate") == dict.fromkeys(logger.series("loss"), 0.25) == {3: 0.25, 7: 0.25, 11: 0.25}


def test_a_step_that_logs_nothing_runs_no_extra_operation():
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operations.append(str(func))
            return func(*args, **(kwargs or {}))

    class Traced(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            self.mode = Operations().__enter__() if batch_idx == 1 else None

        def on_train_batch_end(self, *_):
            if self.mode:
                self.mode.__exit__(None, None, None)

    runs = []
    for callbacks in ([], [GradientStatsLogger(), GradientHistogramLogger()]):
        runs.append(operations := [])
        fit(Traced(), regression(3), *callbacks, logger=MemoryLogger(), log_every_n_steps=50)
    assert runs[0]
    assert runs[0] == runs[1]


def test_early_stopping_checkpoints_and_the_progress_bar_can_use_the_figures():
    stopper, saver = (
        EarlyStopping("grad/norm", patience=1, check_on_train_epoch_end=True),
        ModelCheckpoint(monitor="grad/norm"),
    )
    callbacks = GradientStatsLogger(prog_bar=True), stopper, saver
    options = {"log_every_n_steps": 50, "max_epochs": 9, "enable_checkpointing": True, "plugins": stock_fp16()}
    trainer = fit(Given(), rows(math.inf, 3), *callbacks, **options)
    assert trainer.current_epoch == 2
    assert saver.best_model_score == trainer.progress_bar_metrics["grad/norm"] == 3


def test_with_several_optimizers_tags_say_which():
    logger = MemoryLogger()
    fit(GAN(), regression(2), GradientStatsLogger(), GradientHistogramLogger(), logger=logger)
    assert list(logger.series("grad/norm/opt0")) == list(logger.series("grad/norm/opt1")) == [0, 1]
    assert {"grad_norm/critic.0/opt0", "gradients/generator.2/opt1/p50", "weights/critic.2/opt0/max"} <= logger.tags
    assert not any("critic" in tag and "opt1" in tag for tag in logger.tags)


@pytest.mark.parametrize("manual", [False, True])
def test_time_goes_to_the_phase_that_spent_it(manual, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "time", type("Time", (), {"perf_counter": lambda: now[0]}))

    def spend(seconds):
        now[0] += seconds

    class Slow(Given):
        def training_step(self, batch):
            spend(1)
            if not manual:
                return self.loss(batch)
            self.manual_backward(self.loss(batch))
            return self.optimizers().step()

        def on_after_backward(self):
            spend(2)

        def on_before_optimizer_step(self, optimizer):
            spend(3)

        def on_train_start(self):
            self.trainer.optimizers[0].register_step_post_hook(lambda *_: spend(4))

        def on_train_batch_end(self, *_):
            spend(100)

    model, logger = Slow(), MemoryLogger()
    model.automatic_optimization = not manual
    fit(model, rows(1, 1), GradientStatsLogger(2), logger=logger)
    assert [logger.values(f"grad/time_{phase}_ms") for phase in clock.PHASES] == [[1000], [2000], [3000], [4000]]


def test_device_events_are_read_only_once_they_have_passed(monkeypatch):
    class Event:
        recorded, passed = 0, 0

        def __init__(self, enable_timing):
            self.at = None

        def record(self):
            Event.recorded = self.at = Event.recorded + 1

        def query(self):
            return self.at <= Event.passed

        def elapsed_time(self, other):
            assert other.query()
            return 1000.0 * (other.at - self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    timer = clock.PhaseTimer(torch.device("cuda"))
    for passed, wanted in [(0, {}), (2, {"steps": 1, "forward": 1})]:
        Event.passed = passed
        timer.switch(clock.Phase.FORWARD)
        assert timer.end_batch(ends_step=True) == wanted


def test_a_double_norm_beyond_the_range_of_fp32_is_logged():
    logger = MemoryLogger()
    batches = [torch.tensor([[1e100]], dtype=torch.float64)]
    fit(Given(dtype=torch.float64), batches, GradientStatsLogger(), logger=logger, precision="64-true")
    assert logger.values("grad/norm") == [pytest.approx(1e100)]
