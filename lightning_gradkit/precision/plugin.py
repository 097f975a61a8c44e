"""The precision plugin."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from typing_extensions import override

from lightning_gradkit.core.stage import Stage
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.model.training_state import with_inner
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.rules import clip_factor
from lightning_gradkit.ops.shards import Sharding
from lightning_gradkit.ops.tensors import is_dtensor
from lightning_gradkit.precision.averages import WideAverage, widen
from lightning_gradkit.precision.closures import SpentClosures
from lightning_gradkit.precision.errors import explain_dtype_error
from lightning_gradkit.precision.frozen import FrozenWeights
from lightning_gradkit.precision.gradients import GradientForm
from lightning_gradkit.precision.masters import MasterWeights, unround
from lightning_gradkit.precision.mixing import allow_mixing
from lightning_gradkit.precision.modes import switch_modes_on_masters
from lightning_gradkit.precision.optimizer_state import load_onto_masters, widen_copies_of_weights
from lightning_gradkit.precision.recurrent import keep_in_bf16
from lightning_gradkit.precision.scaler import LossScaler
from lightning_gradkit.precision.spectral import narrow_singular_vectors
from lightning_gradkit.precision.stage import PrecisionStage
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.attachment import attach
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.internals import averagers, call_clipping_hook, stochastic_averages, trainer_of
from lightning_gradkit.trainer.packages import Precision
from lightning_gradkit.trainer.piece import InUseError, Piece
from lightning_gradkit.trainer.scaling import plain_optimizer
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_choice, check_int, check_positive
from lightning_gradkit.utils.versions import NUMBER, MapOf, check_state, with_version

PRECISIONS = ("16-mixed", "bf16-mixed", "16-true", "bf16-true", "32-true")
ALIASES = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true"}
# Lightning stores a plugin's state under its class name.
STOCK_KEY = "MixedPrecision"
_SCALER_SCHEMA = {"scale": NUMBER, "_growth_tracker": int}


class GradKitPrecision(Piece, Precision):
    """Mixed or half precision in which every form of backward pass is safe.

    Pass it as `Trainer(plugins=[...])` and leave the Trainer's `precision` unset. It finds the device
    from the Trainer, and fp16 on a CPU is real fp16.

    Args:
        precision: "16-mixed" or "bf16-mixed" for autocast; "16-true" or "bf16-true" for half weights
            with fp32 masters; "32-true" for neither. 16, "bf16" and 32 mean what they do in Lightning.
        init_scale: The first loss scale. The scale settings matter only in fp16.
        min_scale: The floor of the scale.
        growth_interval: The scale doubles after this many steps without an overflow.
        hysteresis: The scale halves from this many overflows on, counted since it last grew.
        max_scale: The ceiling of the scale. The default is 2**24, or `init_scale` if that is higher.
        fixed_scale: Keep the scale at `init_scale`. Steps that overflow are still skipped.
        max_consecutive: Stop the run after this many overflows in a row at the floor.
    """

    _shapes_gradient = True

    def __init__(
        self,
        precision: str | int = "16-mixed",
        init_scale: float = 65536.0,
        min_scale: float = 1.0,
        growth_interval: int | float = 2000,
        hysteresis: int | float = 1,
        max_scale: float | None = None,
        fixed_scale: bool = False,
        max_consecutive: int | float = 50,
    ) -> None:
        name = ALIASES.get(str(precision).strip().lower(), precision)
        self.precision = check_choice("precision", name, PRECISIONS)  # type: ignore[assignment]
        self.max_consecutive = check_int("max_consecutive", max_consecutive)
        initial, floor = check_positive("init_scale", init_scale), check_positive("min_scale", min_scale)
        ceiling = max(2.0**24, initial) if max_scale is None else check_positive("max_scale", max_scale)
        if fixed_scale:
            floor = ceiling = initial
        if not 2.0**-126 <= floor <= initial <= ceiling <= 2.0**127:
            raise ValueError(
                "The loss scale needs `min_scale` <= `init_scale` <= `max_scale`, all within fp32's range, but they "
                f"are {floor:g}, {initial:g} and {ceiling:g}."
            )
        pace = check_int("growth_interval", growth_interval), check_int("hysteresis", hysteresis)
        self.scaler = LossScaler(initial, floor, ceiling, *pace) if self.precision.startswith("16") else None
        self._dtype = {"16": torch.float16, "bf": torch.bfloat16}.get(self.precision[:2])
        self._masters = MasterWeights(self._dtype) if self._dtype and self.precision.endswith("true") else None
        self._closures, self._passes = self._masters and SpentClosures(self._masters, self.precision), 0
        self.device = "cpu"
        self._form = GradientForm(self.scaler, self._masters, self._trained)
        if self.scaler is not None:
            self.scaler.before_scale = self._form.before_backward
        self._module: Any = None
        self._sharding: Sharding | None = None
        self._patches = Patches()

    @property
    def state_key(self) -> str:
        """Lightning asks this of callbacks only, so being asked shows a mistake."""
        raise ValueError("GradKitPrecision is a plugin. Move it from the Trainer's `callbacks` to its `plugins`.")

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        trainer = trainer_of(module)
        if trainer is not None:
            if self._attachment is not None and self._attachment.holds(self, against=trainer):
                raise InUseError.of(self)
            self._refuse_strategy(trainer.strategy)
            self._module = module
            self.device = trainer.strategy.root_device.type
            if self.scaler is not None:
                self.scaler.use_device(trainer.strategy.root_device)
            if trainer.state.fn == "fit":  # before the model is wrapped, as a callback does
                attach(trainer).patches.callback(self._patches.close)
        if self._masters is not None:
            self._masters.convert(module, torch.device(self.device))
            if self.device == "cpu":
                narrow_singular_vectors(module, self._masters.dtype)
        self._patches.close()
        if self._masters is not None and trainer is not None:
            allow_mixing(self.device, self._patches)
            load_onto_masters(trainer.strategy, self._masters, self._patches)
            switch_modes_on_masters(trainer.strategy, self._masters, self._patches)
        if self.precision == "bf16-true" and self.device != "cpu" and trainer is not None:
            keep_in_bf16(module, self.device, self._patches)
        return module

    @override
    def connect(self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]) -> Any:
        trainer = (self._module or getattr(model, "module", model)).trainer
        self._refuse_strategy(trainer.strategy)
        if trainer.state.fn == "fit":
            self._refuse_optimizers(optimizers)
            attachment = attach(trainer)
            if self._masters is not None:
                self._masters.bind(optimizers, share=trainer.world_size > 1)
                self._form.includes_frozen = trainer.world_size > 1
                for optimizer in with_inner(optimizers):
                    widen_copies_of_weights(optimizer, self._masters, model)
                for average in stochastic_averages(trainer):
                    widen(average, self._masters.dtype)
                for callback in averagers(trainer):
                    WideAverage(callback, self._masters, attachment.patches)
        return model, optimizers, lr_schedulers

    @override
    def teardown(self) -> None:
        # Lightning tears down while it handles an error, from whichever step or hook that came.
        trainer, error = trainer_of(self._module), sys.exc_info()[1]
        if trainer is not None and not trainer.interrupted and isinstance(error, InUseError):
            return  # the call comes from the Trainer that was refused
        if self._masters is not None and trainer is not None and trainer.interrupted:
            explain_dtype_error(error, self.precision, self._dtype)
        if self._attachment is not None:
            self._attachment.close()
        self._patches.close()
        if self._masters is not None:
            self._masters.release()
            if self._module is not None:  # it is on the CPU now
                narrow_singular_vectors(self._module, self._masters.dtype)
        self._module = None

    @override
    @contextmanager
    def forward_context(self) -> Iterator[None]:
        # Autocast also serves half weights, where it joins them with the fp32 normalisation layers.
        with nullcontext() if self._dtype is None else torch.autocast(self.device, self._dtype, cache_enabled=False):
            yield

    @override
    def convert_input(self, data: Any) -> Any:
        if self._masters is None:
            return data
        return apply_to_collection(
            data, Tensor, lambda t: t.to(self._dtype) if t.is_floating_point() else t, allow_frozen=True
        )

    @override
    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        self._passes += 1
        if self.scaler is None:
            self._form.before_backward()
        else:
            tensor = self.scaler.scale(tensor)
        return super().pre_backward(tensor, module)

    @override
    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        if self.scaler is None and self._masters is None:
            return super().optimizer_step(optimizer, model=model, closure=closure, **kwargs)
        self._refuse_optimizers([optimizer])  # it may have been put in place in mid-run
        passes, loss = self._passes, closure()
        has_run_backward = self._passes > passes
        no_backward = self.scaler is not None and loss is None and model.automatic_optimization
        if not no_backward:
            self._form.unscale(optimizer)
        self._after_closure(model, optimizer)
        if no_backward:
            return None
        with nullcontext() if self._masters is None else self._masters.stepping(optimizer):
            if self.scaler is None:
                spent = self._closures.of(optimizer, loss) if self._closures and has_run_backward else lambda: loss
                return optimizer.step(closure=spent, **kwargs)
            output = self.scaler.step(optimizer, **kwargs)
        self.scaler.update()
        return output

    @override
    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: int | float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        """Clip the true gradients, also with a fused optimizer and in manual optimisation."""
        if clip_val <= 0:
            return
        optimizer = plain_optimizer(optimizer)
        self._form.unscale(optimizer)
        parameters = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        if not any(parameter.grad.is_sparse or is_dtensor(parameter) for parameter in parameters):  # type: ignore[union-attr]
            if parameters:  # torch's own arithmetic, so that healthy steps equal those of MixedPrecision
                super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)
            return
        gradients = Gradients(parameters, [], self._sharding)
        with torch.no_grad():
            if gradient_clip_algorithm == "value":
                gradients.clamp_(clip_val)
            else:
                gradients.scale_(clip_factor(gradients.norm(), clip_val))

    @override
    def _clip_gradients(
        self, model: Any, optimizer: Any, clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # The inherited method does nothing for a module from the other of Lightning's two packages.
        if model.automatic_optimization:
            call_clipping_hook(model, optimizer, clip_val, gradient_clip_algorithm)

    @override
    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self.scaler is not None:
            state.update(scaler=self.scaler.state_dict(), strikes=int(self.scaler.strikes))
        if self._masters is not None:
            state.update(masters=self._masters.state_dict())
        return with_version(**state) if state else {}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        if self.scaler is not None and "scaler" in state_dict:
            self.scaler.load_state_dict(state_dict["scaler"])
            self.scaler.strikes = state_dict["strikes"]
        if self._masters is not None:
            self._masters.load_state_dict(state_dict.get("masters", {}))
        elif self._module is not None and self._module.trainer.state.fn == "fit":
            unround(self._module.named_parameters(), state_dict.get("masters", {}))

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._save_run_state(checkpoint)
        if self.scaler is not None:
            checkpoint[STOCK_KEY] = self.scaler.state_dict()

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._load_run_state(checkpoint)
        if self.scaler is not None and checkpoint.get(STOCK_KEY):
            self.scaler.load_state_dict(checkpoint[STOCK_KEY])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_module": None, "_patches": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _patches=Patches())

    def _check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        if state := checkpoint.get(type(self).__qualname__):
            self._check_state(state)

    def _check_state(self, state: Mapping[str, Any]) -> None:
        # A run in another precision has stored the one part or the other.
        scaler = {"scaler": _SCALER_SCHEMA, "strikes": int} if {"scaler", "strikes"} & state.keys() else {}
        masters = {"masters?" if scaler else "masters": MapOf(str, Tensor)}
        check_state(state, {**scaler, **masters}, "The checkpoint's GradKitPrecision state")

    def _master_weights(self) -> Callable[[Tensor], Tensor] | None:
        return None if self._masters is None else self._masters.weight_of

    def _build_stage(self, context: RunContext) -> Stage:
        model, notices, self._sharding = context.backend.model, context.stats.notices, context.backend.sharding
        frozen = None if self._masters is None else FrozenWeights(model, self._masters.dtype, notices)
        return PrecisionStage(context, self._form, self.scaler, self.max_consecutive, frozen)

    def _trained(self) -> list[Tensor]:
        optimizers = self._module.trainer.optimizers if self._module is not None else []
        parameters = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        return list(dict.fromkeys(parameters)) if len(optimizers) > 1 else parameters

    def _refuse_strategy(self, strategy: Any) -> None:
        strategies.refuse_foreign_engine(strategy, "GradKitPrecision")
        if self._masters is not None and strategies.is_sharded(strategy):
            raise ValueError(
                f"GradKitPrecision({self.precision!r}) can't keep master weights under {type(strategy).__name__}. "
                "FSDP keeps fp32 shards itself: give `fully_shard` a `MixedPrecisionPolicy`, or use a mixed precision."
            )

    def _refuse_optimizers(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers:
            if isinstance(optimizer, LBFGS) and (self.scaler is not None or self._masters is not None):
                raise ValueError(
                    f"LBFGS evaluates the loss several times a step, which {self.precision!r} does not allow. "
                    "Use the precision 'bf16-mixed' or '32-true', or another optimizer."
                )
            if self._masters is not None and is_a(optimizer, "ZeroRedundancyOptimizer"):
                raise ValueError(
                    f"ZeroRedundancyOptimizer keeps its own list of parameters, so {self.precision!r} can't give it "
                    "master weights. Use the precision '16-mixed' or 'bf16-mixed'."
                )
