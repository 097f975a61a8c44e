"""Keeping DDP's own reducer in step on a rank whose pass was dropped or cut short."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gradkit.ops.graph import dummy_loss, leaves, without_tensor_hooks
from lightning_gradkit.utils.patches import Patches


class Reducer:
    """A tie's backward pass tells DDP that parameters are ready, so it sends whatever their `.grad` holds."""

    def __init__(self, ddp: Any) -> None:
        self._ddp: Any = ddp
        named = ddp.module.named_parameters()
        self._parameters: list[Tensor] = [
            parameter for name, parameter in named if name not in ddp.parameters_to_ignore
        ]
        self._sent: list[int] = []
        self._unwatched: list[int] = []
        self._hooks = Patches()
        self.entered_forward = False

    @classmethod
    def of(cls, strategy: Any) -> "Reducer | None":
        return cls(strategy.model) if isinstance(strategy.model, DistributedDataParallel) else None

    @property
    def syncs(self) -> bool:
        """Whether this micro-batch reduces gradients; False under `no_sync`."""
        return self._ddp.require_backward_grad_sync  # type: ignore[no-any-return]

    def watch(self, patches: Patches, around_forward: Callable[[], AbstractContextManager[Any]]) -> None:
        """Follow which parameters DDP has taken, and whether its forward has reached the user's code."""
        self._unwatched = list(range(len(self._parameters)))
        patches.enter_context(self._hooks)

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.entered_forward = True
            with around_forward():
                return original(*args, **kwargs)

        patches.wrap(self._ddp, "_run_ddp_forward", forward)

    def begin(self) -> None:
        self._sent.clear()
        self.entered_forward = False
        for index in [index for index in self._unwatched if self._parameters[index].requires_grad]:
            self._unwatched.remove(index)
            node = torch.autograd.graph.get_gradient_edge(self._parameters[index]).node
            self._hooks.enter_context(node.register_hook(lambda *_, index=index: self._sent.append(index)))

    @contextmanager
    def unarmed(self) -> Iterator[None]:
        """A forward pass in here leaves the reducer idle, so that later backward passes stay local."""
        with self._ddp.no_sync():
            yield

    def end_forward(self) -> None:
        """Tell DDP whether to share buffers in the next pass, as its own forward does when it completes."""
        self._ddp.require_forward_param_sync = self.syncs

    def reduce(self) -> None:
        """Average the gradients as they stand. It pairs with a peer's ordinary backward pass."""
        parameters = [parameter for parameter in self._parameters if parameter.requires_grad]
        loss = dummy_loss(parameters)
        self._ddp.reducer._rebuild_buckets()
        self._ddp.reducer.prepare_for_backward([loss] if self._ddp.find_unused_parameters else [])
        self._send(loss, parameters)

    def waiting(self, loss: Tensor) -> list[Tensor]:
        """The parameters that DDP still expects from a failed backward pass from `loss`."""
        sent = set(self._sent)
        waiting = [p for index, p in enumerate(self._parameters) if p.requires_grad and index not in sent]
        if self._ddp.find_unused_parameters:
            reachable = set(leaves(loss))
            return [parameter for parameter in waiting if parameter in reachable]
        return waiting

    def complete(self, waiting: list[Tensor]) -> bool:
        """Send the buckets that a failed backward pass left waiting.

        Returns False if all were sent already. DDP's last step, which copies the averages back, is
        then lost, and every rank must `reset`.
        """
        if not self._sent:
            self.reduce()
        elif waiting:
            self._send(dummy_loss(waiting), waiting)
        else:
            return False
        return True

    def reset(self) -> None:
        """Wait for the buckets in flight and start afresh. Every rank must call this."""
        torch.distributed.barrier(self._ddp.process_group)
        self._ddp.reducer._reset_state()
        self._ddp._has_rebuilt_buckets = False

    def forget_gradients(self) -> None:
        """After gradients are set to None, DDP must no longer count their parameters as used."""
        if self._ddp.find_unused_parameters:
            self._ddp.reducer._reset_state()

    def _send(self, loss: Tensor, parameters: list[Tensor]) -> None:
        for module in self._ddp.module.modules():
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
                weight = module.weight
                if weight.requires_grad and weight.grad is None:  # DDP insists on a gradient for these
                    weight.grad = _empty_sparse(weight)
        with without_tensor_hooks(parameters):
            loss.backward()


def _empty_sparse(weight: Tensor) -> Tensor:
    indices = torch.empty(1, 0, dtype=torch.long, device=weight.device)
    values = weight.new_empty(0, *weight.shape[1:])
    return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)
