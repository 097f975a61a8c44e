"""Adding the cause and the remedy to torch's error about half and fp32 tensors that meet."""

import re

_HALF = re.compile(r"Half|[Ff]loat16")
_FP32 = re.compile(r"Float(?!16)|\bfloat(32)?\b")


def explain_dtype_error(error: BaseException | None, precision: str, dtype: object) -> None:
    """The error keeps its type and its traceback. Python 3.10 has no `add_note`."""
    if not isinstance(error, (RuntimeError, ValueError)) or len(error.args) != 1:
        return
    message = error.args[0]
    if isinstance(message, str) and _HALF.search(message) and _FP32.search(message) and "GradKit" not in message:
        error.args = (
            f"{message}\n\nGradKitPrecision({precision!r}) makes the weights and the batch {dtype}. Unlike Lightning's "
            "own plugin, it leaves buffers, new tensors and `self.dtype` in fp32, so that they stay accurate. Cast one "
            "operand where this failed, as in `buffer.lerp_(weight.float(), 0.1)` or `x.to(weight.dtype)`. In a hook, "
            f"you can also run the model under `torch.autocast(self.device.type, {dtype})`.",
        )
