"""Writing to the Trainer's loggers without ever ending the run."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_gradkit.utils.messages import warn


class LoggerWriter:
    """Collects a batch's scalars into one row for each logger. Only rank 0 writes."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._rows: dict[int, dict[str, float]] = {}
        self._failed: set[int] = set()

    def add(self, scalars: Mapping[str, float], step: int) -> None:
        self._rows.setdefault(step, {}).update(scalars)

    def flush(self) -> None:
        rows, self._rows = self._rows, {}
        for step, row in rows.items():
            if row:
                self.for_each_logger(lambda logger, row=row, step=step: logger.log_metrics(dict(row), step))  # type: ignore[misc]

    def for_each_logger(self, write: Callable[[Any], None]) -> None:
        if not self._trainer.is_global_zero:
            return
        for logger in self._trainer.loggers:
            try:
                write(logger)
            except Exception as error:
                if id(logger) not in self._failed:
                    self._failed.add(id(logger))
                    warn(
                        f"Writing gradient figures to {type(logger).__name__} failed: {error!r}. Training goes on, "
                        "and further failures of this logger are not reported."
                    )
