"""What a run shows of its model: which parameters learn, and mistakes in its loss and its optimisation."""

from collections.abc import Callable
from contextlib import suppress

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.step import Step
from lightning_gradkit.model.parameters import Grouping, ParameterIndex, UnusedParameters, parameters_of, trained_by
from lightning_gradkit.ops.misfits import misfits
from lightning_gradkit.report.history import Histories
from lightning_gradkit.report.run import ModelFacts
from lightning_gradkit.report.uncleared import UnclearedGradients
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.internals import callbacks_of
from lightning_gradkit.utils.classes import is_a

# In manual optimisation, the graphs of this many backward passes are read, since each may have another loss.
_MANUAL_LOSSES = 4


class ModelWatch:
    """Collects a run's `ModelFacts`. Under sharding, every rank must make one.

    Args:
        context: The run.
        histories: The report's, which tell the optimizers that have stepped.
        grouping: The groups of parameters.
        earlier: What a checkpoint knew.
    """

    def __init__(self, context: RunContext, histories: Histories, grouping: Grouping, earlier: ModelFacts) -> None:
        backend = context.backend
        self._backend, self._histories, self._grouping = backend, histories, grouping
        self._is_flat_sharded = strategies.is_flat_sharded(context.trainer.strategy)
        self._is_automatic = context.trainer.lightning_module.automatic_optimization
        self._can_roll_back = any(is_a(each, "DivergenceRollback") for each in callbacks_of(context.trainer))
        self._unused = UnusedParameters(backend.parameters.by_name)
        if histories.by_suffix and earlier.unreached is not None:
            self._unused.mark_reached(self._trained_names().difference(earlier.unreached, earlier.frozen))
        self._earlier = earlier
        self._misfits: set[str] = set()
        self._losses_to_read = 1 if self._is_automatic else _MANUAL_LOSSES
        self._uncleared = None if self._is_automatic or self._is_flat_sharded else UnclearedGradients()
        self._sizes = self._count_parameters()
        self._is_lazy = backend.sharding is None and any(map(is_lazy, backend.parameters.by_name.values()))

    def before_backward(self, loss: Tensor) -> None:
        if self._losses_to_read:
            self._losses_to_read -= 1
            with suppress(RuntimeError, AttributeError, IndexError):  # some nodes have no plain shape to give
                self._misfits.update(each.value for each in misfits(loss))
        if self._uncleared:
            self._uncleared.before_backward()

    def measure(self, step: Step) -> None:
        self._unused.observe()
        if self._is_lazy:
            self._sizes, self._is_lazy = self._count_parameters(), False
        if self._uncleared:
            self._uncleared.measure(step)

    def on_record(self, record: StepRecord) -> None:
        if self._uncleared:
            self._uncleared.on_record(record)

    def facts(self, gather: Callable[[list[str]], list[list[str]]] | None = None) -> ModelFacts:
        """As this rank knows them, or with `gather` as all do."""
        if self._earlier.name and not self._unused.steps:  # a resumed run has shown nothing yet
            return self._earlier
        backend, trained = self._backend, self._trained_names()
        unused = self._unused.names(backend.optimizers, gather)
        # Under FSDP1 only all ranks together know, and within a unit that is used, an unused parameter gets zeros.
        is_known = not self._is_flat_sharded or (gather is not None and bool(unused))
        names = trained.difference(unused if is_known else self._unused.names(backend.optimizers))
        learning = [group for group, members in self._grouping.names.items() if names.intersection(members)]
        present = backend.parameters.by_name  # a layer may have been replaced
        reached = (name for name, p in self._unused.reached.items() if present.get(name) is p)
        left_out = [name for name in reached if present[name].requires_grad and name not in trained]
        # In manual optimisation, `toggle_optimizer` freezes the other optimizers' parameters for a moment.
        toggled = {} if self._is_automatic else self._unused.reached
        own = ParameterIndex(backend.model).by_name  # not DeepSpeed's shards
        frozen = [name for name, p in own.items() if not p.requires_grad and name not in toggled]
        return ModelFacts(
            name=type(backend.model).__name__,
            sizes=self._sizes,
            unreached=unused if is_known else None,
            learning=learning,
            left_out=left_out,
            frozen=frozen,
            misfits=sorted(self._misfits),
            uncleared=list(self._uncleared.suffixes) if self._uncleared else [],
            idle=self._idle(),
            can_roll_back=self._can_roll_back,
        )

    def _count_parameters(self) -> dict[str, int]:
        sizes = self._backend.parameters.sizes(self._backend.sharding, self._backend.device)
        return {group: sum(sizes.get(name, 0) for name in names) for group, names in self._grouping.names.items()}

    def _trained_names(self) -> set[str]:
        trained = set(trained_by(self._backend.optimizers))
        return {name for name, parameter in self._backend.parameters.by_name.items() if parameter in trained}

    def _idle(self) -> list[int]:
        held = [set(parameters_of(optimizer)) for optimizer in self._backend.optimizers]
        if len(held) < 2:
            return []
        stepped = [each for index, each in enumerate(held) if f"/opt{index}" in self._histories.by_suffix]
        waiting = set(self._unused.reached.values()).difference(*stepped)
        return [index for index, each in enumerate(held) if stepped and each & waiting]
