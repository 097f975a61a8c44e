"""The base of all clipping rules."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.callbacks.base import GradKitCallback
from lightning_gradkit.model.groups import GroupsArgument, Patterns, parse_groups
from lightning_gradkit.model.parameters import Grouping
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.rules import clip_factor
from lightning_gradkit.ops.tensors import is_cpu
from lightning_gradkit.step.context import Step
from lightning_gradkit.utils.serialization import from_plain, to_plain
from lightning_gradkit.utils.versions import check_version, with_version


class GradientClipping(GradKitCallback):
    """The base class for a clipping rule of your own.

    Override `threshold` for a rule that limits the total norm, or `clip` for any other. Either gets a
    `state` dict, one for each optimizer and group, which checkpoints keep. Neither is called for a
    gradient that is not finite.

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

    _while_tuning = True
    _run_attributes = ("_grouping",)
    # The arguments that tell two instances apart in a checkpoint. None means all plain public attributes.
    _key_fields: ClassVar[tuple[str, ...] | None] = None
    # Whether the rule copes with a non-finite norm by itself, so that the host need not look first.
    _reads_nothing: ClassVar[bool] = False

    def __init__(self, groups: GroupsArgument = None) -> None:
        self.groups = parse_groups("groups", groups)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.__module__.startswith("lightning_gradkit.") and {"clip", "threshold"} & vars(cls).keys():
            cls._reads_nothing, cls._key_fields = False, None

    def threshold(self, norm: Tensor, state: dict[str, Any]) -> Tensor | float:
        """The most that the gradients' total norm may be in this step."""
        raise NotImplementedError

    def clip(self, gradients: Gradients, state: dict[str, Any]) -> None:
        """Change the gradients in place. By default, scale them down to `threshold`."""
        norm = gradients.norm(self.norm_type)
        limit = self.threshold(norm, state)
        if self.norm_type == 2:
            gradients.limit = limit
        gradients.scale_(clip_factor(norm, limit))

    @property
    @override
    def state_key(self) -> str:
        return self._key

    @override
    def state_dict(self) -> dict[str, Any]:
        return with_version(states=to_plain(self._states, f"{type(self).__name__}'s `state`"))

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, f"The checkpoint's {type(self).__name__} state")
        self._states, self._used = from_plain(state_dict["states"]), False

    @cached_property
    def _key(self) -> str:
        plain = (name for name, value in vars(self).items() if isinstance(value, (int, float, str)) and name[0] != "_")
        fields = sorted(plain) if self._key_fields is None else self._key_fields
        return self._generate_state_key(groups=self.groups, **{name: getattr(self, name) for name in fields})

    @cached_property
    def _states(self) -> dict[str, dict[str, Any]]:
        return {}

    def _stage_order(self) -> tuple[int, str]:
        """From the local to the global, so that a limit on the total norm is the last word."""
        by_norm = type(self).clip is GradientClipping.clip
        return 1 + by_norm + (by_norm and self.groups is None), self.state_key

    def _forget_run(self) -> None:
        self._states = {}

    def _stage_attach(self) -> None:
        name, trainer = type(self).__name__, self._pipeline.host.trainer
        if type(self).clip is GradientClipping.clip and type(self).threshold is GradientClipping.threshold:
            raise TypeError(f"{name} has no rule. Override `threshold` or `clip`, or use GradientNormClipping.")
        if trainer.gradient_clip_val:
            raise ValueError(
                f"{name} and `Trainer(gradient_clip_val={trainer.gradient_clip_val})` would both clip. "
                "Remove `gradient_clip_val`."
            )

    def _stage_start(self) -> None:
        self._grouping = self.groups and Grouping(self._pipeline.catalogue, self.groups)
        self._states = from_plain(to_plain(self._states, "`state`"), self._pipeline.host.device)

    def _stage_clip(self, step: Step) -> None:
        for group, gradients in self._parts(step).items():
            state = self._states.setdefault(f"{step.optimizer_index}/{group}", {})
            if self._reads_nothing:
                self.clip(gradients, state)
            elif gradients.norm(self.norm_type).isfinite():
                first = not state
                self.clip(gradients, state)
                if first:  # state that no checkpoint can hold must fail now, not at the first checkpoint
                    to_plain(state, f"{type(self).__name__}'s `state`")
                if type(self).clip is not GradientClipping.clip:
                    gradients.forget_norms()

    def _parts(self, step: Step) -> Mapping[str, Gradients]:
        if not self._grouping:
            return {"": step.gradients}
        positions = self._grouping.positions(step.record.names, step.record.suffix)
        return {group: step.gradients.subset(members) for group, members in positions.items()}


def update_where(condition: Tensor, state: dict[str, Any], **values: Tensor) -> None:
    """Change a rule's state only if `condition` holds, without reading it on an accelerator."""
    if not is_cpu(condition.device):
        state.update({name: torch.where(condition, value, state[name]) for name, value in values.items()})
    elif condition:
        state.update(values)
