"""The whole run in a short table and on one page."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_gradkit.callbacks.base import Watcher, refuse_several
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.model.groups import GroupsArgument, parse_groups
from lightning_gradkit.model.parameters import Grouping
from lightning_gradkit.report import page, summary
from lightning_gradkit.report.history import Histories
from lightning_gradkit.report.stage import ReportStage
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.files import run_folder, write_atomically
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_int
from lightning_gradkit.utils.versions import with_version

FILE_NAME = "gradient_report.html"


class GradientReport(Watcher):
    """At the end of `fit`, or on a crash, prints a summary and writes `gradient_report.html`.

    The charts need matplotlib; without it the page has its findings and tables.

    Args:
        groups: Name patterns, each its own group, or a mapping from a group's name to its patterns.
            The default is one group for each block of the model.
        dirpath: The page's folder. The default is the logger's.
        print_summary: Print the table.
        update_ratio_every_n_steps: How often to measure update ratios, which holds a copy of the weights
            for one step. None for never.

    Attributes:
        findings: After the run, on rank 0, what deserves a look, in plain words.
        path: After the run, on rank 0, where the page is.
    """

    _needs_timer = True

    def __init__(
        self,
        groups: GroupsArgument = None,
        dirpath: str | os.PathLike | None = None,  # type: ignore[type-arg]
        print_summary: bool = True,
        update_ratio_every_n_steps: int | float | None = 100,
    ) -> None:
        self.groups = parse_groups("groups", groups)
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self.print_summary = print_summary
        every = update_ratio_every_n_steps
        self.update_ratio_every_n_steps = None if every is None else check_int("update_ratio_every_n_steps", every)
        self._forget_run()

    @override
    def state_dict(self) -> dict[str, Any]:
        self._flush()
        return with_version(histories=self._histories.state_dict())

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        self._histories.load_state_dict(state_dict["histories"])
        self._used = False

    def _check_state(self, state: Mapping[str, Any]) -> None:
        Histories.check(state, "The checkpoint's GradientReport state")

    def _forget_run(self) -> None:
        self._histories = Histories()
        self.findings: list[str] = []
        self.path: str | None = None

    def _prepare(self, trainer: Trainer, pieces: Sequence[Piece], patches: Patches) -> None:
        refuse_several(pieces, GradientReport)

    def _watch(self, context: RunContext) -> Stage:
        folder = self.dirpath or run_folder(context.trainer, context.control)
        grouping = Grouping(context.backend.parameters, self.groups)
        deliver = partial(self._deliver, folder)
        return ReportStage(context, self._histories, grouping, self.update_ratio_every_n_steps, deliver)

    def _deliver(self, folder: str, run: summary.Run) -> None:
        self.findings = summary.findings(run)
        try:
            self.path = write_atomically(folder, FILE_NAME, page.render(run).encode(errors="replace"))
        except Exception as failure:  # the summary is still worth printing
            warn(f"GradientReport could not write its page to {folder}: {failure!r}. Check `dirpath`.")
        if self.print_summary:
            _print(summary.as_text(run) + (f"\n  Full report: {self.path}" if self.path else ""))


def _print(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except (OSError, ValueError) as error:
        # The text is still in the stream's buffer, where it would fail again as Python exits.
        with suppress(OSError, ValueError, AttributeError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        warn(f"GradientReport could not print its summary to standard output: {error!r}.")
