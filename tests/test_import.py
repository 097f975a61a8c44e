"""Importing the package changes nothing in the process."""

import pytest

from tests.scripts import python

IMPORTING = """
import importlib, logging, os, random, signal, sys, threading, warnings
import numpy, torch, torchmetrics

package, order = sys.argv[1:]


def process():
    optimizers, modules = sys.modules["torch.optim.optimizer"], torch.nn.modules.module
    return {
        "environment": dict(os.environ),
        "root logger": (logging.root.level, list(logging.root.handlers)),
        "our warning filters": [f for f in warnings.filters if "gradkit" in repr(f).lower()],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": (threading.active_count(), torch.get_num_threads()),
        "random state": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "hooks": [len(optimizers._global_optimizer_pre_hooks), len(optimizers._global_optimizer_post_hooks),
                  len(modules._global_forward_hooks), sys.excepthook],
        "classes": [dict(vars(c)) for c in (pl.Trainer, pl.LightningModule, torch.Tensor, torch.optim.Optimizer)],
    }


if order == "pack first":
    import lightning_gradkit as kit
pl = importlib.import_module(package)
before = process()
import lightning_gradkit as kit
changed = [name for name, value in process().items() if value != before[name]]
assert not changed, changed


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return self.weight * batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def train():
    model = Model()
    pl.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False, callbacks=[kit.GradientValueClipping(2)], plugins=kit.GradKitPrecision("32"),
    ).fit(model, torch.utils.data.DataLoader([5.0], batch_size=None))
    assert model.weight.item() == -2


heard, handler, logger = [], logging.Handler(), logging.getLogger(package)
handler.emit = lambda record: heard.append(record.getMessage())
logger.addHandler(handler)
train()
assert any("GPU available" in text for text in heard), heard
logger.setLevel(logging.ERROR)
print("silenced:", file=sys.stderr, flush=True)
train()
"""


@pytest.mark.integration
@pytest.mark.parametrize("order", ["pack first", "Lightning first"])
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_importing_changes_nothing_in_the_process(package, order):
    assert "GPU available" not in python("-c", IMPORTING, package, order).partition("silenced:")[2]
