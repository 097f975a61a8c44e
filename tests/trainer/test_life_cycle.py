"""From import to the end of `fit`: the pack changes nothing that it was not asked to, and leaves nothing behind."""

import copy
import pickle

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loops.optimization.automatic import Closure
from torch.utils.data import DataLoader, default_collate

import lightning_gradkit as kit
from tests.helpers import Given, Regressor, loader, pack_warnings, regression, rows, short_at, stock_fp16, weights
from tests.pieces import PIECES, all_together, build, leave_alone, trainer_with
from tests.ranks import on_ranks, parallel
from tests.scripts import python

pytestmark = pytest.mark.usefixtures("no_charts")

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


class Manual(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Copying(pl.Callback):
    """Copies the Trainer at each point of a run where stock Lightning can."""

    copies = 0

    def copy(self, trainer, *_):
        if trainer.global_step < 2:
            for twin in (pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)):
                assert twin.global_step == trainer.global_step
                assert torch.equal(weights(twin.lightning_module), weights(trainer.lightning_module))
            self.copies += 1

    on_fit_start = on_train_start = on_train_batch_start = on_before_backward = on_after_backward = copy
    on_before_optimizer_step = on_train_batch_end = copy


@pytest.mark.parametrize("module", [Regressor, Manual])
@pytest.mark.parametrize("name", [*PIECES, "all", "stock scaler"])
def test_the_trainer_pickles_and_copies_during_fit_and_trains_as_without(name, module):
    def run(*callbacks):
        special = {"all": all_together, "stock scaler": lambda: [stock_fp16(256.0), *build("guard", "accumulation")]}
        model, pieces = module(), special[name]() if name in special else build(name)
        trainer_with(*pieces, *callbacks).fit(model, loader(regression(4)))
        return weights(model)

    copying = Copying()
    if name == "stock scaler":  # torch refuses to pickle its scaler between unscaling and the step
        copying.on_before_optimizer_step = leave_alone
    assert torch.equal(run(copying), run())
    assert copying.copies > 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: kit.DivergenceRollback(2),
        lambda: kit.GradientGuard(drop_bad_samples=True),
        lambda: kit.ChunkedForward("middle", 2),
        lambda: kit.GradientNoiseScale(1),
    ],
)
def test_the_trainer_pickles_with_the_other_pieces_of_automatic_optimisation(make):
    def run(*callbacks):
        trainer_with(make(), *build("accumulation"), *callbacks).fit(model := Regressor(), loader(regression(4)))
        return weights(model)

    assert torch.equal(run(copying := Copying()), run())
    assert copying.copies > 6


