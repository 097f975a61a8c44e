"""What the report knows about a run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.report.history import History
from lightning_gradkit.report.series import FIRST_LOSS, LOSS, Curves, Series
from lightning_gradkit.utils.versions import MapOf, OrNone, check_state, with_version

DETAILS_KEY = "lightning_gradkit_report"
CAUSES = {
    "overflow": "fp16 overflow",
    "nonfinite": "non-finite gradient",
    "spike": "norm spike",
    "out_of_memory": "out of memory",
    "empty": "no data",
}


@dataclass(frozen=True)
class ModelFacts:
    """The model, as far as the report needs it. The defaults are for a checkpoint that does not say.

    Attributes:
        name: Its class.
        sizes: The number of parameters in each group.
        unreached: The trainable parameters that never got a gradient; None if that is not known.
        learning: The groups that are meant to learn: an optimizer holds them, and backward has reached them.
        left_out: The parameters that get a gradient, and that no optimizer holds.
        frozen: The parameters that ask for no gradient.
        misfits: The values of each `Misfit` in the first losses.
        uncleared: The suffixes of the optimizers whose gradients are not cleared between steps.
        idle: The places of the optimizers that have never stepped, though their own parameters get gradients.
        can_roll_back: Whether the run has a `DivergenceRollback`.
    """

    name: str = ""
    sizes: dict[str, int] = field(default_factory=dict)
    unreached: list[str] | None = None
    learning: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    uncleared: list[str] = field(default_factory=list)
    idle: list[int] = field(default_factory=list)
    can_roll_back: bool = False


class Details:
    """What a checkpoint keeps for the report under `DETAILS_KEY`, a key that it need not have."""

    _MODEL = {
        "name": str,
        "sizes": MapOf(str, int),
        "unreached": OrNone([str]),
        "learning": [str],
        "left_out?": [str],
        "frozen?": [str],
        "misfits?": [str],
        "uncleared?": [str],
        "idle?": [int],
        "can_roll_back?": bool,
    }

    def __init__(self) -> None:
        self.curves, self.model = Curves(), ModelFacts()

    def describe_model(self, model: ModelFacts) -> None:
        self.model = model

    def state_dict(self) -> dict[str, Any]:
        return with_version(curves=self.curves.state_dict(), model=asdict(self.model))

    def load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self.check(checkpoint)
        state = checkpoint.get(DETAILS_KEY, Details().state_dict())
        self.curves.load_state_dict(state["curves"])
        defaults = asdict(ModelFacts())
        self.model = ModelFacts(**{key: state["model"].get(key, default) for key, default in defaults.items()})

    @classmethod
    def check(cls, checkpoint: Mapping[str, Any]) -> None:
        if DETAILS_KEY in checkpoint:
            what = f"The checkpoint's {DETAILS_KEY!r} state"
            check_state(checkpoint[DETAILS_KEY], {"curves": Curves.SCHEMA, "model": cls._MODEL}, what)
            Curves.check(checkpoint[DETAILS_KEY]["curves"], what)


@dataclass(frozen=True)
class Run:
    """Everything that the report knows.

    Attributes:
        histories: By optimizer suffix.
        error: What ended the run, if it failed.
        is_live: Whether the run is still going.
    """

    title: str
    stats: RunStats
    histories: dict[str, History]
    curves: Curves = field(default_factory=Curves)
    model: ModelFacts = field(default_factory=ModelFacts)
    error: str | None = None
    is_live: bool = False

    @property
    def can_roll_back(self) -> bool:
        return self.model.can_roll_back or bool(self.stats.rollbacks)

    def first_loss(self, suffix: str) -> float:
        return float(self.curves.of(FIRST_LOSS).get(suffix, self.curves.of(LOSS)[suffix]).means[0])

    def standing(self, kind: str) -> dict[str, Series]:
        """The series of a kind, without the steps that a rollback has undone."""
        found = self.curves.of(kind)
        for each in self.stats.rollbacks:
            found = {name: series.without(each["restored_step"], each["step"]) for name, series in found.items()}
        return {name: series for name, series in found.items() if len(series)}


class Track(NamedTuple):
    """One optimizer's part of a run, which is what a chart shows."""

    run: Run
    suffix: str

    @property
    def history(self) -> History:
        return self.run.histories[self.suffix]

    @property
    def losses(self) -> Series | None:
        return self.run.curves.of(LOSS).get(self.suffix)


def label(suffix: str) -> str:
    return f" (optimizer {suffix.removeprefix('/opt')})" if suffix else ""
