import pytest
import torch
from torch import nn

from lightning_gradkit import gradients_to_vector, vector_to_gradients
from tests.helpers import Tagger, flat, token_batches


def test_gradients_go_to_a_vector_and_back():
    model = Tagger(sparse=True)
    model.unused, model.frozen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), requires_grad=False)
    model.loss(token_batches([5])[0]).backward()
    vector = gradients_to_vector(model)
    wanted = flat([torch.zeros(2), *(p.grad for p in model.parameters() if p.grad is not None)])
    assert torch.equal(vector.double(), wanted)
    vector_to_gradients(2 * vector, model.parameters())
    assert torch.equal(gradients_to_vector(model), 2 * vector)
    assert model.unused.grad is None
    assert model.embed.weight.grad.is_sparse
    with pytest.raises(ValueError, match=rf"need \({len(vector)},\)"):
        vector_to_gradients(vector[1:], model)
