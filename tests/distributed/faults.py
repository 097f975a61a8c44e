"""Running out of memory at any operator of a pass, FSDP's and autograd's own included."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import out_of_memory


def _fills_a_bucket(func):
    aten = torch.ops.aten
    is_in_place = func in (aten.mul.out, aten.copy_.default, aten.zero_.default)
    return is_in_place and hasattr(torch._C._current_autograd_node(), "variable")


class FailAt(TorchDispatchMode):
    """Fails at the operator with this number, counted over all the blocks that it is entered for.

    With `spares_buckets`, DDP's writes into its buckets pass the failure on to the next operator. They
    allocate nothing, and plain DDP can't recover from an error inside its own hook.
    """

    def __init__(self, number, spares_buckets=False):
        super().__init__()
        self.number, self.count, self.fired, self.spares_buckets = number, 0, False, spares_buckets

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "placements") for kind in types):
            return NotImplemented  # A DTensor comes back as operators on its local tensor.
        if func.namespace != "profiler" and "wait_tensor" not in func.name():
            self.count += 1
            if self.count == self.number and self.spares_buckets and _fills_a_bucket(func):
                self.number += 1
            if self.count == self.number:
                self.fired = True
                raise out_of_memory()
        return func(*args, **(kwargs or {}))
