"""How a run tells the collectives of its passes from others, and what DDP does when it first meets one."""

import os
import signal
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as distributed_checkpoint
from lightning.pytorch.trainer.connectors import signal_connector
from torch.distributed import _functional_collectives as functional
from torch.nn import functional as F

from lightning_gradkit import GradientReport, GradKit, OOMSkip, OOMSplit
from tests.distributed.test_ddp import TINY_BUCKETS
from tests.distributed.test_waiting_ranks import DATA, STEPS, assert_all_learned
from tests.helpers import (
    MemoryLogger,
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    flat,
    in_windows,
    loader,
    make_trainer,
    pack_warnings,
    plain_torch,
    regression,
    short_at,
    weights,
)
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


class Calling(Regressor):
    """Makes a collective call, whose result it checks, from batch `first_at` on."""

    def __init__(self, call=None, first_at=0):
        super().__init__()
        self.call, self.first_at, self.entered = call or self.gathered, first_at, 0

    def gathered(self, one):
        return self.all_gather(one).sum()

    def training_step(self, batch, batch_idx):
        self.entered += 1
        hidden = self.first(batch[0])
        if batch_idx >= self.first_at:
            hidden = hidden * self.call(torch.ones(())) / 2
        return F.mse_loss(self.last(torch.tanh(self.middle(torch.tanh(hidden)))), batch[1])


def summed_functionally(one):
    return functional.all_reduce(one, "sum", dist.group.WORLD)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["all_gather", "functional", "compiled"])
def test_a_collective_in_training_step_and_failures_from_the_first_step(kind, phase):
    def run(rank):
        call = {"functional": summed_functionally, "compiled": torch.compile(summed_functionally, backend="aot_eager")}
        model = Calling(call.get(kind))
        short_at(model, {0: phase, 2: phase} if rank else {}, fits=4)
        trainer = fit(model, DATA[rank], OOMSplit(), **parallel("ddp"))
        assert trainer.callback_metrics["grad/oom_events"] == 2
        return weights(model)

    assert_all_learned(on_ranks(2, run))


def test_a_healthy_run_with_a_collective_runs_each_batch_once():
    def run(rank):
        model = Calling(first_at=1)
        fit(model, DATA[rank], OOMSplit(), **parallel("ddp"))
        assert model.entered == 4
        return weights(model)

    assert_all_learned(on_ranks(2, run))


@pytest.mark.parametrize("window", [1, 2])
def test_a_failure_in_the_very_batch_that_first_makes_a_collective(window):
    """In mid-window, that one batch is dropped."""

    def run(rank):
        model = Calling(first_at=1)
        short_at(model, {1: "forward", 3: "backward"} if rank else {}, fits=4)
        fit(model, DATA[rank], OOMSplit(), accumulate_grad_batches=window, **parallel("ddp"))
        return weights(model)

    assert_all_learned(on_ranks(2, run), STEPS if window == 1 else [STEPS[0], STEPS[2] + STEPS[3]])


class Sharing(Regressor):
    """From batch `first_at` on, each rank's loss depends on all ranks' first layers."""

    def __init__(self, first_at):
        super().__init__()
        self.first_at = first_at

    def training_step(self, batch, batch_idx):
        hidden = self.middle(torch.tanh(self.first(batch[0])))
        if batch_idx >= self.first_at:
            hidden = hidden + self.all_gather(hidden, sync_grads=True).mean(0)
        return F.mse_loss(self.last(torch.tanh(hidden)), batch[1])


class SharingItsOutput(Sharing):
    """The gradient crosses the collective before it reaches any parameter."""

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        if batch_idx >= self.first_at:
            output = output + self.all_gather(output, sync_grads=True).mean(0)
        return F.mse_loss(output, batch[1])


@pytest.mark.parametrize(("make", "layer"), [(Sharing, "first"), (SharingItsOutput, "last")])
@pytest.mark.parametrize(("first_at", "kept"), [(0, [1, 2]), (1, [2])])
def test_a_rank_that_fails_after_the_first_collective_leaves_no_gradient_with_its_peers(first_at, kept, make, layer):
    """The peer has come through, with half of a gradient that the two share. In mid-window, the window goes too."""

    def run(rank):
        ours, stock = make(first_at), make(0)
        short_at(ours, {first_at: "backward"} if rank else {}, layer=getattr(ours, layer))
        fit(ours, DATA[rank][:3], OOMSkip(), accumulate_grad_batches=3, **parallel("ddp"))
        fit(stock, [DATA[rank][index] for index in kept], accumulate_grad_batches=len(kept), **parallel("ddp"))
        return weights(ours), weights(stock)

    for found, wanted in on_ranks(2, run):
        assert_same_training(found, wanted, Regressor())


