import math
from random import Random

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import SumMetric

from lightning_gradkit import GradientGuard, GradKitWarning
from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.ops import copies
from tests.helpers import Regressor, fit, needs_torchscript, poisoned, regression

LARGE = (32768, 4)
WRITES = {
    "in place": lambda module: module.bank.add_(math.nan),
    "through data": lambda module: module.bank.data.fill_(math.nan),
    "through a view": lambda module: module.row.fill_(math.nan),
    "replaced": lambda module: setattr(module, "bank", module.bank * math.nan),
    "new data": lambda module: setattr(module.bank, "data", module.bank * math.nan),
    "grown": lambda module: setattr(module, "bank", torch.cat([module.bank, module.bank * math.nan])),
    "by a kernel": lambda m: nn.functional.batch_norm(
        m.bank.new_full((2, m.bank.numel()), math.nan), m.bank.view(-1), m.bank.new_ones(m.bank.numel()), training=True
    ),
}


def holding(bank, persistent=False):
    module = nn.Module()
    module.register_buffer("bank", bank, persistent=persistent)
    module.row = bank[0]
    return module


def address(tensor):
    return torch._C._data_address(tensor)


@pytest.fixture
def device():
    return torch.device("cpu")


class TestSnapshots:
    """The tests for other devices import this class, and give it their own `device`."""

    @pytest.mark.parametrize("only_poisoned", [False, True])
    @pytest.mark.parametrize("shape", [(3, 4), LARGE])
    @pytest.mark.parametrize("write", WRITES)
    def test_any_write_is_undone(self, device, write, shape, only_poisoned):
        module = holding(torch.ones(shape, device=device))
        state, bank = ModuleState(module), module.bank
        for _ in range(3):
            snapshot = state.snapshot().buffers
            for _ in range(2):
                WRITES[write](module)
                state.snapshot()
                snapshot.restore(only_poisoned=only_poisoned)
                assert module.bank is bank
                assert torch.equal(bank, torch.ones(shape, device=device))

    def test_a_buffer_that_is_only_read_stays_in_place_and_has_no_copy_on_its_device(self, device):
        module = holding(torch.ones(LARGE, device=device), persistent=True)
        states, start, places = (ModuleState(module), ModuleState(module)), address(module.bank), set()
        for state in states * 3:
            snapshot = state.snapshot().buffers
            module.bank.sum(), module.bank[:5] @ module.bank[:4]
            snapshot.restore()
            assert snapshot._saved[0].value.is_cpu
            places.add(address(snapshot._saved[0].value))
            del snapshot
        assert address(module.bank) == start
        assert len(places) == 1
        assert (start in places) == (device.type == "cpu")

    @pytest.mark.parametrize("takers", [1, 2])
    def test_a_buffer_that_is_written_in_every_step_keeps_its_address(self, device, takers):
        module = holding(torch.ones(LARGE, device=device))
        addresses = set() if device.type == "cpu" else {address(module.bank)}  # on the host, after the first write
        states = [ModuleState(module) for _ in range(takers)]
        for _ in range(4):
            snapshots = [state.snapshot().buffers for state in states]
            module.bank.add_(1)
            addresses.add(address(module.bank))
            (copy,) = {address(snapshot._saved[0].value) for snapshot in snapshots}
            assert copy not in addresses
        assert len(addresses) == 1

    def test_a_buffer_that_was_filled_once_loses_its_copy_on_the_device(self, device):
        module = holding(torch.ones(LARGE, device=device))
        state = ModuleState(module)
        state.snapshot()
        module.bank.add_(1)
        values = [state.snapshot().buffers._saved[0].value for _ in range(copies.QUIET_LOOKS)]
        assert values[0].device == module.bank.device
        assert values[-1].is_cpu
        assert (address(values[-1]) == address(module.bank)) == (device.type == "cpu")

    @pytest.mark.parametrize("seed", range(6))
    def test_snapshots_of_views_of_one_storage_in_any_order(self, device, seed, monkeypatch):
        monkeypatch.setattr(copies, "QUIET_LOOKS", 3)
        random, memory = Random(seed), torch.zeros(2 * LARGE[0], LARGE[1], device=device)
        modules = [holding(view) for view in (memory, memory[: LARGE[0]], memory[LARGE[0] :], memory.t())]
        takers, taken = [(module, ModuleState(module)) for module in modules * 2], []
        for _ in range(60):
            module, state = random.choice(takers)
            action = random.choices(["take", "write", "restore", "drop"], [4, 1, 1, 1])[0]
            if action == "take":
                taken.append((module, state.snapshot().buffers, module.bank.to("cpu", copy=True)))
            elif action == "write":
                module.bank.data[random.randrange(4)] += 1
            elif taken:
                module, snapshot, wanted = taken.pop(random.randrange(len(taken)))
                if action == "restore":
                    snapshot.restore()
                    assert torch.equal(module.bank.cpu(), wanted)


