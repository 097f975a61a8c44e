"""The places where the pack enters Lightning's training loop.

No public hook can catch an error, skip a step or move a window's edge. These methods can, and they
are wrapped on the instances of one Trainer, for the length of one `fit`.
"""

from collections.abc import Callable
from functools import reduce

import lightning
from torch.nn.parallel import DistributedDataParallel

from lightning_gradkit.utils.patches import Patches

_EPOCH = "fit_loop.epoch_loop"
_AUTOMATIC = f"{_EPOCH}.automatic_optimization"

SEAMS = {
    "fit": "fit_loop.run",
    "train_start": "fit_loop.on_run_start",
    "checkpoint": "_checkpoint_connector.dump_checkpoint",
    "epoch": "fit_loop.advance",
    "epoch_end": "fit_loop.on_advance_end",
    "epoch_start": f"{_EPOCH}.reset",
    "advance": f"{_EPOCH}.advance",
    "window_is_full": f"{_EPOCH}._accumulated_batches_reached",
    "update_schedulers": f"{_EPOCH}.update_lr_schedulers",
    "validation": f"{_EPOCH}.val_loop.run",
    "log": f"{_EPOCH}._results.log",
    "read_logs": f"{_EPOCH}._results.metrics",
    "automatic_batch": f"{_AUTOMATIC}.run",
    "make_closure": f"{_AUTOMATIC}._make_closure",
    "manual_batch": f"{_EPOCH}.manual_optimization.run",
    "training_step": "precision_plugin.train_step_context",
    "backward": "strategy.backward",
    "before_backward": "precision_plugin.pre_backward",
    "after_backward": "precision_plugin.post_backward",
    "optimizer_step": "precision_plugin.optimizer_step",
    "after_closure": "precision_plugin._after_closure",
    "trainer_clipping": "precision_plugin._clip_gradients",
}

# Private attributes that the adapter reads or calls without wrapping them.
ALSO_USED = (
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    f"{_EPOCH}._batches_that_stepped",
    f"{_EPOCH}._num_ready_batches_reached",
    f"{_EPOCH}._should_accumulate",
    f"{_EPOCH}._update_learning_rates",
    f"{_EPOCH}.batch_progress.total.ready",
    f"{_EPOCH}.manual_optimization.on_run_end",
    f"{_AUTOMATIC}._on_before_zero_grad",
    f"{_AUTOMATIC}._optimizer_zero_grad",
    f"{_EPOCH}.manual_optimization.optim_step_progress.total.completed",
    f"{_AUTOMATIC}.optim_progress.optimizer.step.total.completed",
    f"{_AUTOMATIC}._skip_backward",
    f"{_AUTOMATIC}.output_result_cls.from_training_step_output",
    "strategy._lightning_optimizers",
    "_signal_connector._slurm_sigusr_handler_fn",
    "_logger_connector.update_train_step_metrics",
    "_logger_connector._callback_metrics",
    "_logger_connector._progress_bar_metrics",
)


def check_seams(trainer: lightning.Trainer) -> None:
    for path in (*SEAMS.values(), *ALSO_USED):
        try:
            reduce(getattr, path.split("."), trainer)
        except AttributeError:
            raise RuntimeError(
                f"lightning_gradkit needs `Trainer.{path}`, which Lightning {lightning.__version__} does not have. "
                "Upgrade lightning-gradkit, or install a Lightning release that it is tested with (2.5 or 2.6)."
            ) from None


def wrap_seam(patches: Patches, trainer: lightning.Trainer, seam: str, wrapper: Callable[..., object]) -> None:
    *owner, name = SEAMS[seam].split(".")
    patches.wrap(reduce(getattr, owner, trainer), name, wrapper)


def wrap_own_step(patches: Patches, trainer: lightning.Trainer, wrapper: Callable[..., object]) -> None:
    """Wrap `training_step` inside DDP's forward pass, which then talks to the other ranks as ever, or with no wrapper.

    Under DDP, evaluation steps come through it too.
    """
    strategy = trainer.strategy
    if isinstance(strategy.model, DistributedDataParallel):
        patches.wrap(strategy.model, "_run_ddp_forward", wrapper)
    elif strategy.model is trainer.lightning_module:
        patches.wrap(strategy, "training_step", wrapper)
