from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch

from lightning_gradkit.batches.layout import BatchReader, UnknownLayoutError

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
        [torch.ones(3, 8, 8)] * 6,
    ],
)
def test_a_doubtful_batch_is_not_cut(batch):
    with pytest.raises(UnknownLayoutError):
        BatchReader().halves(batch)
