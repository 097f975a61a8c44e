"""Large batches in little memory, for a loss that has to see the whole batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import set_checkpoint_early_stop

from lightning_gradkit.batches.chunk_checks import CheckedChunks
from lightning_gradkit.batches.chunk_compilation import by_plain_name, why_uncompiled
from lightning_gradkit.batches.chunk_inputs import Inputs, Run
from lightning_gradkit.batches.chunk_obstacles import why_not_repeatable
from lightning_gradkit.batches.chunk_settings import Settings
from lightning_gradkit.batches.chunking import Chunker, Target
from lightning_gradkit.callbacks.base import GradKitCallback, refuse_several
from lightning_gradkit.core.assembly import Plan
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.distributed.chunk_routes import ChunkRoutes
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.routes import UNITS, Routes
from lightning_gradkit.distributed.unit_peers import UnitPeers
from lightning_gradkit.model.groups import plain_name, suggest
from lightning_gradkit.model.modules import is_container
from lightning_gradkit.model.randomness import Randomness
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import Notices, truncate_list
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import as_list, check_int


class ChunkedForward(GradKitCallback):
    """Runs submodules on a part of the batch at a time, and lets the loss see the whole batch.

    Each chunk's activations are freed and computed again in backward. The gradient is that of the whole
    batch, also for a contrastive loss. Beside `OOMSplit`, a lack of memory first doubles `chunks`.

    Args:
        modules: The dotted names of the submodules, such as the encoders. One that does not treat its rows
            apart gets the whole batch, with a warning.
        chunks: Into how many parts their inputs are cut, along dimension 0.
    """

    _shapes_gradient = True

    def __init__(self, modules: str | Sequence[str], chunks: int | float) -> None:
        names = as_list(modules)
        # YAML reads the name of a Sequential's child as a number.
        if not names or not all(type(name) in (str, int) and str(name).strip() for name in names):
            raise ValueError(
                f"`modules` must be a list of submodules' names, such as ['encoder'], but got {modules!r}."
            )
        self.modules = list(dict.fromkeys(plain_name(str(name).strip()) for name in names))
        self.chunks = check_int("chunks", chunks)
        self._chunker = Chunker(self.chunks)

    def _prepare(self, trainer: Trainer, pieces: Sequence[Piece], patches: Patches) -> None:
        refuse_several(pieces, ChunkedForward)

    def _request(self, plan: Plan, trainer: Trainer) -> Plan:
        self._chunker = Chunker(self.chunks)
        return replace(plan, remedies=(*plan.remedies, self._chunker.use_more_chunks))

    def _build_stage(self, context: RunContext) -> Stage:
        named = by_plain_name(context.backend.model)
        chosen = {id(module := _find(name, named)): (name, module) for name in self.modules}
        stage = _RouteStage()
        for name, module in chosen.values():
            if outer := next((other for other in self.modules if name.startswith(f"{other}.")), None):
                raise ValueError(f"`modules` names `{name}` and `{outer}`, which holds it. Keep one of them.")
            if cause := why_uncompiled(module, context.backend.model):
                message = f"ChunkedForward runs `{name}` uncompiled, since {cause}."
                context.stats.notices.warn_once(f"chunked_compiled_{name}", message)
                context.patches.set(module, "_compiled_call_impl", None)
            in_chunks = self._in_chunks(name, module, context, stage)
            if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
                in_chunks = partial(_scripted, in_chunks)
            forward = partial(_forward, name, module, in_chunks, _norms_in(name, module), context.stats.notices)
            context.patches.wrap(module, "forward", forward)
        return stage

    def _in_chunks(
        self, name: str, module: nn.Module, context: RunContext, stage: "_RouteStage"
    ) -> Callable[[Run, Inputs], object]:
        model = context.backend.model
        settings = partial(Settings, module, _is_sharded(context.trainer), WeakSet[Settings]())
        if units := _units_in(name, module):  # one rank can't try these alone
            peers = UnitPeers(units.values(), context.control, lambda: context.trainer.training)
            progress, routes = context.backend.progress, Routes(list(units.values()))
            first_step = progress.global_step
            compared = ChunkRoutes(name, routes, peers.max, lambda: progress.global_step == first_step)
            context.patches.enter_context(routes.through_reductions(compared.visit))
            stage.add(compared)
            return partial(compared.call, self._chunker.forward, Target(name, peers, Randomness(model), settings))
        alone = partial(context.ban.enforced, "it makes a collective call, and the check runs on each rank alone")
        target = Target(name, ControlGroup(), Randomness(model), settings)
        return CheckedChunks(self._chunker, target, module, model, alone, context.stats.notices)


class _RouteStage(Stage):
    def __init__(self) -> None:
        self._routes: list[ChunkRoutes] = []

    def add(self, routes: ChunkRoutes) -> None:
        self._routes.append(routes)

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        for each in self._routes:
            each.begin()

    def after_backward(self, batch: MicroBatch) -> None:
        for each in self._routes:
            each.after_backward()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(
    name: str,
    module: nn.Module,
    in_chunks: Callable[[Run, Inputs], object],
    norms: dict[str, _BatchNorm],
    notices: Notices,
    original: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    positions, keys = range(len(args)), list(kwargs)  # the graph holds `run`, which must not hold the inputs

    def run(part: Inputs) -> object:
        return original(*(part[index] for index in positions), **{key: part[key] for key in keys})

    inputs: Inputs = dict((*enumerate(args), *kwargs.items()))
    if coupled := _using_batch_statistics(norms):  # a layer that was in eval mode at the start may be unfrozen later
        notices.warn_once(
            f"chunked_{name}",
            f"ChunkedForward runs `{name}` on the whole batch while {truncate_list(coupled, 3)} uses batch statistics, "
            "since chunks would change the result. To save memory, keep those layers in eval mode.",
        )
        return run(inputs)
    if obstacle := why_not_repeatable(module):
        notices.warn_once(
            f"chunked_transform_{name}",
            f"ChunkedForward runs `{name}` on the whole batch while {obstacle}, since backward could not compute it "
            "again there. To save memory, name a module whose `forward` does that itself.",
        )
        return run(inputs)
    if any(is_a(value, "Cache") for value in inputs.values()):
        raise ValueError(
            f"ChunkedForward can't run `{name}` in chunks, since they would all write into one key-value cache. "
            "Train with `use_cache=False`."
        )
    return in_chunks(run, inputs)


def _scripted(in_chunks: Callable[[Run, Inputs], object], run: Run, inputs: Inputs) -> object:
    """TorchScript fails on the exception that ends a second pass early, and once optimised saves other tensors."""

    def unoptimised(part: Inputs) -> object:
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return run(part)

    with set_checkpoint_early_stop(False):
        return in_chunks(unoptimised, inputs)


def _units_in(name: str, module: nn.Module) -> dict[str, nn.Module]:
    """FSDP gathers these weights in each chunk. It gathers the module's own once, around its `forward`."""
    inner = {plain_name(f"{name}.{key}"): each for key, each in module.named_modules() if key and is_a(each, *UNITS)}
    if offloaded := [key for key, each in inner.items() if _is_flat_and_offloaded(each)]:
        raise ValueError(
            f"ChunkedForward can't run `{name}` in chunks: it holds units that FSDPStrategy offloads, and computing "
            f"those again brings back the last step's gradient. Name the innermost units instead, among "
            f"{truncate_list(offloaded, 3)}, or turn `cpu_offload` off."
        )
    return inner