class Data(pl.LightningDataModule):
    """Its bound `collate` takes the DataModule, and so the Trainer, to each worker."""

    def __init__(self, **options):
        super().__init__()
        self.options = options

    def collate(self, samples):
        return default_collate(samples)

    def train_dataloader(self):
        return DataLoader(list(zip(*regression(1, 16)[0], strict=True)), 4, collate_fn=self.collate, **self.options)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:Consider setting `persistent_workers")  # each epoch is to pickle the Trainer anew
def test_spawned_workers_can_take_a_bound_collate_function():
    def run(**options):
        model = Regressor()
        trainer_with(*all_together(), max_epochs=2).fit(model, Data(**options))
        return weights(model)

    assert torch.equal(run(num_workers=1, multiprocessing_context="spawn"), run())


OUTSIDE_A_BATCH = ["on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_train_end"]


@pytest.mark.parametrize("hook", [*OUTSIDE_A_BATCH, "on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("name", ["histograms", "stats", "report", "hook", "guard", "skip", "mixed"])
def test_a_manual_step_in_a_hook_is_as_stock(name, hook):
    class Eager(Given):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    setattr(Eager, hook, lambda self, *_: self.training_step(rows(10)[0]))
    model = Eager()
    model.automatic_optimization = False
    trainer_with(*build(name)).fit(model, loader(rows(1, 2)))
    assert model.weight.item() == -3 - (10 if hook in OUTSIDE_A_BATCH else 20)


@pytest.mark.parametrize("hook", OUTSIDE_A_BATCH)
@pytest.mark.parametrize("accumulating", [False, True])
def test_a_manual_step_in_a_hook_is_clipped(hook, accumulating):
    class Eager(Given):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    setattr(Eager, hook, lambda self: self.training_step(rows(10)[0]))
    model = Eager()
    model.automatic_optimization = False
    pieces = [kit.GradientValueClipping(4), *([kit.GradientAccumulation(1, "batches")] if accumulating else [])]
    trainer_with(*pieces).fit(model, loader(rows(1, 2)))
    assert model.weight.item() == -7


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


@pytest.mark.parametrize("name", ["skip", "split", "guard", "stats", "mixed"])
def test_a_forgotten_return_gets_lightnings_warning(name):
    class Forgetful(Regressor):
        def training_step(self, batch):
            self.loss(batch)

    Closure.warning_cache.clear()  # Lightning says it once in a process
    with pack_warnings(), pytest.warns(UserWarning, match="`training_step` returned `None`"):
        trainer_with(*build(name)).fit(Forgetful(), loader(regression(3)))


def test_a_batch_dropped_for_memory_is_not_taken_for_a_forgotten_return(recwarn):
    Closure.warning_cache.clear()
    model = Regressor()
    short_at(model, {1: "forward"})
    trainer_with(kit.OOMSkip()).fit(model, loader(regression(3)))
    texts = [str(each.message) for each in recwarn]
    assert any("Out of memory" in text for text in texts)
    assert not any("returned `None`" in text for text in texts)


class Stopping(pl.Callback):
    def __init__(self, after, checkpoint=None):
        self.after, self.checkpoint = after, checkpoint

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx + 1 == self.after:
            if self.checkpoint:
                trainer.save_checkpoint(self.checkpoint)
            trainer.should_stop = True


@pytest.mark.parametrize("exact", [True, False])
def test_open_batches_are_counted_on_all_ranks_at_a_stop_and_after_a_resume(exact):
    def run(rank):
        found = []
        for callbacks, checkpoint in ([Stopping(5, "open.ckpt")], None), ([], "open.ckpt"):
            piece = kit.GradientAccumulation(3) if exact else kit.OOMSkip()
            trainer = trainer_with(
                piece, *callbacks, accumulate_grad_batches=1 if exact else 3, **parallel("ddp", size=3)
            )
            trainer.fit(Given(), loader(rows(*range(9))), ckpt_path=checkpoint)
            found.append(trainer.callback_metrics["grad/lost_batches"].item())
        return found

    assert on_ranks(3, run) == [[6, 6]] * 3


@pytest.mark.parametrize("piece", [lambda: kit.GradientAccumulation(3), kit.OOMSkip], ids=["accumulation", "skip"])
@pytest.mark.parametrize("position", [0, 1, 2, 5])
def test_a_none_from_the_loader_is_counted(position, piece):
    batches = rows(*[1] * 6)
    batches[position] = None
    trainer = trainer_with(piece())
    trainer.fit(Given(), loader(batches))
    assert trainer.callback_metrics["grad/dropped_batches"] == 1
    assert trainer.callback_metrics["grad/lost_batches"] == 0


def test_a_none_from_one_ranks_loader_is_counted_on_all():
    def run(rank):
        batches = [None if (rank, index) in {(0, 1), (1, 1), (1, 5)} else b for index, b in enumerate(rows(*[1] * 6))]
        trainer = trainer_with(kit.GradientAccumulation(3), **parallel("ddp"))
        trainer.fit(Given(), loader(batches))
        return trainer.callback_metrics["grad/dropped_batches"].item()

    assert on_ranks(2, run) == [3, 3]


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")  # the callbacks change on purpose
@pytest.mark.parametrize("between", ["guard", "stats", "skip", "mixed"])
def test_a_window_does_not_outlive_a_run_without_accumulation(between):
    batches = rows(*[1] * 9)
    trainer_with(kit.GradientAccumulation(3), Stopping(2, "open.ckpt")).fit(Given(), loader(batches))
    plain = trainer_with(*build(between))
    plain.fit(Given(), loader(batches), ckpt_path="open.ckpt")
    plain.save_checkpoint("plain.ckpt")
    again = trainer_with(kit.GradientAccumulation(3), max_epochs=2)
    again.fit(Given(), loader(batches), ckpt_path="plain.ckpt")
    assert again.logger.values("grad/window_items") == [3, 3, 3]
    assert again.callback_metrics["grad/lost_batches"] == 2


@pytest.mark.parametrize("interval", ["epoch", "step"])
@pytest.mark.parametrize("tag", ["grad/norm", "grad/norm_clipped", "grad_norm/weight", "grad/window_loss"])
def test_a_plateau_scheduler_can_monitor_our_tags_before_the_first_logging_step(tag, interval):
    class Plateau(Given):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.0)
            self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            config = {"scheduler": self.scheduler, "monitor": tag, "interval": interval}
            return {"optimizer": optimizer, "lr_scheduler": config}

    model = Plateau()
    model.weight.data.fill_(1)
    trainer = trainer_with(kit.GradientStatsLogger(), kit.GradientAccumulation(1), max_epochs=2, log_every_n_steps=50)
    trainer.fit(model, loader(rows(3, 3)))
    assert model.scheduler.best == pytest.approx(3)
