"""What to do about a rise of the loss that a snapshot would undo."""

from enum import Enum, auto

from lightning_gradkit.diagnosis.rollback.alarm import Alarm
from lightning_gradkit.diagnosis.rollback.intent import OwnCourse, WarmRestarts
from lightning_gradkit.diagnosis.rollback.trial import Verdict
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.utils.messages import truncate_list

# Shares of all that the loss has fallen. Near a loss of 0 the margin vanishes, and Adam's own bursts pass it many times
# over. So a slight rise has to last, and leaves most rollbacks for worse.
NEGLIGIBLE, SLIGHT, OF_A_RAMP = 0.001, 0.01, 0.5
_OWN_COURSE = (
    "The loss has risen gently again after each rollback, so DivergenceRollback takes that for the model's own course, "
    "as with a queue, a target network or a KL term. From here on it undoes only steep rises, NaN and inf. If this "
    "loss should not rise, lower the learning rate."
)
_SET = (
    "The loss has risen before step {}, along with a change to {}. DivergenceRollback takes that for a setting of "
    "yours, and can't go back past it. If it was damage, resume from an earlier checkpoint."
)
_SLIGHT = (
    "At step {}, {}. DivergenceRollback leaves such a rise alone, since it is slight beside the run's first loss of "
    "{:.4g}. If it matters to you, lower the learning rate, and resume from an earlier checkpoint."
)


class Response(Enum):
    ROLL_BACK = auto()
    WAIT = auto()
    LEARN_THE_LOSS_ANEW = auto()
    DROP_SNAPSHOTS = auto()


class Judge:
    """Answers alike on every rank, and says once why it leaves a kind of rise alone."""

    def __init__(
        self, context: RunContext, alarm: Alarm, course: OwnCourse, restarts: WarmRestarts, max_rollbacks: int
    ) -> None:
        self._stats, self._rank = context.stats, context.control.rank
        self._alarm, self._course, self._restarts, self._max_rollbacks = alarm, course, restarts, max_rollbacks

    def response_to(self, verdict: Verdict, step: int) -> Response:
        is_gentle, lost = self._alarm.is_gentle(step, verdict.today), self._alarm.share_lost(verdict.today)
        if verdict.is_of_settings:
            if verdict.weights:
                self._say("settings", _SET.format(step, truncate_list(verdict.weights, 3)))
            return Response.DROP_SNAPSHOTS
        if lost <= (OF_A_RAMP if is_gentle else SLIGHT) and self._restarts.is_ramping(step):
            return Response.LEARN_THE_LOSS_ANEW
        if lost <= SLIGHT and not self._alarm.has_lasted(step):
            return Response.WAIT
        has_rollbacks_to_spare = self._stats.counts["rollbacks"] < self._max_rollbacks // 2
        if lost <= (NEGLIGIBLE if has_rollbacks_to_spare else SLIGHT):
            self._say("slight_rise", _SLIGHT.format(step, verdict.cause, self._alarm.first))
            return Response.WAIT
        if is_gentle and self._course.explains(verdict.snapshot.step, is_untrained=not verdict.snapshot.history):
            self._say("own_course", _OWN_COURSE)
            return Response.LEARN_THE_LOSS_ANEW
        return Response.ROLL_BACK

    def _say(self, topic: str, message: str) -> None:
        if self._rank == 0:
            self._stats.notices.warn_once(topic, message)
