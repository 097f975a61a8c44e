"""A run, as a checkpoint has it."""

import posixpath
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from lightning_gradkit.core.state import CHECKPOINT_KEY, RunState
from lightning_gradkit.report.history import Histories
from lightning_gradkit.report.run import DETAILS_KEY, Details, Run
from lightning_gradkit.report.unpickling import SavedFile

# Where the checkpoints that are folders keep the callbacks' states: FSDP's, and DeepSpeed's up to stage 2 and at 3.
_IN_A_FOLDER = (
    "meta.pt",
    "checkpoint/mp_rank_00_model_states.pt",
    "checkpoint/zero_pp_rank_0_mp_rank_00_model_states.pt",
)
_HISTORIES = "histories"


def load_run(path: str) -> Run:
    """Raises a ValueError that says what is wrong with the file, and what to do."""
    saved = _read(path)
    if _HISTORIES in saved:
        Histories.check(saved[_HISTORIES], "The checkpoint's GradientReport state")
    if not saved.get(_HISTORIES, {}).get(_HISTORIES):
        raise ValueError(
            "It has no history. Train for at least a step with GradKit() or GradientReport() among the callbacks, "
            "and save without `save_weights_only`."
        )
    histories, details, state = Histories(), Details(), RunState()
    histories.load_state_dict(saved[_HISTORIES][_HISTORIES])
    details.load_checkpoint(saved)
    state.load_state_dict(saved.get(CHECKPOINT_KEY, state.state_dict()))
    title = f"{details.model.name}, {path}" if details.model.name else path
    return Run(title, state.stats, histories.by_suffix, details.curves, details.model)


def _read(path: str) -> dict[str, Any]:
    try:
        files = get_filesystem(path)
        if files.isdir(path):
            inside = [posixpath.join(path, name) for name in _IN_A_FOLDER]
            path = next(filter(files.isfile, inside), path)
        file = files.open(path, "rb")
    except FileNotFoundError:
        raise ValueError("There is no such file. Check the path.") from None
    except IsADirectoryError:
        raise ValueError("It is a folder, and no sharded checkpoint. Name a .ckpt file.") from None
    except (OSError, ImportError) as error:
        raise ValueError(f"It can't be opened: {error}.") from None
    with file:
        try:
            return _report_states(SavedFile(file))
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(
                f"It is damaged, or is no checkpoint ({type(error).__name__}: {str(error)[:100]}). Use another copy "
                "of the file, or an earlier one."
            ) from None


def _report_states(saved: SavedFile) -> dict[str, Any]:
    checkpoint = saved.content if isinstance(saved.content, dict) else {}
    states = {key: checkpoint[key] for key in (CHECKPOINT_KEY, DETAILS_KEY) if key in checkpoint}
    # A subclass is stored under its own name, so the state is known by its keys. GradKit holds its members' states.
    listed = [state for state in checkpoint.get("callbacks", {}).values() if isinstance(state, dict)]
    for state in (*(each.get("GradientReport") for each in listed), *listed):
        if isinstance(state, dict) and {_HISTORIES, "format_version"} <= state.keys():
            states[_HISTORIES] = state
    return {key: saved.with_tensors(state) for key, state in states.items()}
