"""Running out of memory at any operator of a pass, FSDP's and autograd's own included."""

from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import out_of_memory


class FailAt(TorchDispatchMode):
    """Fails at the operator with this number, counted over all the blocks that it is entered for."""

    def __init__(self, number):
        super().__init__()
        self.number, self.count, self.fired = number, 0, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "placements") for kind in types):
            return NotImplemented  # A DTensor comes back as operators on its local tensor.
        if func.namespace != "profiler" and "wait_tensor" not in func.name():
            self.count += 1
            if self.count == self.number:
                self.fired = True
                raise out_of_memory()
        return func(*args, **(kwargs or {}))
