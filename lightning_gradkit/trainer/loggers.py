"""Writing to the Trainer's loggers without ever ending the run."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import accumulate
from urllib.parse import urlparse

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.patches import Patches


class LoggerWriter:
    """Collects a batch's scalars into one row for each logger. Only rank 0 writes."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer = trainer
        self._rows: dict[int, dict[str, float]] = {}
        self._failed: set[int] = set()
        for logger in filter(_stores_tags_as_paths, trainer.loggers):
            patches.wrap(logger, "log_metrics", _PathTags(partial(_logged_names, trainer)).log_metrics)

    def add(self, scalars: Mapping[str, float], step: int) -> None:
        if scalars:
            self._rows.setdefault(step, {}).update(scalars)

    def flush(self) -> None:
        rows, self._rows = self._rows, {}
        for step, row in rows.items():
            self.for_each_logger(partial(_log_row, row, step))

    def for_each_logger(self, write: Callable[[Logger], None]) -> None:
        if not self._trainer.is_global_zero:
            return
        for logger in self._trainer.loggers:
            try:
                write(logger)
            except Exception as error:
                if id(logger) not in self._failed:
                    self._failed.add(id(logger))
                    warn(
                        f"Writing gradient metrics to {type(logger).__name__} failed: {error!r}. Training goes on, "
                        "and further failures of this logger are not reported."
                    )


def _log_row(row: Mapping[str, float], step: int, logger: Logger) -> None:
    logger.log_metrics(dict(row), step)


def _stores_tags_as_paths(logger: Logger) -> bool:
    return is_a(logger, "MLFlowLogger") and urlparse(getattr(logger, "_tracking_uri", "")).scheme in ("", "file")


def _logged_names(trainer: Trainer) -> list[str]:
    """The tags of the user's `self.log` calls so far, whether or not they have been written."""
    return [result.meta.name for result in trainer.fit_loop.epoch_loop._results.values() if not result.meta.forked]


class _PathTags:
    """MLflow's file store makes `a/b` a file in the folder `a`, so it can't also hold a tag `a`.

    Where two tags collide, the user's keeps its name if it was known first, and the other gets another.
    """

    def __init__(self, users_tags: Callable[[], Iterable[str]]) -> None:
        self._users_tags = users_tags
        self._names: dict[str, str] = {}
        self._folders: set[str] = set()
        self._warned = False

    def log_metrics(self, original: Callable[..., None], metrics: Mapping[str, float], step: int | None = None) -> None:
        for tag in (*self._users_tags(), *metrics):
            if tag not in self._names:
                self._names[tag] = self._free_name(tag)
        original({self._names[tag]: value for tag, value in metrics.items()}, step)

    def _free_name(self, tag: str) -> str:
        files = set(self._names.values())
        name = tag.replace("/", ".") if files.intersection(_folders_of(tag)) else tag
        name = f"{name}.value" if name in self._folders else name
        self._folders.update(_folders_of(name))
        if name != tag and not self._warned:
            self._warned = True
            warn(
                f"MLFlowLogger's file store can't hold one tag inside another, so {tag!r} is written as {name!r}, "
                "and others like it alike. Rename your own tag, or use a database as the store."
            )
        return name


def _folders_of(tag: str) -> list[str]:
    return list(accumulate(tag.split("/")[:-1], lambda parent, part: f"{parent}/{part}"))
