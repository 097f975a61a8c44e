"""Keeping DDP's own reducer in step on a rank whose pass was dropped or cut short.

The tool is a dummy loss, whose backward pass visits parameters and adds nothing to them. That tells
the reducer that they are ready, so it sends whatever their `.grad` holds.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.handshake import Handshake
from lightning_gradkit.distributed.reduced import reduced_by
from lightning_gradkit.distributed.sync import Action, Agreement, GradSync, RankStatus
from lightning_gradkit.ops.graph import dummy_loss, leaves, without_tensor_hooks
from lightning_gradkit.ops.tensors import gradient_dtype, is_cpu, sparse_zeros
from lightning_gradkit.utils.patches import Patches


class DDPSync(GradSync):
    """Lets a rank drop a micro-batch before its backward pass.

    Args:
        ddp: The wrapped model.
        control: The ranks that exchange their status.
        empty_forward: Runs the wrapper's forward pass around nothing.
        needs_backward: See `GradSync`.
    """

    sends_early = True

    def __init__(
        self,
        ddp: DistributedDataParallel,
        control: ControlGroup,
        empty_forward: Callable[[], None],
        needs_backward: str | None = None,
    ) -> None:
        super().__init__(control, needs_backward)
        self._ddp: Any = ddp
        self._empty_forward = empty_forward
        self._parameters = reduced_by(ddp)
        # The hooks of post-local SGD and PowerSGD count their steps, and a second round is none.
        self._hook_steps: list[tuple[Any, int]] = []

    @property
    def _reduces(self) -> bool:
        """Whether this micro-batch reduces gradients; False under `no_sync`."""
        return bool(self._ddp.require_backward_grad_sync)

    @override
    def begin(self, on_forward: Callable[[], None]) -> None:
        self.has_reduced = self.is_stuck = False
        self._hook_steps = [(state, state.iter) for _, state in self._ddp._comm_hooks if hasattr(state, "iter")]

    @override
    def joint_passes(self) -> AbstractContextManager[None]:
        # The reducer stays out of passes that may be abandoned, and `reconcile` reduces what came through.
        return self._ddp.no_sync()  # type: ignore[no-any-return]

    @override
    def skip_forward(self) -> None:
        # Under `no_sync` the reducer stays idle, so that later backward passes stay local.
        with self._ddp.no_sync():
            self._empty_forward()

    @override
    def end_forward(self) -> None:
        # DDP's own forward sets this when it completes. It decides whether the next one shares buffers.
        self._ddp.require_forward_param_sync = self._reduces

    @override
    def after_backward(self) -> None:
        self.has_reduced = self._reduces

    @override
    def forget_gradients(self) -> None:
        forget_gradients(self._ddp)

    @override
    def reconcile(self, status: RankStatus, known: Sequence[RankStatus]) -> Agreement:
        if self._reduces and not self.has_reduced:
            self._reduce()
        # A rank that split after DDP had averaged holds the average plus its missing part. A second
        # round adds that part, divided by the number of ranks, on every rank.
        late = self.has_reduced and status.has_event and not status.dropped
        agreement = super().reconcile(status._replace(needs_second_reduce=late, stuck=self.is_stuck), known)
        if agreement.totals.stuck:
            self._reset()
        elif agreement.action is Action.REDUCE_AGAIN:
            for state, step in self._hook_steps:
                state.iter = step
            self._reduce()
        return agreement

    def _reduce(self) -> None:
        """Average the gradients as they stand. It pairs with a peer's ordinary backward pass."""
        parameters = [parameter for parameter in self._parameters if parameter.requires_grad]
        loss = dummy_loss(parameters)
        self._ddp.reducer._rebuild_buckets()
        self._ddp.reducer.prepare_for_backward([loss] if self._ddp.find_unused_parameters else [])
        self._send(loss, parameters)

    def _reset(self) -> None:
        """Wait for the buckets in flight and start afresh."""
        torch.distributed.barrier(self._ddp.process_group)
        self._ddp.reducer._reset_state()
        self._ddp._has_rebuilt_buckets = False

    def _send(self, loss: Tensor, parameters: list[Tensor]) -> None:
        for module in self._ddp.module.modules():
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
                weight = module.weight
                if weight.requires_grad and weight.grad is None:  # DDP insists on a gradient for these
                    weight.grad = sparse_zeros(weight.shape, 1, gradient_dtype(weight), weight.device)
        # DDP's hooks run on the stream that it was built on, and autograd orders that stream with ours
        # only where a gradient passes between them. The dummy loss passes none.
        _synchronize(parameters)
        with without_tensor_hooks(parameters):
            loss.backward()
        _synchronize(parameters)