@pytest.mark.parametrize("at", [0, 2])
def test_send_and_recv_end_the_run_on_all_ranks_with_the_cause(at):
    def run(rank):
        def passed_on(one):
            dist.send(one, 0) if rank else dist.recv(one, 1)
            return 2 * one

        model = Calling(passed_on)
        Shortage(model, model.first, lambda index, _: rank and index == at and not time.sleep(0.3) and "forward")
        with pytest.raises(RuntimeError, match=r"(?i)out ?of ?memory.*`recv`"):
            fit(model, DATA[rank], OOMSplit(), **parallel("ddp"))

    on_ranks(2, run)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_signal_handler_and_a_thread_may_make_collectives_during_a_pass(kind, tmp_path):
    def run(rank):
        side, handled = dist.new_group(backend="gloo"), []
        signal.signal(signal.SIGUSR2, lambda *_: handled.append(dist.barrier()))

        class Interrupted(Regressor):
            def training_step(self, batch, batch_idx):
                if batch_idx == 1:
                    signal.raise_signal(signal.SIGUSR2)
                    state = {"ones": torch.ones(3)}
                    distributed_checkpoint.async_save(
                        state, checkpoint_id=tmp_path / "saved", process_group=side
                    ).result()
                return self.loss(batch)

        model = Interrupted()
        short_at(model, {2: "forward"} if rank else {}, fits=4)
        trainer = fit(model, DATA[rank], OOMSplit(), **parallel(kind, model))
        assert len(handled) == 1
        # Under DDP, neither was taken for the pass's own, so the rank that failed has split alone.
        assert trainer.callback_metrics["grad/split_batches"] == (1 if kind == "ddp" else 2)
        return weights(model)

    assert_all_learned(on_ranks(2, run))
    assert (tmp_path / "saved" / ".metadata").exists()


def test_sigterm_inside_training_step_ends_the_run_as_it_does_without_the_callback():
    def run(rank):
        class Terminated(Regressor):
            def training_step(self, batch, batch_idx):
                if batch_idx == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                return self.loss(batch)

        steps = []
        for callbacks in ([], [OOMSplit()]):
            model = Terminated()
            with pytest.raises(SystemExit):
                fit(model, DATA[rank], *callbacks, **parallel("ddp"))
            steps.append(model.global_step)
        return steps

    assert on_ranks(2, run) == [[2, 2]] * 2


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_slurms_signal_inside_a_pass_saves_a_checkpoint_and_requeues_the_job(phase):
    def run(rank):
        class Preempted(Regressor):
            def training_step(self, batch, batch_idx):
                loss = self.loss(batch)
                if batch_idx == 2 and phase == "forward":
                    signal.raise_signal(signal.SIGUSR1)
                elif batch_idx == 2:
                    loss.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
                return loss

        os.environ.update(SLURM_JOB_ID="7")
        model, pieces = Preempted(), (GradKit(), GradientReport(print_summary=False))
        trainer = make_trainer(*pieces, logger=MemoryLogger(), **parallel("ddp"))
        signal.signal(signal.SIGUSR1, trainer._signal_connector._slurm_sigusr_handler_fn)
        with patch.object(signal_connector, "call", return_value=0) as scontrol:
            trainer.fit(model, loader(DATA[rank]))
        return weights(model), [each.args for each in scontrol.call_args_list]

    (trained, calls), (other, _) = on_ranks(2, run)
    assert calls == [(["scontrol", "requeue", "7"],)]
    assert_all_learned([trained, other])
    saved = torch.load("hpc_ckpt_1.ckpt")
    assert saved["global_step"] == 2
    assert_all_learned([flat(saved["state_dict"].values())], STEPS[:2])


def test_a_post_accumulate_hook_never_sees_a_missing_gradient():
    def run(rank):
        model, norms = Regressor(), []
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: norms.append(p.grad.norm()))
        short_at(model, {0: "forward", 1: "backward", 3: "backward"} if rank else {}, layer=model.middle, fits=4)
        fit(model, DATA[rank], OOMSplit(), **parallel("ddp", **TINY_BUCKETS))
        return weights(model)

    assert_all_learned(on_ranks(2, run))


@pytest.mark.parametrize("window", [1, 2])
def test_a_collective_that_cannot_be_followed_turns_recovery_off_with_a_warning(window):
    """So it is on a GPU before torch 2.10."""

    class Gathering(Regressor):
        def loss(self, batch):
            self.all_gather(batch[1])
            return super().loss(batch)

    def run(rank):
        model = Gathering()
        old = patch("lightning_gradkit.trainer.recovery.why_no_stand_ins", return_value="Upgrade")
        with pack_warnings() as texts, old:
            fit(model, regression(8)[rank::2], OOMSplit(), accumulate_grad_batches=window, **parallel("ddp"))
        return weights(model), ["a lack of memory ends the run: Upgrade" in text for text in texts]

    exact = plain_torch(Regressor(), in_windows(regression(8), 2 * window))
    for rank, (trained, warned) in enumerate(on_ranks(2, run)):
        assert_same_training(trained, exact, Regressor())
        assert warned == [True] * (rank == 0)
