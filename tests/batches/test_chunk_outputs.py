"""Outputs and weights that chunks can't be trusted with: each trains as the whole batch does."""

import random

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import lightning_gradkit as kit
from lightning_gradkit.batches.merging import merged
from tests.helpers import Module, fit, pack_warnings

ROWS, LENGTH = 16, 12


class Encoded(Module):
    def __init__(self, encode, use):
        super().__init__()
        torch.manual_seed(0), random.seed(0)
        self.encoder, self.use = Encoder(encode), use

    def loss(self, batch):
        return (self.use(self.encoder, *batch) - 0.3).square().mean()


class Encoder(nn.Module):
    def __init__(self, encode):
        super().__init__()
        self.linear, self.gru, self.encode = nn.Linear(4, 4), nn.GRU(4, 4, batch_first=True), encode
        self.table, self.shift = nn.Embedding(LENGTH + 1, 4), nn.Parameter(torch.zeros(4))
        self.average = nn.Parameter(torch.ones(4), requires_grad=False)
        self.is_set, self.most_rows = False, 0

    def forward(self, x, lengths):
        self.most_rows = max(self.most_rows, len(x) * torch.is_grad_enabled())
        return self.encode(self, x, lengths)


def batches(ragged_from):
    generator = torch.Generator().manual_seed(0)
    lengths = [torch.full((ROWS,), LENGTH), torch.tensor([LENGTH] * 6 + list(range(11, 1, -1)))]
    return [(torch.randn(ROWS, LENGTH, 4, generator=generator), lengths[at >= ragged_from]) for at in range(3)]


def as_it_is(encoder, *batch):
    return encoder(*batch)


def compared(encode, use=as_it_is, chunks=4, ragged_from=0):
    """The pack's warnings, and the most rows that the encoder has had with a graph."""
    fit(wanted := Encoded(encode, use), batches(ragged_from))
    with pack_warnings() as said:
        fit(model := Encoded(encode, use), batches(ragged_from), kit.ChunkedForward("encoder", chunks))
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=1e-5, atol=1e-6)
    return said, model.encoder.most_rows


def recurrent(self, x, lengths):
    return pad_packed_sequence(self.gru(pack_padded_sequence(x, lengths, True, False))[0], True)[0]


def with_padding_mask(self, x, lengths):
    y = recurrent(self, x, lengths)
    return y, torch.arange(y.size(1)) >= lengths[:, None]


def masked_mean(encoder, *batch):
    y, is_padding = encoder(*batch)
    return y.sum(1) / (~is_padding).sum(1, keepdim=True)


def with_layers_dropped(self, x, _):
    return tuple(self.linear(x) * layer for layer in range(9) if not layer or random.random() < 0.5)


def averaging(self, x, _):
    self.average.data.lerp_(x.abs().mean((0, 1)), 0.01)
    return self.linear(x) * self.average.clone()


def by_frequency(self, _, lengths):
    self.table.scale_grad_by_freq = True
    return self.table(lengths)


def summed_by_row(encoder, *batch):
    tokens, rows = encoder(*batch)
    return torch.zeros(ROWS, 4).index_add(0, rows, tokens)


def unpadded(self, x, lengths):
    is_token = torch.arange(LENGTH) < lengths[:, None]
    return self.linear(x[is_token]), is_token.nonzero()[:, 0]


@pytest.mark.parametrize(
    ("encode", "use", "cause"),
    [
        (with_padding_mask, masked_mean, "other widths"),
        (lambda self, x, _: self.linear(x[:, : random.randint(2, 12)]), as_it_is, "other widths"),
        (with_layers_dropped, lambda encoder, *batch: encoder(*batch)[-1], "other numbers"),
        (unpadded, summed_by_row, "indices"),
        (
            lambda self, x, _: (self.linear(x), torch.arange(LENGTH)),
            lambda encoder, *batch: (output := encoder(*batch))[0] * output[1][:, None] / LENGTH,
            "indices",
        ),
        (averaging, as_it_is, "update `Encoder.average`"),
        (by_frequency, as_it_is, "scale_grad_by_freq"),
    ],
)
def test_what_chunks_would_change_gets_the_whole_batch(encode, use, cause):
    (message,), most_rows = compared(encode, use)
    assert (cause in message, most_rows) == (True, ROWS)


