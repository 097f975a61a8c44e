"""The Trainer, as the rest of the pack sees it."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import default_collate

from lightning_gradkit.batches.layout import BatchReader
from lightning_gradkit.trainer.seams import check_seams, wrap_seam
from lightning_gradkit.utils.patches import Patches


class Host:
    """Reads and drives one Trainer's fit loop. Closing `patches` leaves the Trainer as it was."""

    def __init__(self, trainer: Any) -> None:
        check_seams(trainer)
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.strategy = trainer.strategy
        self.plugin = trainer.precision_plugin
        self.patches = Patches()
        self._epoch = trainer.fit_loop.epoch_loop
        self._automatic = self._epoch.automatic_optimization

    def wrap(self, seam: str, wrapper: Callable[..., Any]) -> None:
        wrap_seam(self.patches, self.trainer, seam, wrapper)

    @property
    def device(self) -> torch.device:
        return self.strategy.root_device  # type: ignore[no-any-return]

    @property
    def log_step(self) -> int:
        """The x axis of `self.log`."""
        return self._epoch._batches_that_stepped  # type: ignore[no-any-return]

    @property
    def logs_now(self) -> bool:
        """Whether `self.log` values of this step go to the loggers."""
        every = self.trainer.log_every_n_steps
        return bool(every) and ((self.log_step + 1) % every == 0 or bool(self.trainer.fast_dev_run))

    @property
    def batches_begun(self) -> int:
        """The batches of all epochs so far, including the running one."""
        return self._epoch.batch_progress.total.ready  # type: ignore[no-any-return]

    @property
    def batch_index(self) -> int:
        return self._epoch.batch_idx  # type: ignore[no-any-return]

    @property
    def is_last_batch(self) -> bool:
        return self._epoch._num_ready_batches_reached()  # type: ignore[no-any-return]

    @property
    def accumulating(self) -> bool:
        """Whether the running batch ends without an optimizer step."""
        return self._epoch._should_accumulate()  # type: ignore[no-any-return]

    @property
    def forward_only(self) -> bool:
        """Whether the loop runs no backward pass, as in the epoch where weight averaging refreshes BatchNorm."""
        return self._automatic._skip_backward  # type: ignore[no-any-return]

    @property
    def takes_iterator(self) -> bool:
        """Whether `training_step` fetches its own batches from `dataloader_iter`."""
        return is_param_in_hook_signature(self.module.training_step, "dataloader_iter", explicit=True)

    def batch_reader(self) -> BatchReader:
        loaders = self._loaders()
        collated = all(getattr(loader, "collate_fn", None) is default_collate for loader in loaders)
        combined = self.trainer.train_dataloader is not loaders[0]
        return BatchReader(None if combined else _batch_size(loaders[0]), collated=collated, combined=combined)

    @property
    def loaders_differ(self) -> bool:
        """Whether several training loaders will, sooner or later, give batches of different sizes."""
        return len({(_batch_size(each), sized_len(getattr(each, "dataset", None))) for each in self._loaders()}) > 1

    def _loaders(self) -> list[Any]:
        return self.trainer.fit_loop._combined_loader.flattened  # type: ignore[no-any-return]

    def output_folder(self) -> str:
        """The first logger's folder. Every rank must call this."""
        return str(self.trainer.log_dir or self.trainer.default_root_dir)

    def set_estimated_steps(self, estimate: Callable[[], float]) -> None:
        """Replace `trainer.estimated_stepping_batches`. A property lives on a class, hence the subclass."""
        original = type(self.trainer)
        members = {"estimated_stepping_batches": property(lambda _: estimate()), "__module__": original.__module__}
        self.trainer.__class__ = type(original.__name__, (original,), members)
        self.patches.callback(setattr, self.trainer, "__class__", original)

    def batches_per_epoch(self) -> float:
        if self.trainer.train_dataloader is None:
            self.trainer.fit_loop.setup_data()
        return self.trainer.num_training_batches  # type: ignore[no-any-return]

    def publish(self, metrics: Mapping[str, float], *, progress_bar: bool = False) -> None:
        """Make figures visible to EarlyStopping and ModelCheckpoint, and on request to the progress bar."""
        connector = self.trainer._logger_connector
        connector._callback_metrics.update({name: torch.tensor(float(value)) for name, value in metrics.items()})
        if progress_bar:
            connector._progress_bar_metrics.update(metrics)

    def training_step(self, arguments: Mapping[str, Any]) -> Any:
        """Run `training_step` as Lightning does, through the strategy's wrapper."""
        with self._keeping_hook_name():
            output = call._call_strategy_hook(self.trainer, "training_step", *arguments.values())
        self.strategy.post_training_step()
        return output

    def bare_training_step(self, arguments: Mapping[str, Any]) -> Any:
        """Run `training_step` outside the strategy's wrapper, so that no other rank takes part."""
        with self._keeping_hook_name(), self.plugin.train_step_context():
            self.module._current_fx_name = "training_step"
            return self.module.training_step(*arguments.values())

    def empty_training_step(self) -> None:
        """Let the strategy's wrapper do its part of a forward pass, such as sharing buffers, with no batch."""
        with Patches() as patches:
            patches.set(self.module, "training_step", lambda: None)
            self.strategy.training_step()

    def zero_grad(self, optimizer: Optimizer, batch_index: int) -> None:
        self._automatic._on_before_zero_grad(optimizer)
        self._automatic._optimizer_zero_grad(batch_index, optimizer)

    def backward(self, loss: Tensor, optimizer: Optimizer) -> None:
        with self._keeping_hook_name():
            self._automatic._make_backward_fn(optimizer)(loss)

    def result(self, output: Any) -> Any:
        """Lightning's record of an output. Its `closure_loss` is divided by `accumulate_grad_batches`."""
        return self._automatic.output_result_cls.from_training_step_output(output, self.trainer.accumulate_grad_batches)

    def run_without_batch(self, *, last: bool) -> None:
        """Take the automatic loop through a batch that has no data. It steps if its window is full, or if `last`."""
        with Patches() as patches:
            if last:
                patches.set(self._epoch.batch_progress, "is_last_batch", True)
            self._automatic.run(self.trainer.optimizers[0], self.batch_index, OrderedDict())

    def step_schedulers(self) -> None:
        self._epoch._update_learning_rates(interval="step", update_plateau_schedulers=False)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Fire the user's `on_before_optimizer_step` hooks, then the clipping seam."""
        self.plugin._after_closure(self.module, optimizer)

    def abandon_manual_batch(self, *, inside_step: bool) -> None:
        """Do the bookkeeping that an exception out of a manual `training_step` has skipped."""
        if inside_step:
            self.trainer.profiler.stop("optimizer_step")
        self._epoch.manual_optimization.on_run_end()
        self.module._param_requires_grad_state = {}
        self.module._current_fx_name = None

    @contextmanager
    def _keeping_hook_name(self) -> Iterator[None]:
        """Lightning does not restore the name of the running hook after an exception."""
        name = self.module._current_fx_name
        try:
            yield
        finally:
            self.module._current_fx_name = name


def _batch_size(loader: Any) -> int | None:
    return getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def use_as_closure(closure: Any, function: Callable[[], Any]) -> Any:
    """Make Lightning's closure object run `function`, which returns a `Host.result`."""
    closure.closure = function
    return closure


def trainer_of(module: Any) -> Any:
    """The Trainer of a LightningModule, or None."""
    return getattr(module, "_trainer", None)


def call_clipping_hook(module: Any, optimizer: Optimizer, value: Any, algorithm: Any) -> None:
    call._call_lightning_module_hook(
        module.trainer,
        "configure_gradient_clipping",
        optimizer,
        gradient_clip_val=value,
        gradient_clip_algorithm=algorithm,
    )
