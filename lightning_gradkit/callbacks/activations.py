"""Statistics of modules' outputs, and of the gradients that flow back into them."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.callbacks.base import Watcher
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.sampling import PassSampler
from lightning_gradkit.core.stage import FailSafe, Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.model.groups import GroupsArgument, parse_groups, plain_name
from lightning_gradkit.model.modules import choose_modules
from lightning_gradkit.ops.activations import ActivationSums, Reading, read_gradient, read_output, shared_by_rows
from lightning_gradkit.ops.foreach import is_plain
from lightning_gradkit.ops.passes import in_backward, in_function_transform, in_trial
from lightning_gradkit.ops.shards import is_partial
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.eager import uncompiled
from lightning_gradkit.utils.messages import attempt, truncate_list, warn
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_int

# In the order of the vector that a step's record has for each module, under "activation/<module>".
_TAGS = ("activation_rms", "activation_max", "activation_zero_fraction", "activation_grad_rms")
# After this many logged steps without a figure for a module, the user is told.
PATIENCE = 3

_Readings = list[tuple[int, Reading]]


class ActivationStatsLogger(Watcher):
    """Logs, for each chosen module, the size of its output and of the gradient with respect to that output.

    The figures cover a step's whole window on all ranks, and are those that one big batch would give.

    Args:
        every_n_steps: Log at steps 0, n, 2n and so on. Between them the model has no hook.
        modules: Patterns for the names of modules, or a mapping from a name to patterns whose modules are
            pooled. The default is each block of the model.
    """

    def __init__(self, every_n_steps: int | float = 100, modules: GroupsArgument = None) -> None:
        self.every_n_steps = check_int("every_n_steps", every_n_steps)
        self.modules = parse_groups("modules", modules)

    def _build_stage(self, context: RunContext) -> Stage:
        return FailSafe(self._watch(context), type(self).__name__, sharded=context.control.size > 1)

    def _watch(self, context: RunContext) -> Stage:
        modules = choose_modules(context.backend.model, self.modules, "modules")
        most, negated_fewest = context.control.max([len(modules), -len(modules)])
        if most != -negated_fewest and context.control.rank == 0:
            warn(
                "ActivationStatsLogger logs nothing, since the ranks have different modules. Name those that all have."
            )
        if not modules or most != -negated_fewest:
            return Stage()
        return _ActivationStage(context, modules, self.every_n_steps, were_named=self.modules is not None)


class _ActivationStage(Stage):
    """Readings count once a backward pass has completed, which leaves out failed attempts and trial passes."""

    def __init__(
        self, context: RunContext, modules: dict[str, list[nn.Module]], every: int, *, were_named: bool
    ) -> None:
        self._trainer, self._backend, self._control = context.trainer, context.backend, context.control
        paths = {id(module): path for path, module in context.backend.model.named_modules()}
        # By path, since a module may be replaced in mid-run.
        self._modules = {name: [paths[id(module)] for module in members] for name, members in modules.items()}
        self._unread, self._were_named, self._readings = list(modules), were_named, 0
        replicas = context.control.size // strategies.batch_copies(context.trainer.strategy)
        self._sampler: PassSampler[tuple[_Readings, _Readings, list[int]]] = PassSampler(
            context.backend, every, replicas
        )
        self._hooks = context.patches.enter_context(Patches())
        self._outputs: _Readings = []
        self._gradients: _Readings | None = None
        self._shapes: dict[int, torch.Size] = {}
        self._warned = False

    def before_forward(self, batch: MicroBatch) -> None:
        self._hooks.close()  # the guard may run a window again before its batch is over
        self._sampler.begin_batch(batch)
        if self._sampler.is_due:
            wrap_seam(self._hooks, self._trainer, "training_step", self._begin_pass)
            # Compiled code does not notice a new hook.
            self._hooks.enter_context(uncompiled())
            present = dict(self._backend.model.named_modules(remove_duplicate=False))
            present = {plain_name(path): module for path, module in present.items()} | present  # wrapped in mid-run
            for index, paths in enumerate(self._modules.values()):
                for path in filter(present.__contains__, paths):
                    self._hook(present[path], partial(self._on_output, index))

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        self._gradients = [] if self._sampler.is_due else None

    def after_backward(self, batch: MicroBatch) -> None:
        if self._gradients is not None:
            self._sampler.add(batch, (self._outputs, self._gradients, shared_by_rows(self._shapes)))
        self._outputs, self._gradients = [], None

    def after_step(self, step: Step) -> None:
        self._sampler.end_step(step)

    def measure(self, step: Step) -> None:
        if not self._sampler.is_due:
            return
        if not self._sampler.waits_for(step):
            self._sampler.take(step)
            return
        sums = ActivationSums(len(self._modules), self._backend.device, self._control.rank, self._control.size)
        for each in self._sampler.take(step):
            outputs, gradients, shared = each.found
            attempt(
                f"A pass's activations on rank {self._control.rank}", partial(sums.add, outputs, gradients, each.factor)
            )
            sums.note_shared(shared)
        table = sums.figures(self._control.sum_on_device(sums.table()))
        step.record.note(**{f"activation/{name}": row for name, row in zip(self._modules, table, strict=True)})
        step.record.deliver_to(self)

    def on_record(self, record: StepRecord) -> None:
        if self not in record.readers:
            return
        metrics = {
            f"{tag}/{name}{record.suffix}": value
            for name in self._modules
            for tag, value in zip(_TAGS, record.metrics[f"activation/{name}"], strict=True)
            if not math.isnan(value)
        }
        self._backend.log(metrics, record.log_step)
        if not record.skip_reason:
            self._backend.publish(metrics)
            self._note_unread(record)

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        self._hooks.close()
        self._outputs, self._gradients = [], None

    def _note_unread(self, record: StepRecord) -> None:
        """A block that is never called is no news, unless the user asked for it or all are like that."""
        self._unread = [name for name in self._unread if math.isnan(record.metrics[f"activation/{name}"][0])]
        self._readings += 1
        is_news = bool(self._unread) and (self._were_named or len(self._unread) == len(self._modules))
        if is_news and self._readings == PATIENCE and self._control.rank == 0:
            warn(
                f"In {PATIENCE} logged steps, ActivationStatsLogger has read nothing from {truncate_list(self._unread)}"
                ". Call a module as `module(...)` and not through `.forward`, and run backward through Lightning, as "
                "`manual_backward` does. A loss, a complex output, one under `torch.vmap` and one without a tensor, "
                "such as a distribution, are not read."
            )

    def _hook(self, module: nn.Module, hook: Callable[..., None]) -> None:
        """With a hook, torch's encoder layer in eval mode would leave its fused kernel, which rounds differently."""
        if isinstance(module, nn.TransformerEncoderLayer) and not module.training:
            self._hooks.wrap(module, "forward", partial(_forward_then, hook, module))
        else:
            self._hooks.hook_forward(module, hook)

    def _begin_pass(self, original: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        self._outputs, self._gradients, self._shapes = [], None, {}
        return original()

    def _on_output(self, index: int, module: nn.Module, inputs: object, output: object) -> None:
        tensor = next((t for _, t in tensors_in(output) if t.is_floating_point() and t.numel() and t.dim()), None)
        if tensor is None or in_trial():
            return
        if not in_backward():  # there, checkpointing is computing the output a second time
            self._read(self._outputs, index, read_output, tensor)
            is_table = isinstance(module, nn.Embedding) and tensor.dim() == 2  # as from `torch.arange(length)`
            self._shapes[index] = torch.Size(() if tensor.is_nested else (1,) * is_table + tuple(tensor.shape))
        if tensor.requires_grad:
            self._hook_gradient(tensor, inputs, partial(self._on_gradient, index, []))

    def _hook_gradient(self, tensor: Tensor, inputs: object, hook: Callable[[Tensor | None], None]) -> None:
        """An in-place operation on a view, such as Linear gives for sequences, sends later uses' gradient to its base.

        Otherwise the view has all of it, and comes first. A write to a base that the caller holds is none to the view.
        """
        base, of_view = tensor._base, hook
        if base is not None and base.grad_fn is not None and base.numel() == tensor.numel():
            self._hooks.enter_context(base.register_hook(hook))
            others = (each for _, each in tensors_in(inputs) if each is not tensor)
            if not any(each is base or each._base is base for each in others):
                of_view = _unless_written(tensor, hook)
        self._hooks.enter_context(tensor.register_hook(of_view))

    def _on_gradient(self, index: int, read_in: list[_Readings], gradient: Tensor | None) -> None:
        if is_partial(gradient):  # the ranks would have to add it up first
            return
        if self._gradients is not None and gradient is not None and not (read_in and read_in[0] is self._gradients):
            read_in[:] = [self._gradients]
            self._read(self._gradients, index, read_gradient, gradient)

    def _read(self, into: _Readings, index: int, read: Callable[[Tensor], Reading], tensor: Tensor) -> None:
        try:
            with _disable_current_modes():  # selective checkpointing would cache these operations as the model's
                into.append((index, read(tensor)))
        except Exception as error:  # this runs inside the user's pass, which it must not end
            if not self._warned:
                self._warned = True
                name = list(self._modules)[index]
                warn(f"ActivationStatsLogger could not read `{name}`: {error!r}. Training goes on.")


def _unless_written(tensor: Tensor, hook: Callable[[Tensor | None], None]) -> Callable[[Tensor | None], None]:
    if not is_plain(tensor) or in_function_transform():
        return hook
    counter, version = tensor.detach(), tensor._version
    counter.data = counter.new_empty(0)  # it goes on counting the writes, and holds no memory
    return lambda gradient: hook(gradient) if counter._version == version else None


def _forward_then(
    hook: Callable[..., None], module: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    output = forward(*args, **kwargs)
    hook(module, args, output)
    return output
