"""Finding a run's folder, and writing files wherever Lightning can, object stores included."""

import itertools
import posixpath
import re
import uuid

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import warn


def run_folder(trainer: Trainer, control: ControlGroup) -> str:
    """The first logger's folder for this run, or without a logger the Trainer's. Every rank must call this."""
    return control.gather(_folder_of(trainer) if control.rank == 0 else "")[0]


def _folder_of(trainer: Trainer) -> str:
    logger = trainer.logger
    try:
        if logger is None or logger.log_dir:
            return str(logger.log_dir if logger else trainer.default_root_dir)
        if not (logger.save_dir or is_a(logger, "MLFlowLogger", "WandbLogger", "CometLogger")):
            return trainer.default_root_dir
        # W&B, MLflow and Comet give all runs one `save_dir`. W&B has a version only once its run has begun.
        getattr(logger, "experiment", None)
        parts = [re.sub(r"[/\\]|^\.+$", "_", str(part)) for part in (logger.name, logger.version) if part is not None]
        return posixpath.join(logger.save_dir or trainer.default_root_dir, *parts)
    except Exception as error:
        warn(f"{type(logger).__name__} could not name its folder: {error!r}. Using {trainer.default_root_dir}.")
        return trainer.default_root_dir


def write_atomically(folder: str, name: str, content: bytes) -> str:
    """Write under a passing name and rename, so that a crash never leaves half a file. Returns the path."""
    files = get_filesystem(folder)
    path = posixpath.join(folder, name)
    partial = posixpath.join(folder, f".{uuid.uuid4().hex}.part")
    files.makedirs(folder, exist_ok=True)
    try:
        files.pipe_file(partial, content)
        files.mv(partial, path)
    finally:
        if files.exists(partial):
            files.rm(partial)
    return path


def unused_name(folder: str, stem: str, extension: str) -> str:
    """Runs may share a folder, as the folds of a cross-validation without a logger do."""
    files = get_filesystem(folder)
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{extension}" for number in itertools.count(1))
    return next(name for name in names if not files.exists(posixpath.join(folder, name)))


def read_bytes(path: str) -> bytes:
    return get_filesystem(path).cat_file(path)  # type: ignore[no-any-return]
