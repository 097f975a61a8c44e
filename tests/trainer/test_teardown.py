"""No patch or hook outlives `fit`, whatever raised on the way."""

import lightning.pytorch as pl
import pytest
import torch

from tests.helpers import Regressor, loader, regression
from tests.pieces import all_together, build, trainer_with

pytestmark = pytest.mark.usefixtures("no_charts")


def left_behind(trainer, model):
    """The methods that an instance overrides, the hooks on the model and its optimizers, and our attributes."""
    loop, plugin = trainer.fit_loop.epoch_loop, trainer.precision_plugin
    owners = [trainer, trainer.strategy, plugin, trainer.fit_loop, loop, loop._results, model, *trainer.optimizers]
    owners += [loop.automatic_optimization, loop.manual_optimization]
    found = [name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))]
    found += [name for owner in owners for name in vars(owner) if "gradkit" in name]
    found += [name for name, p in model.named_parameters() if p._post_accumulate_grad_hooks or p._backward_hooks]
    found += [name for name, m in model.named_modules() if m._forward_hooks or m._forward_pre_hooks]
    for owner in (*trainer.optimizers, torch.optim.Optimizer.step.__globals__):
        entries = owner if isinstance(owner, dict) else vars(owner)
        found += [name for name, hooks in entries.items() if name.endswith("_hooks") and hooks]
    return found + ([] if type(trainer) is pl.Trainer else [type(trainer)])


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(regression(2))


def raising(error):
    def hook(*_, **__):
        raise error

    return hook


@pytest.mark.parametrize("fault", ["setup", "on_fit_start", "on_train_start", "on_after_backward", "on_fit_end"])
@pytest.mark.parametrize("pieces", [all_together, lambda: build("masters")], ids=["all", "plugin"])
@pytest.mark.parametrize("culprit", ["callback", "module"])
def test_nothing_stays_when_an_earlier_handler_raises_too(culprit, pieces, fault):
    """The module's fault comes after our `setup`. Lightning then never reaches our `on_exception`."""
    handlers = {"on_exception": raising(OSError("handler"))}
    rude = type("Rude", (pl.Callback,), handlers if culprit == "callback" else {})()
    data = type("Rude", (Data,), handlers if culprit == "module" else {})()
    model = type("Failing", (Regressor,), {fault: raising(KeyError(fault))})()
    trainer = trainer_with(rude, *pieces())
    with pytest.raises(OSError, match="handler"):
        trainer.fit(model, data)
    assert left_behind(trainer, model) == []


def test_nothing_stays_when_an_earlier_teardown_raises():
    model = Regressor()
    trainer = trainer_with(type("Rude", (pl.Callback,), {"teardown": raising(OSError())})(), *all_together())
    with pytest.raises(OSError, match="^$"):
        trainer.fit(model, loader(regression(2)))
    assert left_behind(trainer, model) == []
