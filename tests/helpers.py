"""Models, data and independent answers that the tests share."""

import copy
import warnings
from contextlib import contextmanager

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from lightning_gradkit import GradKitWarning

VOCABULARY = 11


def make_trainer(*callbacks, package=pl, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
        "use_distributed_sampler": False,
    }
    return package.Trainer(callbacks=list(callbacks), **{**defaults, **options})


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def loader(batches):
    """Ready-made batches, passed on exactly as they are."""
    return DataLoader(batches, batch_size=None, collate_fn=as_it_is)


def as_it_is(batch):
    return batch


def fit(model, batches, *callbacks, ckpt_path=None, val=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model, loader(batches) if isinstance(batches, list) else batches, val, ckpt_path=ckpt_path)
    return trainer


def stock_fp16(scale=65536.0, **options):
    """Lightning's own plugin with real fp16. The Trainer's flag would fall back to bf16 on a CPU."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale, **options))


def scale_of(trainer):
    return trainer.precision_plugin.scaler.get_scale()


def sgd(lr=0.1, **options):
    return lambda parameters: torch.optim.SGD(parameters, lr=lr, **options)


def adamw(lr=0.01, **options):
    return lambda parameters: torch.optim.AdamW(parameters, lr=lr, **options)


class Module(pl.LightningModule):
    """Takes its optimizer from `make_optimizer`, and with `scheduled` counts the steps of a scheduler."""

    make_optimizer = None
    scheduled = False

    def using(self, make_optimizer=None, scheduled=False):
        self.make_optimizer, self.scheduled = make_optimizer, scheduled
        return self

    def configure_optimizers(self):
        optimizer = (self.make_optimizer or sgd())(self.parameters())
        if not self.scheduled:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def scheduler_steps(trainer):
    return trainer.lr_scheduler_configs[0].scheduler.last_epoch


class Given(Module):
    """Its gradient is the mean of the batch's rows, and SGD at rate 1 makes the weight minus their sum."""

    def __init__(self, size=1, dtype=torch.float32):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size, dtype=dtype))
        self.using(sgd(1.0))

    def using(self, make_optimizer=None, scheduled=False):
        return super().using(make_optimizer or sgd(1.0), scheduled)

    def loss(self, batch):
        return (self.weight * batch).sum(dim=1).mean()


def rows(*values):
    """One batch of one sample for each value."""
    return [torch.tensor(value, dtype=torch.float32).view(1, -1) for value in values]


class Regressor(Module):
    def __init__(self, norm=False, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.first = nn.Linear(4, 8)
            self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()
            self.middle = nn.Linear(8, 8)
            self.last = nn.Linear(8, 2)

    def forward(self, x):
        return self.last(torch.tanh(self.middle(torch.tanh(self.norm(self.first(x))))))

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self(x).to(y.dtype), y)


