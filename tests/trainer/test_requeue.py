"""SLURM's signal to save a checkpoint and requeue the job, which can come at any moment."""

import os
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector

import lightning_gradkit as kit
from tests.helpers import Regressor, adamw, fit, flat, loader, regression, weights
from tests.ranks import on_ranks, parallel


class Preempted(Regressor):
    """Gets the signal in the hook `where`, in the batch `index`."""

    def __init__(self, where=None, index=2):
        super().__init__()
        self.where, self.index = where, index
        self.using(self.optimizer)

    def optimizer(self, parameters):
        optimizer = adamw()(parameters)
        optimizer.register_step_post_hook(lambda *_: self.visit("step"))
        return optimizer

    def visit(self, where):
        if (where, self.trainer.fit_loop.epoch_loop.batch_idx) == (self.where, self.index):
            signal.raise_signal(signal.SIGUSR1)

    def training_step(self, batch):
        self.visit("forward")
        return self.loss(batch)

    def validation_step(self, batch):
        self.visit("validation")
        self.saved_in_validation = Path("hpc_ckpt_1.ckpt").exists()


def under_slurm(size, run):
    """Each rank's result, and how often it has asked for a requeue."""

    def rank_main(rank):
        os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS=str(size), SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
        os.environ.update(SLURM_NODEID="0", SLURM_NTASKS_PER_NODE=str(size), MASTER_ADDR="127.0.0.1")
        with patch.object(signal_connector, "call", return_value=0) as scontrol:
            return run(rank), scontrol.call_count

    return on_ranks(size, rank_main)


def assert_saved(steps, wanted):
    (path,) = Path().glob("hpc_ckpt_*")
    saved = torch.load(path)
    assert saved["global_step"] == steps
    assert torch.equal(flat(saved["state_dict"].values()), wanted)


@pytest.mark.parametrize("where", ["forward", "step"])
@pytest.mark.parametrize("index", [2, 4])
@pytest.mark.parametrize("validates", [False, True])
def test_it_waits_for_the_end_of_the_batch_and_the_resumed_run_is_the_same(where, index, validates):
    def train(model, batches, *more, **options):
        options["val"] = loader(batches) if validates else None
        plugins = [kit.GradKitPrecision("bf16-true"), *more]
        fit(model, batches, kit.GradientGuard(), kit.DivergenceRollback(), plugins=plugins, **options)
        return weights(model)

    def run(_):
        whole = train(Preempted(where, index), batches, SLURMEnvironment())
        return whole, train(Preempted(), batches, SLURMEnvironment(), ckpt_path="hpc", max_epochs=1)

    batches = regression(1) * 5  # a resumed loader starts anew
    (((whole, resumed), requeues),) = under_slurm(1, run)
    assert requeues == 1
    assert torch.equal(resumed, whole)
    assert_saved(
        index + 1, under_slurm(1, lambda _: train(Preempted(), batches[: index + 1], default_root_dir="new"))[0][0]
    )


@pytest.mark.parametrize("second", [("forward", 2), ("step", 2), ("forward", 3), (None, 0)])
def test_all_ranks_save_once_and_together_wherever_each_gets_it(second):
    def run(rank):
        model, options = Preempted(*second) if rank else Preempted("step", 2), parallel("ddp")
        fit(model, regression(5, seed=rank), kit.GradientGuard(), plugins=SLURMEnvironment(), **options)
        return model.global_step

    def stock(rank):
        fit(model := Preempted(), regression(5, seed=rank)[:3], **parallel("ddp"))
        return weights(model)

    wanted = on_ranks(2, stock)[0]
    assert under_slurm(2, run) == [(5, 1), (5, 0)]
    assert_saved(3, wanted)


@pytest.mark.parametrize(("index", "interval"), [(2, 3), (4, 5)])
def test_the_validation_that_was_due_runs_after_the_resume(index, interval):
    def run(_):
        for model, path in (Preempted("forward", index), None), (Preempted(), "hpc"):
            options = {"val": loader(regression(2)), "val_check_interval": interval, "plugins": SLURMEnvironment()}
            fit(model, regression(5), kit.GradientGuard(), ckpt_path=path, **options)
        return hasattr(model, "saved_in_validation")

    assert under_slurm(1, run) == [(True, 1)]


def test_it_is_answered_if_sigterm_follows_in_the_same_batch():
    class Terminated(Preempted):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                signal.raise_signal(signal.SIGTERM)

    def run(_):
        with pytest.raises(SystemExit):
            fit(model := Terminated("forward"), regression(5), kit.GradientGuard(), plugins=SLURMEnvironment())
        return weights(model)

    ((trained, requeues),) = under_slurm(1, run)
    assert requeues == 1
    assert_saved(3, trained)


@pytest.mark.parametrize("where", ["forward", "validation"])
def test_it_does_not_wait_for_a_validation(where):
    def run(_):
        model, options = Preempted(where), {"val": loader(regression(1)), "val_check_interval": 3}
        fit(model, regression(4), kit.GradientGuard(), plugins=SLURMEnvironment(), num_sanity_val_steps=1, **options)
        return model.saved_in_validation, "_slurm_sigusr_handler_fn" in vars(model.trainer._signal_connector)

    assert under_slurm(1, run) == [((True, False), 1)]
