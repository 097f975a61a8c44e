"""Noticing that a rule which learns from past norms keeps a gradient next to zero."""

from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.utils.messages import Notices

LEAST_FACTOR, PATIENCE = 0.01, 200


class ThrottleWatch(Stage):
    """Stands in for the rule's own stage."""

    def __init__(self, rule: Stage, name: str, notices: Notices) -> None:
        self._rule, self._name, self._notices = rule, name, notices
        self._streaks: dict[str, int] = {}

    def clip(self, step: Step) -> None:
        self._rule.clip(step)

    def on_record(self, record: StepRecord) -> None:
        if (factor := record.metrics.get("factor")) is None:
            return
        if factor >= LEAST_FACTOR:
            self._streaks[record.suffix] = 0
        elif record.suffix in self._streaks:  # what has cut that much from the start is a fixed limit
            self._streaks[record.suffix] += 1
        if self._streaks.get(record.suffix) == PATIENCE:
            self._notices.warn_once(
                "throttled",
                f"For {PATIENCE} steps in a row, up to step {record.step}, clipping has cut a gradient to under "
                f"{LEAST_FACTOR:.0%} of its size. {self._name} may have learned its limit from smaller gradients, as "
                "of a warm-up or an earlier task, and takes thousands of steps to raise it. If the loss has stalled, "
                "use GradientNormClipping in its place.",
            )
