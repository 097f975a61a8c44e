"""BatchNorm's running statistics. No training loss reads them, so no trial shows that they are spoilt."""

import torch
from torch import Tensor, nn

from lightning_gradkit.ops.foreach import clone_all, is_plain
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import main_device
from lightning_gradkit.utils.messages import announce, truncate_list


class RunningStatistics:
    """Keeps their latest finite values, on each rank alone. The weights are sound, so they need no rollback."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._good: dict[str, tuple[Tensor, Tensor]] = {}
        self._times_mended = 0

    @torch.no_grad()
    def mend(self, step: int) -> None:
        """This waits for the device."""
        if not (live := self._find()):
            return
        tensors = [tensor for pair in live.values() for tensor in pair]
        are_finite = tensor_norms(tensors, torch.inf, main_device(tensors)).view(-1, 2).isfinite().all(1).tolist()
        spoilt = [path for path, is_finite in zip(live, are_finite, strict=True) if not is_finite]
        mended = [f"`{path}`" for path in spoilt if self._put_back(path, *live[path])]
        copies = clone_all(tensors)
        self._good = dict(zip(live, zip(copies[::2], copies[1::2], strict=True), strict=True))
        if mended:
            self._times_mended += 1
            announce(
                f"At step {step}, DivergenceRollback has put earlier values in place of NaN or inf in the running "
                f"statistics of {truncate_list(mended, 3)}. Look for NaN or huge values in the data. GradientGuard "
                "keeps NaN out of these statistics.",
                self._times_mended,
            )

    def _put_back(self, path: str, mean: Tensor, variance: Tensor) -> bool:
        """Channel by channel, and both: a variance of inf comes with a mean that is huge, and finite."""
        good = self._good.get(path)
        if good is None or good[0].shape != mean.shape or not all(each.isfinite().all() for each in good):
            return False
        is_sound = mean.isfinite() & variance.isfinite()
        for now, earlier in zip((mean, variance), good, strict=True):
            now.copy_(now.where(is_sound, earlier.to(now)))
        return True

    def _find(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {
            path: (mean, variance)
            for path, module in self._model.named_modules()
            if isinstance(module, nn.modules.batchnorm._NormBase)
            if (mean := module.running_mean) is not None and (variance := module.running_var) is not None
            if is_plain(mean) and not (nn.parameter.is_lazy(mean) or mean.is_meta or mean.is_inference())
        }