def test_chunks_are_first_padded_in_a_call_that_is_not_checked():
    (message,), _ = compared(with_padding_mask, masked_mean, ragged_from=1)
    assert "other widths" in message


def test_padding_that_a_bias_spoils_after_the_first_step_is_found():
    model = Encoded(lambda self, x, lengths: recurrent(self, x, lengths) + self.shift, as_it_is)
    with pytest.warns(kit.GradKitWarning, match="other widths"):
        fit(model, batches(0)[:2], kit.ChunkedForward("encoder", 4))


def test_a_padded_teacher_in_inference_mode_stays_in_chunks():
    def taught(encoder, x, lengths):
        with torch.inference_mode():
            target = encoder(x, lengths)
        return encoder.linear(x) - target.clone()

    calls, model = [], Encoded(lambda self, x, lengths: calls.append(len(x)) or recurrent(self, x, lengths), taught)
    fit(model, batches(0), kit.ChunkedForward("encoder", 4))
    assert calls.count(ROWS) == 2  # the checks of the first two calls


def test_sampled_indices_stay_in_chunks():
    def acting(self, x, _):
        return (logits := self.linear(x)), distributions.Categorical(logits=logits).sample()

    assert compared(acting, lambda encoder, *batch: encoder(*batch)[0]) == ([], 5)


def test_a_shape_with_one_channel_is_not_taken_for_the_rows():
    def shaped(encoder, *batch):
        y, shape = encoder(*batch)
        return y.view(-1, *shape).sum(1)

    assert compared(lambda self, x, _: (self.linear(x).flatten(1), x[:, None].shape[1:]), shaped, ROWS)[0] == []


def initialised_by_data(self, x, _):
    if not self.is_set:
        self.shift.data, self.is_set = -x.mean((0, 1)) * 10, True
    return self.linear(x + self.shift)


def with_masked_weight(self, x, _):
    self.linear.weight.data *= torch.ones(4, 4).tril()
    return self.linear(x)


@pytest.mark.parametrize("ragged_from", [0, 1])
@pytest.mark.parametrize("encode", [recurrent, initialised_by_data, with_masked_weight])
def test_what_joins_to_the_whole_batch_stays_in_chunks(encode, ragged_from):
    assert compared(encode, ragged_from=ragged_from) == ([], 5)


@pytest.mark.parametrize("chunks", [4, ROWS])
@pytest.mark.parametrize("transforms", [[], [distributions.TanhTransform()]])
def test_a_distribution_has_the_whole_batchs_shape(chunks, transforms):
    def encode(self, x, _):
        normal = distributions.Independent(distributions.Normal(self.linear(x[:, 0]), 1.0), 1)
        return distributions.TransformedDistribution(normal, transforms) if transforms else normal

    said, most_rows = compared(encode, lambda encoder, *batch: encoder(*batch).rsample(), chunks)
    assert (said, most_rows <= 5) == ([], True)


@pytest.mark.parametrize(
    ("shapes", "sizes", "wanted"), [([(7, 3), (7, 2)], [3, 2], (7, 5)), ([(4, 4), (4, 4)], [4, 4], (4, 4))]
)
def test_a_shape_counts_the_rows_only_where_chunks_show_them(shapes, sizes, wanted):
    assert merged(list(map(torch.Size, shapes)), sizes, sizes) == wanted


def test_backward_uses_the_attention_kernel_of_the_call():
    def attend(self, x, _):
        return F.scaled_dot_product_attention(*[self.linear(x)[:, None]] * 3)

    def penalised(encoder, x, lengths):
        with sdpa_kernel(SDPBackend.MATH):
            y = encoder(x.requires_grad_(), lengths)
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    assert compared(attend, penalised) == ([], 5)
    assert torch.backends.cuda.flash_sdp_enabled()


def test_backward_keeps_the_order_of_the_attention_kernels():
    def attend(self, x, _):
        firsts.add(torch._C._get_sdp_priority_order()[0])
        return self.linear(x)

    def prioritised(encoder, *batch):
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return encoder(*batch)

    firsts = set()
    compared(attend, prioritised)
    assert firsts == {int(SDPBackend.MATH)}
