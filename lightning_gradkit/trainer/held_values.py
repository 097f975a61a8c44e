"""Showing values that `self.log` is holding back to code that reads `trainer.callback_metrics` in the same batch."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.trainer.deferred_logs import reduction_in


class HeldValues:
    """Has the latest value under each name, which in a split is that of the latest chunk."""

    def __init__(self, trainer: Trainer) -> None:
        self._results, self._connector = trainer.fit_loop.epoch_loop._results, trainer._logger_connector
        self._values: dict[str, Tensor] | None = None
        self._seeded: list[str] = []

    def __enter__(self) -> None:
        self._values = {}

    def __exit__(self, *_: object) -> None:
        for name in self._seeded:
            self._connector._callback_metrics.pop(name, None)
        self._values, self._seeded = None, []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note(self, original: Callable[..., None], fx: str, name: str, value: object, **options: Any) -> None:
        original(fx, name, value, **options)
        if self._values is None or not isinstance(value, Tensor) or not options["on_step"]:
            return
        shown = dict.fromkeys([name, f"{name}_step"] if options["on_epoch"] else [name], self._shown(value, options))
        self._values.update(shown)
        if not self._results:  # Lightning does not ask an empty collection
            self._seeded += shown.keys() - self._connector._callback_metrics.keys()
            self._connector._callback_metrics.update(shown)

    def read(self, original: Callable[..., Any], *args: object, **kwargs: object) -> object:
        metrics = original(*args, **kwargs)
        metrics["callback"].update(self._values or {})
        return metrics

    def _shown(self, value: Tensor, options: dict[str, Any]) -> Tensor:
        return value.detach()


class SyncedValues(HeldValues):
    """For a pass that all ranks run together. A scheduler that reads a synced value must get the same one on each."""

    @override
    def _shown(self, value: Tensor, options: dict[str, Any]) -> Tensor:
        if not options["sync_dist"] or options["rank_zero_only"]:
            return value.detach()
        # As in Lightning, since the ranks may log it in different dtypes.
        wide = value.detach().to(value.dtype if value.dtype is torch.float64 else torch.float32, copy=True)
        return options["sync_dist_fn"](wide, reduce_op=reduction_in(options), group=options["sync_dist_group"])  # type: ignore[no-any-return]