def _is_sharded(trainer: Trainer) -> bool:
    return trainer.model is not None and any(is_a(each, *UNITS) for each in trainer.model.modules())


def _is_flat_and_offloaded(unit: Any) -> bool:
    return is_a(unit, "FullyShardedDataParallel") and unit.cpu_offload.offload_params


def _norms_in(name: str, module: nn.Module) -> dict[str, _BatchNorm]:
    return {f"{name}.{key}".rstrip("."): each for key, each in module.named_modules() if isinstance(each, _BatchNorm)}


def _using_batch_statistics(norms: dict[str, _BatchNorm]) -> list[str]:
    return [name for name, each in norms.items() if each.training or each.running_mean is None]


def _find(name: str, named: dict[str, nn.Module]) -> nn.Module:
    if name not in named:
        raise ValueError(f"`modules` names `{name}`, which the model does not have. {suggest(name, list(named))}")
    module = named[name]
    if is_container(module):
        raise ValueError(
            f"`modules` names `{name}`, a {type(module).__name__}, which is never called. Name its members."
        )
    if coupled := _using_batch_statistics(_norms_in(name, module)):
        raise ValueError(
            f"ChunkedForward can't run `{name}` in chunks: {truncate_list(coupled, 3)} uses batch statistics, so the "
            "result would change. Put those layers in eval mode, use LayerNorm or GroupNorm, or name another submodule."
        )
    return module
