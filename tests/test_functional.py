import math
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gradkit import gradients_to_vector, vector_to_gradients
from lightning_gradkit.functional.batches import BatchReader, UnknownLayoutError
from lightning_gradkit.functional.groups import default_groups, matches, parse_groups
from lightning_gradkit.functional.norms import tensor_norms, total_norm
from tests.helpers import Tagger, flat, token_batches

CPU = torch.device("cpu")


def norm(tensors, p=2.0):
    return total_norm(tensor_norms(tensors, p, CPU), p).item()


@pytest.mark.parametrize("make", [torch.randn, torch.rand, lambda size: torch.full((size,), 0.1)])
def test_the_norm_of_50_million_values(make):
    values = make(50_000_001)
    exact = math.sqrt(sum(chunk.double().square().sum().item() for chunk in values.split(1 << 20)))
    assert norm([values]) == pytest.approx(exact, rel=1e-5)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("p", [0.5, 1, 2, 3, 16, math.inf])
@pytest.mark.parametrize("exponent", [-30, -22, -12, 0, 19, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_norms_are_right_at_any_magnitude(dtype, exponent, p):
    base = torch.randn(70, 130, dtype=dtype) * 10.0**exponent
    tensors = [base, base.t(), base[::2, ::3], base[0, 0], base[:0], None, torch.zeros(3)]
    values = np.abs(np.concatenate([t.to(torch.complex128).numpy().ravel() for t in tensors if t is not None]))
    assert norm(tensors, p) == pytest.approx(
        np.linalg.norm(values / 10.0**exponent, p) * 10.0**exponent, rel=1e-5, abs=0
    )


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_one_bad_value_makes_the_norm_non_finite(dtype, value, p):
    tensor = torch.ones(300_000, dtype=dtype)
    tensor[-7] = value
    assert not math.isfinite(norm([torch.ones(3), tensor], p))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("p", [2, 3])
def test_a_norm_copies_no_whole_tensor(dtype, p):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view:
                self.size = max(self.size, result.numel())
            return result

    tensor = torch.ones(3000, 1000, dtype=dtype)
    with Largest() as largest:
        norm([tensor, tensor.t(), tensor[:, ::2], tensor[:1].expand(3000, -1)], p)
    assert largest.size <= 1 << 18


@pytest.mark.parametrize(
    ("pattern", "name", "wanted"),
    [
        ("layers.1", "model.layers.1.weight", True),
        ("layers.1", "model.layers.10.weight", False),
        ("bias", "a.bias", True),
        ("bias", "a.in_proj_bias", False),
        ("*bias", "a.in_proj_bias", True),
        ("layers.*.attn", "layers.3.attn.q.weight", True),
        ("layers.[01]", "layers.2.weight", False),
        ("model._orig_mod.head", "model.head.weight", True),
    ],
)
def test_patterns_match_whole_dotted_parts(pattern, name, wanted):
    assert matches(pattern, name) is wanted


@pytest.mark.parametrize("groups", [[], {}, [""], [None], {"a": []}, [["a"]], 1.5])
def test_malformed_groups_are_named(groups):
    with pytest.raises(ValueError, match="`groups` must be"):
        parse_groups("groups", groups)


def test_default_groups_are_the_models_blocks():
    def groups(**children):
        return list(default_groups([name for name, _ in nn.ModuleDict(children).named_parameters()]))

    def stack(depth):
        return nn.Sequential(*(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)) for _ in range(depth)))

    wrapped = nn.ModuleDict({"embed": nn.Embedding(1, 1), "blocks": stack(3), "head": nn.Linear(1, 1)})
    assert groups(model=wrapped) == ["model.embed", "model.blocks.0", "model.blocks.1", "model.blocks.2", "model.head"]
    assert groups(net=nn.Sequential(stack(3), nn.Linear(1, 1))) == ["net.0.0", "net.0.1", "net.0.2", "net.1"]
    assert groups(layer=nn.Linear(1, 1)) == ["layer"]
    assert groups(layers=stack(100))[:2] == ["layers.0-2", "layers.3-5"]
    assert len(groups(layers=stack(1000))) <= 48


Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    names: list
    task: str = "all"


class Wrapper(UserDict):
    pass


def containers(x):
    names = [f"n{value}" for value in x[:, 0].tolist()]
    return {
        "tensor": x,
        "tuple": (x, x + 1),
        "fields in a list": [x, x + 1],
        "named tuple": Pair(x, None),
        "mapping": OrderedDict(x=x, nested={"y": x[:, 0], "names": names}, scale=torch.tensor(2), array=x.numpy()),
        "user dict": Wrapper(x=x),
        "dataclass": Record(x, names),
        "strings": names,
        "ragged samples": [row[: 1 + int(row[0]) % 2] for row in x],
        "samples of one shape": list(x),
        "detection": (tuple(x), tuple({"boxes": row[None]} for row in x)),
    }


@pytest.mark.parametrize("kind", containers(torch.ones(1, 2)))
def test_each_kind_of_batch_is_halved_between_samples(kind):
    x = torch.arange(15).view(5, 3)
    batch, reader = containers(x)[kind], BatchReader(batch_size=5)
    assert reader.size(batch) == 5
    assert repr(reader.halves(batch)) == repr((containers(x[:3])[kind], containers(x[3:])[kind]))
    assert repr(batch) == repr(containers(x)[kind])
    assert reader.size(containers(x[:2])[kind]) == 2


@pytest.mark.parametrize(
    "batch",
    [
        {"x": torch.ones(4, 2), "edges": torch.ones(2, 9)},
        {"x": torch.ones(4, 2), "thing": object()},
        (pack_sequence([torch.ones(2, 1)] * 2), torch.ones(2)),
        [torch.ones(3, 8, 8)] * 6,
    ],
)
def test_a_doubtful_batch_is_not_cut(batch):
    with pytest.raises(UnknownLayoutError):
        BatchReader().halves(batch)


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