class RecoveringDDPSync(DDPSync):
    """Also lets a rank fail in the middle of a pass. For that it follows which parameters DDP has taken.

    Args:
        ddp: The wrapped model.
        control: The ranks that exchange their status.
        empty_forward: Runs the wrapper's forward pass around nothing.
        handshake: Notices collective calls in the user's code.
        patches: Where the hooks are registered.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        control: ControlGroup,
        empty_forward: Callable[[], None],
        handshake: Handshake,
        patches: Patches,
    ) -> None:
        super().__init__(ddp, control, empty_forward)
        self._handshake, self._patches = handshake, patches
        self._sent: list[int] = []
        self._unwatched = list(range(len(self._parameters)))
        self._on_forward: Callable[[], None] | None = None
        self._loss: Tensor | None = None
        self._is_armed = False
        self._postponed = patches.enter_context(ExitStack())
        patches.wrap(ddp, "_run_ddp_forward", self._enter_module)

    @override
    def begin(self, on_forward: Callable[[], None]) -> None:
        super().begin(on_forward)
        self._sent.clear()
        self._is_armed = False
        self._on_forward = on_forward
        for index in [index for index in self._unwatched if self._parameters[index].requires_grad]:
            self._unwatched.remove(index)
            node = torch.autograd.graph.get_gradient_edge(self._parameters[index]).node
            self._patches.enter_context(node.register_hook(lambda *_, index=index: self._sent.append(index)))

    @override
    def alone(self) -> AbstractContextManager[None]:
        return self._handshake.forward()

    @override
    def skip_forward(self) -> None:
        self._handshake.leave()
        super().skip_forward()

    @override
    def reconcile(self, status: RankStatus, known: Sequence[RankStatus]) -> Agreement:
        self._postponed.close()
        self.end_forward()
        # Statuses are known only in lockstep, where a collective is no news.
        return super().reconcile(status._replace(saw_collective=self._handshake.seen and not known), known)

    @override
    def before_backward(self, loss: Tensor) -> None:
        self._loss = loss if self._reduces else None

    @override
    def after_backward(self) -> None:
        super().after_backward()
        self._loss, self._is_armed = None, False

    @override
    @contextmanager
    def abort(self, cause: BaseException) -> Iterator[None]:
        if self._on_forward is not None:
            raise _unrecoverable("while DDP was sharing buffers or rebuilding buckets") from cause
        self._handshake.leave()
        # From the end of its forward pass on, DDP reduces in the next backward pass, even in that of a chunk.
        must_complete = self._is_armed or self._loss is not None
        waiting = [] if self._loss is None else self._waiting(self._loss)
        self._loss, self._is_armed = None, False
        yield
        if must_complete:
            try:
                self._complete(waiting)
            except Exception as error:
                raise _unrecoverable("inside DDP's own reduction") from error

    def _enter_module(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        """DDP has shared its buffers, and is about to run the user's code."""
        on_forward, self._on_forward = self._on_forward, None
        if on_forward is None:
            return original(*args, **kwargs)
        on_forward()
        with self.alone():
            output = original(*args, **kwargs)
        if self._handshake.seen and self._reduces:
            # The ranks may have to abandon this pass, so the reducer stays out of it, as it will in lockstep.
            self._postponed.enter_context(self.joint_passes())
        self._is_armed = self._reduces
        return output

    def _waiting(self, loss: Tensor) -> list[Tensor]:
        """The parameters that DDP still expects from a failed backward pass from `loss`."""
        sent = set(self._sent)
        waiting = [p for index, p in enumerate(self._parameters) if p.requires_grad and index not in sent]
        if self._ddp.find_unused_parameters:
            reachable = set(leaves(loss))
            return [parameter for parameter in waiting if parameter in reachable]
        return waiting

    def _complete(self, waiting: list[Tensor]) -> None:
        """Send the buckets that a failed backward pass left waiting."""
        self.has_reduced = True
        if not self._sent:
            self._reduce()
        elif waiting:
            self._send(dummy_loss(waiting), waiting)
        else:  # All were sent, but DDP's last step, which copies the averages back, went down with the pass.
            self.is_stuck = True


def forget_gradients(model: nn.Module) -> None:
    """Tell DDP, if that is what the model is, that passes since its last reduction left no gradient."""
    if isinstance(model, DistributedDataParallel) and model.find_unused_parameters:
        model.reducer._reset_state()


def _unrecoverable(where: str) -> RuntimeError:
    return RuntimeError(
        f"Memory ran out {where}, which can't be repeated on one rank, so the run can't go on. Leave more "
        "memory free, for example with `DDPStrategy(gradient_as_bucket_view=True)`."
    )


def _synchronize(parameters: list[Tensor]) -> None:
    for device in {parameter.device for parameter in parameters}:
        if not is_cpu(device):
            getattr(torch, device.type).synchronize(device)
