"""The whole run in a short table and on one page."""

import os
import sys
from typing import Any

from typing_extensions import override

from lightning_gradkit.callbacks.base import GradKitCallback, Interval
from lightning_gradkit.core.stats import Record
from lightning_gradkit.core.timer import PhaseTimer
from lightning_gradkit.model.groups import GroupsArgument, parse_groups
from lightning_gradkit.model.parameters import Grouping, UnusedParameters
from lightning_gradkit.report import page, summary
from lightning_gradkit.report.history import History
from lightning_gradkit.report.metrics import by_group, update_ratios
from lightning_gradkit.step.context import Batch, Step
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.files import write_atomically
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.validation import check_int
from lightning_gradkit.utils.versions import check_version, with_version

FILE_NAME = "gradient_report.html"


class GradientReport(GradKitCallback):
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

    _watches_only = True
    _run_attributes = ("_grouping",)
    _histories: dict[str, History]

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
        self._settled_ledger()
        return with_version(histories={suffix: history.state_dict() for suffix, history in self._histories.items()})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "The checkpoint's GradientReport state")
        self._histories = {suffix: History.from_state(state) for suffix, state in state_dict["histories"].items()}
        self._used = False

    def _forget_run(self) -> None:
        self._histories = {}
        self.findings: list[str] = []
        self.path: str | None = None

    def _stage_attach(self) -> None:
        self._refuse_company(GradientReport, "GradientReport")

    def _stage_start(self) -> None:
        pipeline, host = self._pipeline, self._pipeline.host
        self._grouping = Grouping(pipeline.catalogue, self.groups)
        self._folder = self.dirpath or host.output_folder()
        self._cadence = Interval(self.update_ratio_every_n_steps or 100, host.log_step)
        self._oom_events = pipeline.ledger.counts["oom_events"]
        pipeline.clock = pipeline.clock or PhaseTimer(host.device)
        pipeline.never_reached = pipeline.never_reached or UnusedParameters(pipeline.catalogue.parameters)
        sizes = pipeline.catalogue.sizes(pipeline.sharding, host.device)
        self._sizes = {group: sum(sizes[name] for name in names) for group, names in self._grouping.names.items()}

    def _stage_measure(self, step: Step) -> None:
        step.watch_norms()
        history = self._histories.get(step.record.suffix)
        if self._cadence.due(step) or (history is not None and not history.latest["weight_norm"]):
            step.watch_weights(update=self.update_ratio_every_n_steps is not None)

    def _stage_recorded(self, record: Record) -> None:
        figures = record.figures
        groups = self._grouping.positions(record.names, record.suffix)
        if record.suffix not in self._histories:
            self._histories[record.suffix] = History(
                list(groups if record.suffix else self._grouping.names), record.step
            )
        history = self._histories[record.suffix]
        history.add(record, by_group(figures["norms"], groups) if "norms" in figures else {})
        if "weight_norms" in figures and not record.skipped:
            history.latest["weight_norm"] = by_group(figures["weight_norms"], groups)
            if "update_norms" in figures:
                history.latest["update_ratio"] = update_ratios(figures["update_norms"], figures["weight_norms"], groups)

    def _stage_batch_end(self, batch: Batch) -> None:
        events = self._pipeline.ledger.counts["oom_events"]
        if events > self._oom_events and self._histories:
            for history in self._histories.values():
                history.add_out_of_memory(self._pipeline.ledger.events[-1]["step"], events - self._oom_events)
            self._oom_events = events

    def _stage_fit_end(self, error: BaseException | None) -> None:
        pipeline = self._pipeline
        unreached: list[str] = []
        # Under FSDP1 only all ranks together know, and after an error the others may be gone.
        if pipeline.never_reached and not (error and strategies.is_flat_sharded(pipeline.host.strategy)):
            unreached = pipeline.never_reached.names(None if error else pipeline.ranks)
        if pipeline.ranks.rank != 0:
            return
        ending = None if error is None else f"{type(error).__name__}: {str(error)[:500]}".removesuffix(": ")
        title = type(pipeline.host.module).__name__
        run = summary.Run(title, pipeline.ledger, self._histories, self._sizes, unreached, ending)
        self.findings = summary.findings(run)
        try:
            self.path = write_atomically(self._folder, FILE_NAME, page.render(run).encode(errors="replace"))
        except Exception as failure:  # it must neither fail a finished run nor hide the error that ended one
            warn(f"GradientReport could not write its page to {self._folder}: {failure!r}. Check `dirpath`.")
        if self.print_summary:
            text = summary.as_text(run) + (f"\n  Full report: {self.path}" if self.path else "")
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding), flush=True)