@pytest.mark.parametrize("shared", ["from numpy", "to numpy"])
def test_a_write_through_numpy_is_undone(shared):
    array = np.ones(LARGE, np.float32)
    module = holding(torch.from_numpy(array) if shared == "from numpy" else torch.ones(LARGE))
    array = array if shared == "from numpy" else module.bank.numpy()
    snapshot = ModuleState(module).snapshot().buffers
    array[0] = 5
    snapshot.restore()
    assert (array == 1).all()
    assert (module.bank == 1).all()


def test_only_poisoned_leaves_healthy_modules_and_masks_of_inf_alone():
    model = nn.ModuleList(holding(torch.full((2, 2), value)) for value in (1.0, 1.0, -math.inf))
    snapshot = ModuleState(model).snapshot().buffers
    model[0].bank.fill_(math.inf), model[1].bank.fill_(2), model[2].bank[0].fill_(3)
    snapshot.restore(only_poisoned=True)
    assert [float(module.bank[0, 0]) for module in model] == [1, 2, 3]


def test_a_cache_that_grew_goes_back_with_its_length():
    module = holding(torch.ones(4, 2))
    module.length = 4
    snapshot = ModuleState(module).snapshot().buffers
    module.bank, module.length = torch.ones(9, 2), 9
    snapshot.restore()
    assert len(module.bank) == module.length == 4


def test_buffers_that_are_poisoned_from_their_start_do_not_stay():
    model = nn.ModuleDict({"lazy": nn.LazyBatchNorm1d(), "plain": nn.Module()})
    model.register_buffer("mean", None)
    snapshot, bad = ModuleState(model).snapshot().buffers, torch.full((4, 2), math.nan)
    model.lazy(bad)
    model.mean = bad
    model.plain.register_buffer("late", bad)
    snapshot.restore()
    assert model.mean is None
    assert not hasattr(model.plain, "late")
    assert model.lazy.running_var.tolist() == [1, 1]


@needs_torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_scripted_module_is_restored():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.BatchNorm1d(2))))
    snapshot = ModuleState(model).snapshot()
    model(torch.full((4, 2), math.nan))
    snapshot.restore()
    assert [buffer.tolist() for buffer in model.buffers()] == [[0, 0], [1, 1], 0]


def test_a_metric_added_later_is_restored():
    model = nn.Module()
    state = ModuleState(model)
    state.snapshot()
    model.total = SumMetric()
    model.total.update(1)
    snapshot = state.snapshot()
    model.total.update(2)
    snapshot.restore()
    assert model.total.compute() == 1


def test_the_guard_restores_a_memory_bank_and_a_batch_norm_added_in_mid_run():
    class Growing(Regressor):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 0:
                self.norm = nn.BatchNorm1d(8, affine=False)

        def loss(self, batch):
            self.bank[:8] += batch[0]
            return super().loss(batch)

    model, batches = Growing(), regression(4)
    model.register_buffer("bank", torch.zeros(LARGE), persistent=False)
    with pytest.warns(GradKitWarning, match="skipped step 2"):
        fit(model, [*batches[:2], poisoned(batches[2]), batches[3]], GradientGuard())
    torch.testing.assert_close(model.bank[:8], sum(batches[index][0] for index in (0, 1, 3)))
    assert model.norm.num_batches_tracked == 2
    assert model.norm.running_mean.isfinite().all()
