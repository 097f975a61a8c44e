"""The engine in a plain torch loop, with no Trainer."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.batches.layout import BatchReader
from lightning_gradkit.core.assembly import Accumulation, Plan, Splitting, make_policy, make_runner, make_weigher
from lightning_gradkit.core.backend import Aborted
from lightning_gradkit.core.batch import Forward, MicroBatch
from lightning_gradkit.core.drops import DropLog, MemoryLimit
from lightning_gradkit.core.engine import Engine
from lightning_gradkit.core.in_place import InPlaceAccumulator
from lightning_gradkit.core.records import SkipReason
from lightning_gradkit.core.schedule import Schedule
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.state import RunState
from lightning_gradkit.core.timer import Phase, Timer
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.sync import GradSync
from lightning_gradkit.model.parameters import ParameterIndex
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.room import Room
from lightning_gradkit.utils.patches import Patches

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


class Loop:
    """A whole training loop, which is also the engine's backend and its progress."""

    device, scaling, own_window_size, logs_now = torch.device("cpu"), None, 1, False

    def __init__(self, model, stages, patches, window, most_rows):
        self.model, self.most_rows, self.progress = model, most_rows, self
        self.optimizers = [torch.optim.SGD(model.parameters(), lr=0.5)]
        self.global_step = self.log_step = self.batches_begun = 0
        self.resumes_in_batch = self.loses_weight = False
        self.published, self.state, self.room = {}, RunState(), Room()
        plan = Plan(Accumulation(Schedule(window), Counting("auto")), MemoryLimit("Loop", 3), Splitting())
        control, reader, stats = ControlGroup(), BatchReader(), self.state.stats
        sync, policy = GradSync(control), make_policy(plan, self, reader, control)
        self.window = InPlaceAccumulator(self, sync, control, policy, plan.counting, {})
        runner = make_runner(plan, self, self.window, sync, make_weigher(plan, reader, stats), reader, stats, patches)
        drops = DropLog(stats, control, self, plan.recovery, is_manual=False)
        self.engine = Engine(
            self, self.state, stages, self.window, runner, sync, drops, Timer(), modifies_training=True
        )

    def train(self, batches):
        for index, data in enumerate(batches):
            self.batches_begun += 1
            self.is_last_batch = index == len(batches) - 1
            batch = MicroBatch({"batch": data}, index, opens_window=self.window.is_empty)
            self.engine.begin_batch(batch)
            self.engine.micro_batch(batch)
            if ends_step := not self.accumulating:
                step = self.engine.begin_step(self.optimizers[0])
                self.engine.process_gradients(step)
                if not step.skip_reason:
                    self.optimizers[0].step()
                self.engine.end_step(step)
                self.global_step += 1
            self.engine.end_batch(ends_step=ends_step)
        self.engine.end_run(None)

    @property
    def accumulating(self):
        return not (self.is_last_batch or self.window.is_full())

    def forward(self, batch, data, *, synced):
        if len(data[0]) > self.most_rows:
            raise MemoryError
        loss = F.cross_entropy(self.model(data[0]), data[1])
        return Forward(loss, loss)

    def backward(self, forward, loss):
        self.engine.backward(loss, torch.Tensor.backward)

    def abort(self):
        return Aborted(Phase.FORWARD)

    def finish_reduction(self, optimizer):
        pass

    def zero_grad(self, batch=None):
        self.model.zero_grad()

    def gradients(self, optimizer):
        return Gradients(*ParameterIndex(self.model).layout(optimizer))

    def publish(self, metrics):
        self.published.update(metrics)

    clear_gradients = zero_grad
    before_step = clip = log = flush_logs = lambda *_: None


class GuardAndClip(Stage):
    counters = ("skipped_steps", "split_batches")

    def check(self, step):
        if not step.gradients.norm().isfinite():
            step.skip(SkipReason.NONFINITE)

    def clip(self, step):
        step.gradients.scale_((0.3 / step.gradients.norm()).clamp(max=1))


def test_a_plain_loop_accumulates_splits_guards_and_clips_exactly():
    model = nn.Linear(3, 4).double()
    batches = [(torch.randn(n, 3).double(), torch.randint(4, (n,))) for n in (3, 8, 2, 4, 4, 5, 7)]
    batches[1][1][:3] = -100
    batches[3][0][0, 0] = math.nan
    wanted = copy.deepcopy(model)
    for window in (batches[:2], batches[4:6], batches[6:]):
        inputs, labels = map(torch.cat, zip(*window, strict=True))
        gradients = torch.autograd.grad(F.cross_entropy(wanted(inputs), labels), list(wanted.parameters()))
        factor = min(1, 0.3 / math.hypot(*(gradient.norm() for gradient in gradients)))
        for parameter, gradient in zip(wanted.parameters(), gradients, strict=True):
            parameter.data -= 0.5 * factor * gradient

    with Patches() as patches:
        loop = Loop(model, [GuardAndClip()], patches, window=2, most_rows=4)
        loop.train(batches)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=1e-12, atol=1e-12)
    assert loop.published == {"grad/skipped_steps": 1, "grad/skipped_nonfinite": 1, "grad/split_batches": 3}
