"""A pass that the pack watches through a torch function mode gives what it gives under stock Lightning."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lightning_gradkit as kit
from tests.helpers import Regressor, fit, loader, make_trainer, needs_torchscript, out_of_memory, regression, weights

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:Out of memory in")

LENGTHS = [5, 2, 3, 1, 4, 4, 2]


class Encoding(pl.LightningModule):
    """Logs `body(self, x, padding)`."""

    def __init__(self, body, fits):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
        self.body, self.fits = body, fits

    def validation_step(self, batch):
        if len(batch[0]) > self.fits:
            raise out_of_memory()
        self.log("value", self.body(self, *batch))


def encoded(model, x, padding):
    """It reads the padded places too, which the fast path sets to zero."""
    return model.encoder(x, src_key_padding_mask=padding)[..., 0].abs().mean()


def logged(body, *callbacks, fits=100, lengths=LENGTHS):
    x = torch.randn(len(lengths), 5, 4, generator=torch.Generator().manual_seed(0))
    data = loader([(x, torch.arange(5) >= torch.tensor(lengths)[:, None])] * 6)
    return make_trainer(*callbacks).validate(Encoding(body, fits), data, verbose=False)[0]["value"]


def assert_as_stock(body, fits=4, **options):
    original = torch.overrides.has_torch_function
    assert logged(body, kit.OOMSplit(), fits=fits, **options) == pytest.approx(logged(body, **options), rel=1e-5)
    assert torch.overrides.has_torch_function is original


@pytest.mark.parametrize(("lengths", "fits"), [(LENGTHS, 4), ([5, 2, 0, 0], 2), ([5, 0, 3], 1)])
def test_an_encoder_keeps_its_fast_path_also_in_a_chunk_of_padding(lengths, fits):
    assert_as_stock(encoded, fits, lengths=lengths)


def test_it_keeps_it_after_something_has_compiled_in_the_chunk():
    double = torch.compile(lambda x: 2 * x, backend="eager")
    assert_as_stock(lambda model, x, padding: encoded(model, double(x), padding))


def test_the_compiler_may_be_reset_in_a_chunk():
    assert_as_stock(lambda *arguments: torch.compiler.reset() or encoded(*arguments))


def test_compiled_attention_is_not_compiled_again_for_each_chunk():
    def attend(x):
        torch.overrides.has_torch_function([x])  # as torch's attention layers do
        return x.tanh()

    hidden = torch.compile(attend, backend=(counter := CompileCounter()), fullgraph=True)
    assert_as_stock(lambda model, x, _: hidden(x).abs().mean(), 2, lengths=[5] * 4)
    assert counter.frame_count <= 3  # for chunks of the batch, for those of its copy, and for stock


@needs_torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_attention_may_be_scripted_in_a_chunk():
    assert_as_stock(lambda model, x, _: torch.jit.script(model.encoder)(x)[..., 0].abs().mean())


def test_a_weight_that_the_users_own_mode_drops_stays_dropped():
    def body(model, x, padding):
        with torch.device("cpu"):
            return F.l1_loss(x[..., 0], x[..., 1], weight=(~padding).float())

    assert_as_stock(body)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputed_loss_keeps_its_weight_in_an_own_backward(is_reentrant):
    class Weighted(Regressor):
        def training_step(self, batch):
            def errors(out):
                return F.l1_loss(out.tanh(), y, weight=y.abs(), reduction="none")

            x, y = batch
            return checkpoint(errors, self(x), use_reentrant=is_reentrant).mean()

        def backward(self, loss):
            torch.autograd.backward(loss)

    found, wanted = Weighted(), Weighted()
    fit(found, regression(2), kit.GradientAccumulation(2, "samples"))
    fit(wanted, regression(2), accumulate_grad_batches=2)
    torch.testing.assert_close(weights(found), weights(wanted))