def regression(count, size=8, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    sizes = [size] * count if isinstance(size, int) else size
    return [tuple(torch.randn(n, width, generator=generator, dtype=dtype) for width in (4, 2)) for n in sizes]


def poisoned(batch, value=float("nan")):
    x, y = batch
    return torch.full_like(x, value), y


class Tagger(Module):
    """A model of tokens whose loss is the mean, or sum, over the labels that are not -100."""

    def __init__(self, reduction="mean", sparse=False):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embed = nn.Embedding(VOCABULARY, 8, sparse=sparse)
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
            self.head = nn.Linear(8, VOCABULARY)
        self.reduction = reduction

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = torch.tanh(layer(hidden))
        return self.head(hidden)

    def loss(self, batch):
        logits, labels = self(batch["tokens"]).flatten(0, 1), batch["labels"].flatten()
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        total = F.cross_entropy(logits, labels, reduction="sum")
        # Written out, so that a batch without labels has NaN gradients as well as a NaN loss.
        return (
            total
            if self.reduction == "sum"
            else total / (labels != -100).sum() + 0 * logits.sum() / (labels != -100).sum()
        )


def token_batches(counts, seed=0, samples=4, width=None):
    """A batch for each count, with that many labels scattered over its rows."""
    generator = torch.Generator().manual_seed(seed)
    width = width or -(-max(counts) // samples) + 1
    batches = []
    for count in counts:
        tokens, labels = torch.randint(VOCABULARY, (2, samples, width), generator=generator)
        labels.view(-1)[torch.randperm(samples * width, generator=generator)[count:]] = -100
        batches.append({"tokens": tokens, "labels": labels})
    return batches


def joined(batches):
    first = batches[0]
    if isinstance(first, dict):
        return {key: torch.cat([batch[key] for batch in batches]) for key in first}
    return tuple(torch.cat(parts).double() for parts in zip(*batches, strict=True))


def flat(tensors):
    whole = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
    return torch.cat([tensor.detach().to_dense().flatten().double() for tensor in whole])


def weights(model):
    return flat(model.parameters())


def plain_torch(model, windows, max_norm=None, make_optimizer=None):
    """The weights after one float64 step on each window, taken as one big batch. Pass an untrained model."""
    model = copy.deepcopy(model).double()
    model.reduction = "mean"
    optimizer = (make_optimizer or sgd())(model.parameters())
    for window in windows:
        optimizer.zero_grad()
        model.loss(joined(window)).backward()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return weights(model)


def in_windows(batches, size):
    return [batches[start : start + size] for start in range(0, len(batches), size)]


def relative_error(found, wanted, start=0):
    return float((found - wanted).norm() / (wanted - start).norm())


def assert_same_training(found, wanted, start, tolerance=1e-5):
    """Compare what the weights have learned, which is much stricter than comparing the weights."""
    error = relative_error(found, wanted, weights(start))
    assert error < tolerance, f"the updates differ by {error:.2e}"


class Applied(pl.Callback):
    """Keeps the gradient of every step that the optimizer completes, using only torch's own hook."""

    def __init__(self):
        self.gradients = []

    def on_train_start(self, trainer, pl_module):
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(self._keep)

    def _keep(self, optimizer, *_):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.gradients.append(flat(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters))

    @property
    def values(self):
        return [float(gradient) for gradient in self.gradients]


class MemoryLogger(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def series(self, tag):
        return {step: row[tag] for step, row in self.rows if tag in row}

    def values(self, tag):
        return list(self.series(tag).values())

    @property
    def tags(self):
        return {tag for _, row in self.rows for tag in row}


def read_events(folder):
    events = EventAccumulator(str(folder), size_guidance={"histograms": 0, "scalars": 0})
    return events.Reload()


@contextmanager
def pack_warnings():
    """The texts of the pack's warnings, once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GradKitWarning)
        try:
            yield texts
        finally:
            texts.extend(str(each.message) for each in caught if each.category is GradKitWarning)


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for an accelerator."""

    NAMES = frozenset({"item", "tolist", "cpu", "__bool__", "__float__", "__int__", "bincount", "nonzero", "equal"})

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in self.NAMES
        return func(*args, **(kwargs or {}))


class ReadsPerBatch(pl.Callback):
    def __init__(self):
        self.counts = []

    def on_train_batch_start(self, *_):
        self.mode = HostReads().__enter__()

    def on_train_batch_end(self, *_):
        self.mode.__exit__(None, None, None)
        self.counts.append(self.mode.count)


def out_of_memory():
    return torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class _FailInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise out_of_memory()


class Shortage:
    """A forward hook that runs out of memory, in forward or backward, when `when(batch_idx, samples)` says so."""

    def __init__(self, model, layer, when):
        self.model, self.when, self.failures = model, when, 0
        layer.register_forward_hook(self)

    def __call__(self, module, inputs, output):
        phase = self.when(self.model.trainer.fit_loop.epoch_loop.batch_idx, len(output))
        self.failures += bool(phase)
        if phase == "forward":
            raise out_of_memory()
        return _FailInBackward.apply(output) if phase else output


def short_at(model, plan, layer=None, fits=0):
    """Fail in the phase `plan[batch_idx]`, for chunks of more than `fits` samples."""
    layer = layer or getattr(model, "first", None) or model.layers[0]
    return Shortage(model, layer, lambda index, size: size > fits and plan.get(index))
