"""The base of all clipping rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.callbacks.base import GradKitCallback
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.core.throttling import ThrottleWatch
from lightning_gradkit.model.groups import GroupsArgument, Patterns, parse_groups
from lightning_gradkit.model.parameters import Grouping
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.tensors import is_cpu
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.utils.devices import wide_dtype
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.serialization import from_plain, to_plain
from lightning_gradkit.utils.versions import MapOf, check_shape, check_state, damaged, with_version


class GradientClipping(GradKitCallback):
    """The base class for a clipping rule of your own.

    Override `threshold` for a rule that limits the total norm, or `clip` for any other. Either gets a
    `state` dict, one for each optimizer and group, which checkpoints keep. Neither is called for a
    gradient that is not finite, or for a group without a gradient; nor `threshold` for one of zeros.

    Args:
        groups: Clip only these parameters, each group on its own: name patterns, or a mapping from a
            group's name to its patterns. The default is all of an optimizer's parameters together.

    Example:
        >>> class TwiceTheLast(GradientClipping):
        ...     def threshold(self, norm, state):
        ...         limit = 2 * state.get("last", norm)
        ...         state["last"] = torch.minimum(norm, limit)
        ...         return limit
    """

    groups: Patterns | None = None
    norm_type: float = 2.0

    _shapes_gradient = True
    # What a built-in rule keeps in each `state`, once it has run.
    _state_schema: ClassVar[Mapping[str, object]] = {}
    # The arguments that tell two instances apart in a checkpoint. None means all plain public attributes.
    _key_fields: ClassVar[tuple[str, ...] | None] = None
    # Whether the rule copes with a norm that is zero or not finite by itself, so that the host need not look first.
    _reads_nothing: ClassVar[bool] = False
    # Whether its limit comes from past norms.
    _learns: ClassVar[bool] = False

    def __init__(self, groups: GroupsArgument = None) -> None:
        self.groups = parse_groups("groups", groups)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.__module__.startswith("lightning_gradkit.") and {"clip", "threshold"} & vars(cls).keys():
            cls._reads_nothing, cls._key_fields, cls._state_schema = False, None, {}

    def threshold(self, norm: Tensor, state: dict[str, Any]) -> Tensor | float:
        """The most that the gradients' total norm may be in this step."""
        raise NotImplementedError

    def clip(self, gradients: Gradients, state: dict[str, Any]) -> None:
        """Change the gradients in place. By default, scale them down to `threshold`."""
        norm = gradients.norm(self.norm_type)
        limit = self.threshold(norm, state)
        if self.norm_type == 2:
            gradients.set_limit(limit)
        gradients.clip_norm_(norm, limit, self.norm_type)

    @property
    @override
    def state_key(self) -> str:
        return self._key

    @override
    def state_dict(self) -> dict[str, Any]:
        return with_version(states=to_plain(self._states, f"{type(self).__name__}'s `state`"))

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        self._states, self._used = from_plain(state_dict["states"]), False

    @cached_property
    def _key(self) -> str:
        plain = (name for name, value in vars(self).items() if isinstance(value, (int, float, str)) and name[0] != "_")
        fields = sorted(plain) if self._key_fields is None else self._key_fields
        return self._generate_state_key(groups=self.groups, **{name: getattr(self, name) for name in fields})

    @cached_property
    def _states(self) -> dict[str, dict[str, Any]]:
        return {}

    @property
    def _limits_norm(self) -> bool:
        return type(self).clip is GradientClipping.clip

    def _order(self) -> tuple[int, str]:
        """From the local to the global, so that a limit on the total norm is the last word."""
        return 1 + self._limits_norm + (self._limits_norm and self.groups is None), self.state_key

    def _forget_run(self) -> None:
        self._states = {}

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if type(self).load_state_dict is GradientClipping.load_state_dict:
            what = f"The checkpoint's {type(self).__name__} state"
            check_state(state, {"states": MapOf(str, MapOf(object, object))}, what)
            for key, each in state["states"].items():
                check_shape(each, dict(self._state_schema) if each else {}, what, f"['states'][{key!r}]")
                if each and self._state_schema and (fault := self._fault_in(each)):
                    raise damaged(what, f"['states'][{key!r}][{fault!r}] has the wrong shape")

    def _fault_in(self, state: Mapping[str, Any]) -> str | None:
        """The key of a built-in rule's tensor that has the wrong shape."""
        shapes = {key: self._shape_of(key, state) for key, kind in self._state_schema.items() if kind is Tensor}
        return next((key for key, shape in shapes.items() if state[key].shape != shape), None)

    def _shape_of(self, key: str, state: Mapping[str, Any]) -> tuple[int, ...]:
        return ()

    def _prepare(self, trainer: Trainer, pieces: Sequence[Piece], patches: Patches) -> None:
        name = type(self).__name__
        if self._limits_norm and type(self).threshold is GradientClipping.threshold:
            raise TypeError(f"{name} has no rule. Override `threshold` or `clip`, or use GradientNormClipping.")
        if trainer.gradient_clip_val:
            raise ValueError(
                f"{name} and `Trainer(gradient_clip_val={trainer.gradient_clip_val})` would both clip. "
                "Remove `gradient_clip_val`."
            )

    def _build_stage(self, context: RunContext) -> Stage:
        grouping = Grouping(context.backend.parameters, self.groups) if self.groups else None
        stage = _ClippingStage(self._place, self._apply, grouping)
        if self._learns and context.control.rank == 0:
            return ThrottleWatch(stage, type(self).__name__, context.stats.notices)
        return stage

    def _place(self, key: str, device: torch.device) -> None:
        """Move a state to where its norms are, which with CPU offload is not the Trainer's device."""
        if state := self._states.get(key):
            state = self._states[key] = from_plain(to_plain(state, "`state`"), device)
            for name in self._state_schema.keys() & state.keys():
                if isinstance(state[name], Tensor) and state[name].is_floating_point():
                    state[name] = state[name].to(wide_dtype(device))  # it may come from a device without float64

    def _apply(self, gradients: Gradients, key: str) -> None:
        if not gradients.sharding and all(parameter.grad is None for parameter in gradients.parameters):
            return
        state = self._states.setdefault(key, {})
        if self._reads_nothing:
            self.clip(gradients, state)
            return
        norm = float(gradients.norm(self.norm_type))
        if math.isfinite(norm) and (norm or not self._limits_norm):
            first = not state
            self.clip(gradients if self._limits_norm else gradients.uncached(), state)
            if first:  # state that no checkpoint can hold must fail now, not at the first checkpoint
                to_plain(state, f"{type(self).__name__}'s `state`")


class _ClippingStage(Stage):
    def __init__(
        self,
        place: Callable[[str, torch.device], None],
        apply: Callable[[Gradients, str], None],
        grouping: Grouping | None,
    ) -> None:
        self._place, self._apply, self._grouping = place, apply, grouping
        self._devices: dict[str, torch.device] = {}

    def clip(self, step: Step) -> None:
        for group, gradients in self._parts(step).items():
            key = f"{step.optimizer_index}/{group}"
            if self._devices.get(key) != gradients.device:
                self._devices[key] = gradients.device
                self._place(key, gradients.device)
            self._apply(gradients, key)

    def _parts(self, step: Step) -> Mapping[str, Gradients]:
        if self._grouping is None:
            return {"": step.gradients}
        positions = self._grouping.positions(step.record.names, step.record.suffix)
        return {group: step.gradients.subset(members) for group, members in positions.items()}


def update_where(condition: Tensor, state: dict[str, Any], **values: Tensor) -> None:
    """Change a rule's state only if `condition` holds, without reading it on an accelerator."""
    if not is_cpu(condition.device):
        state.update({name: torch.where(condition, value, state[name]) for name, value in values.items()})
    elif condition:
        state.update(values)
