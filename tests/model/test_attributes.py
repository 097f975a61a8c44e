from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from lightning_gradkit.model import attributes
from lightning_gradkit.model.attributes import AttributeSnapshot
from tests.helpers import Regressor, fit, pack_warnings, poisoned, regression, sgd, weights

CHANGES = {
    "number": (lambda: 1000, lambda module: setattr(module, "kept", module.kept + 1)),
    "tensor": (lambda: torch.zeros(300, 300), lambda module: module.kept.data[0].add_(1)),
    "array": (lambda: np.zeros(3), lambda module: module.kept.fill(1)),
    "counter": (lambda: Counter(a=1), lambda module: module.kept.update("ab")),
    "queue": (lambda: deque([1, 2], 2), lambda module: module.kept.append(3)),
    "set": (lambda: {1}, lambda module: module.kept.add(2)),
    "nested": (lambda: defaultdict(list, a=[[], []]), lambda module: module.kept["a"][1].append(1)),
    "long list": (lambda: list(range(10_000)), lambda module: module.kept.append(1)),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_is_named_and_undone(kind):
    (make, change), module = CHANGES[kind], nn.Module()
    module.kept, module.other = make(), make()
    snapshot = AttributeSnapshot([module])
    assert snapshot.changed() == []
    change(module)
    assert snapshot.changed() == ["kept"]
    snapshot.restore()
    assert np.all(np.asarray(module.kept == make()))


def test_a_snapshot_stays_small_however_much_has_been_collected():
    module = nn.Module()
    module.rows = [[[1.0, 2.0] for _ in range(64)] for _ in range(300)]
    module.table = {index: [[] for _ in range(8)] for index in range(4000)}
    assert len(AttributeSnapshot([module])._kept) <= attributes.MOST_OBJECTS


class Centred(Regressor):
    """Its loss depends on a running mean that is no buffer."""

    def __init__(self):
        super().__init__()
        self.centre, self.rows, self.sizes = torch.zeros(2), torch.zeros(()), defaultdict(list)
        self.using(sgd(0.01))

    def loss(self, batch):
        output = self(batch[0])
        self.rows += len(output)
        self.sizes["train"].append(len(output))
        self.centre.lerp_(output.detach().mean(0).nan_to_num(), 0.1)
        return (output - self.centre - batch[1]).square().mean()


def test_a_trial_of_the_snapshots_changes_none():
    batches = regression(30) + [(x, 5 * y) for x, y in regression(12, seed=1)]
    watched, plain = Centred(), Centred()
    fit(watched, batches, kit.DivergenceRollback())
    fit(plain, batches)
    assert torch.equal(weights(watched), weights(plain))
    assert (watched.rows, watched.sizes) == (plain.rows, plain.sizes)


@pytest.mark.parametrize("drops", [False, True])
def test_nor_does_the_replay_of_a_bad_step(drops):
    batches, model = regression(4), Centred()
    batches[1] = poisoned(batches[1])
    with pack_warnings():
        fit(model, batches, kit.GradientGuard(drop_bad_samples=drops))
    assert (model.rows, model.sizes) == (32, {"train": [8] * 4})
