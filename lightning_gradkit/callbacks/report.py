"""The whole run in a short table and on one page."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_gradkit.callbacks.base import Watcher, refuse_several
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.model.groups import GroupsArgument, parse_groups
from lightning_gradkit.model.parameters import Grouping
from lightning_gradkit.report import page, summary
from lightning_gradkit.report.findings import findings
from lightning_gradkit.report.history import Histories
from lightning_gradkit.report.run import DETAILS_KEY, Details, Run
from lightning_gradkit.report.stage import ReportStage
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.files import run_folder, write_atomically
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_int, check_positive
from lightning_gradkit.utils.versions import with_version

FILE_NAME = "gradient_report.html"


class GradientReport(Watcher):
    """Keeps `gradient_report.html` up to date during `fit`, and prints a summary at its end or on a crash.

    The charts need matplotlib; without it the page has its findings and tables.

    Args:
        groups: Name patterns, each its own group, or a mapping from a group's name to its patterns.
            The default is one group for each block of the model.
        dirpath: The page's folder. The default is the logger's.
        print_summary: Print the table.
        update_ratio_every_n_steps: How often to measure update ratios, which holds a copy of the weights
            for one step. None for never.
        refresh_seconds: How often to write the page during the run. None writes it only at the end.

    Attributes:
        findings: On rank 0, as of the latest page: what deserves a look and what to try, in plain words.
        path: On rank 0, where the page is, once one has been written.
    """

    _needs_timer = True
    _bundled_as = "GradientReport"
    _keeps_own_run = False

    def __init__(
        self,
        groups: GroupsArgument = None,
        dirpath: str | os.PathLike | None = None,  # type: ignore[type-arg]
        print_summary: bool = True,
        update_ratio_every_n_steps: int | float | None = 100,
        refresh_seconds: float | None = 300,
    ) -> None:
        self.groups = parse_groups("groups", groups)
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self.print_summary = print_summary
        every = update_ratio_every_n_steps
        self.update_ratio_every_n_steps = None if every is None else check_int("update_ratio_every_n_steps", every)
        seconds = refresh_seconds
        self.refresh_seconds = None if seconds is None else check_positive("refresh_seconds", seconds, allow_inf=True)
        self._forget_run()

    @override
    def state_dict(self) -> dict[str, Any]:
        self._flush()
        return with_version(histories=self._histories.state_dict())

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        if not self._keeps_own_run:
            self._histories.load_state_dict(state_dict["histories"])
            self._used = False

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._keeps_own_run = False

    def _note_evaluated(self, checkpoint: Mapping[str, Any], *, is_own: bool) -> None:
        """`test(ckpt_path="best")` does not take back the steps after that checkpoint, so their history stays."""
        super()._note_evaluated(checkpoint, is_own=is_own)
        self._keeps_own_run = self._used and not is_own

    def _check_state(self, state: Mapping[str, Any]) -> None:
        Histories.check(state, "The checkpoint's GradientReport state")

    def _check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        super()._check_checkpoint(checkpoint)
        Details.check(checkpoint)

    def _save_run_state(self, checkpoint: dict[str, Any]) -> None:
        super()._save_run_state(checkpoint)
        checkpoint[DETAILS_KEY] = self._details.state_dict()

    def _load_run_state(self, checkpoint: Mapping[str, Any]) -> None:
        super()._load_run_state(checkpoint)
        if not self._keeps_own_run:
            self._details.load_checkpoint(checkpoint)

    def _forget_run(self) -> None:
        self._histories, self._details = Histories(), Details()
        self._refresh_has_failed = False
        self.findings: list[str] = []
        self.path: str | None = None

    def _prepare(self, trainer: Trainer, pieces: Sequence[Piece], patches: Patches) -> None:
        refuse_several(pieces, GradientReport)
        self._keeps_own_run = False  # an evaluation that fails has no teardown

    def _watch(self, context: RunContext) -> Stage:
        folder = self.dirpath or run_folder(context.trainer, context.control)
        grouping = Grouping(context.backend.parameters, self.groups)
        deliver = partial(self._deliver, folder)
        every, seconds = self.update_ratio_every_n_steps, self.refresh_seconds or math.inf
        return ReportStage(context, self._histories, self._details, grouping, every, seconds, deliver)

    def _deliver(self, folder: str, run: Run) -> None:
        self.findings = [str(finding) for finding in findings(run)]
        written = self._write(folder, run)
        if self.print_summary and not run.is_live:
            _print(summary.as_text(run) + (f"\n  Full report: {self.path}" if written else ""))

    def _write(self, folder: str, run: Run) -> bool:
        try:
            self.path = write_atomically(folder, FILE_NAME, page.render([run], self.refresh_seconds))
        except Exception as failure:  # the summary is still worth printing, and the next write may succeed
            if not (run.is_live and self._refresh_has_failed):
                warn(f"GradientReport could not write its page to {folder}: {failure!r}. Check `dirpath`.")
            self._refresh_has_failed |= run.is_live
            return False
        return True


def _print(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except (OSError, ValueError) as error:
        # The text is still in the stream's buffer, where it would fail again as Python exits.
        with suppress(OSError, ValueError, AttributeError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        warn(f"GradientReport could not print its summary to standard output: {error!r}.")
