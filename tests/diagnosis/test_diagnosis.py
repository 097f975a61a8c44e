import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import seed_everything
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradkit import GradientAccumulation, GradientGuard, GradKitPrecision, replay_incident
from tests.diagnosis.traps import WHERE, Block, Trapped, diagnosed, planted
from tests.helpers import MemoryLogger, Regressor, fit, pack_warnings, regression
from tests.ranks import on_ranks, parallel


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("phase", WHERE)
def test_a_planted_fault_is_traced_and_its_file_replays(phase, fp16, ranks):
    def run(rank):
        options = {
            "plugins": GradKitPrecision(init_scale=256) if fp16 else None,
            **(parallel("ddp") if ranks > 1 else {}),
        }
        with pack_warnings() as texts:
            fit(
                Trapped(),
                planted(phase) if rank == ranks - 1 else regression(6),
                GradientGuard(),
                GradientAccumulation(3),
                **options,
            )
        return texts

    (text,), *others = on_ranks(2, run) if ranks > 1 else [run(0)]
    assert not any(others)
    assert (
        f"step 1: its gradient is not finite. In micro-batch 1 (batch 4) on rank {ranks - 1}, {WHERE[phase][0]}" in text
    )
    (path,) = Path("incidents").iterdir()
    assert text.endswith(path.name)
    assert torch.load(path, weights_only=True)["format_version"] == 1
    finding = replay_incident(path, Trapped())
    assert (finding.phase, finding.module) == (phase, WHERE[phase][1])


def test_a_fault_in_the_loss_or_between_modules_goes_to_the_owner():
    class BadLoss(Regressor):
        def loss(self, batch):
            return (-super().loss(batch)).sqrt()

    class Between(Block):
        def forward(self, x, mark):
            return self.trap(self.linear(x) / 0, mark)

    assert "in forward, in `training_step`: the loss is NaN" in diagnosed(BadLoss(), regression(1))
    model = Trapped()
    model.blocks[2] = Between()
    assert "in forward, in `blocks.2`: it passes inf to `blocks.2.trap`" in diagnosed(model, regression(1))


def test_masks_of_minus_infinity_are_not_blamed():
    class Masked(Trapped):
        def __init__(self):
            super().__init__()
            self.attention, self.softmax = nn.MultiheadAttention(4, 1), nn.Softmax(-1)

        def loss(self, batch):
            x, y = batch
            mask = nn.Transformer.generate_square_subsequent_mask(len(x))
            x = self.attention(x, x, x, attn_mask=mask)[0]
            return super().loss((self.softmax(x @ x.T + mask) @ x, y))

    for phase in ("forward", "backward"):
        assert WHERE[phase][0] in diagnosed(Masked(), planted(phase))


def test_the_log_of_a_zero_in_the_data_is_not_put_down_to_the_layer_that_gets_it():
    class Logarithmic(Regressor):
        def loss(self, batch):
            return super().loss((batch[0].abs().log(), batch[1]))

    ((x, y),) = regression(1)
    x[2] = 0
    assert "in forward, in `training_step`: it passes -inf to `first`" in diagnosed(Logarithmic(), [(x, y)])


def test_a_mask_that_hides_a_whole_row_is_named():
    class Attend(nn.Module):
        def forward(self, x, mask):
            return (x @ x.T + mask).softmax(-1) @ x

    class Masked(Regressor):
        def __init__(self):
            super().__init__()
            self.attend = Attend()

        def loss(self, batch):
            mask = torch.full((len(batch[0]),) * 2, -math.inf).triu()
            return super().loss((self.attend(batch[0], mask), batch[1]))

    assert "in `attend`: it gives NaN from an input that holds -inf" in diagnosed(Masked(), regression(1))


@pytest.mark.parametrize(("reentrant", "module"), [(False, "blocks.1.trap"), (True, "training_step")])
def test_activation_checkpointing(reentrant, module):
    class Checkpointed(Trapped):
        def loss(self, batch):
            x, y = batch
            x = checkpoint(self.blocks[1], self.blocks[2](self.blocks[0](x, 0), 0), y[0, 0], use_reentrant=reentrant)
            return self.head(x).square().mean()

    assert f"in backward, in `{module}`" in diagnosed(Checkpointed(), planted("backward"))


def test_replay_uses_the_saved_random_state_and_changes_nothing():
    class Lively(Regressor):
        def __init__(self):
            super().__init__(norm=True)
            self.seen, self.outputs, self.calls = torchmetrics.SumMetric(), [], 0

        def training_step(self, batch):
            draws = torch.rand(()).item(), random.random(), np.random.rand()  # noqa: NPY002
            self.seen.update(1)
            self.outputs.append(draws)
            self.calls += 1
            self.log("calls", 1.0, on_epoch=True, reduce_fx="sum")
            return self.loss(batch) * (math.nan if sum(draws) > 1.8 else 1)

    def run(diagnose):
        seed_everything(0, verbose=False)
        model, logger = Lively(), MemoryLogger()
        with pack_warnings() as texts:
            fit(model, regression(20), GradientGuard(diagnose=diagnose), logger=logger)
        state = [tensor.tolist() for tensor in model.state_dict().values()]
        return texts, (state, model.seen.compute(), model.outputs, model.calls, logger.rows)

    (texts, found), (_, wanted) = run(True), run(False)
    assert found == wanted
    assert all("in forward" in text for text in texts[:3])
    assert all(replay_incident(path, Lively()).phase == "forward" for path in Path("incidents").iterdir())


def test_a_fault_that_does_not_recur_is_called_so():
    class Once(Regressor):
        def on_before_optimizer_step(self, optimizer):
            self.last.bias.grad[0] = math.nan

    assert "did not recur" in diagnosed(Once(), regression(1))
    assert replay_incident(next(Path("incidents").iterdir()), Once()) is None


def test_a_collective_in_the_step_cannot_hang_the_replay():
    class Gathering(Trapped):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss + 0 * self.all_gather(torch.ones(())).sum()

    def run(rank):
        with pack_warnings() as texts:
            fit(Gathering(), planted("forward") if rank else regression(6), GradientGuard(), **parallel("ddp"))
        return texts

    assert "could not be replayed" in on_ranks(2, run)[0][0]


def test_masked_nan_labels_are_not_blamed_for_a_fault_in_backward():
    class Masking(Trapped):
        def loss(self, batch):
            return super().loss((batch[0], batch[1].nan_to_num(0.0)))

    x, y = planted("backward")[4]
    y[3, 1] = math.nan
    assert WHERE["backward"][0] in diagnosed(Masking(), [(x, y)])


@pytest.mark.parametrize(("kind", "norm"), [(None, False), (None, True), ("ddp", False), ("fsdp2", False)])
def test_a_spike_is_put_down_to_its_rank_batch_block_and_row(kind, norm):
    def run(rank):
        ((x, y),) = regression(1, 8 * 142, seed=rank)
        if rank or not kind:
            y[141 * 8 + 5] = 1e3
        model = Regressor(norm)
        model.last.weight.data.mul_(0.01)
        batches = DataLoader(TensorDataset(x, y), 8)
        callbacks = GradientGuard(spike_sigmas=12), GradientAccumulation(2, "samples")
        with pack_warnings() as texts:
            fit(model, batches, *callbacks, **parallel(kind, model) if kind else {})
        return texts

    (text,) = on_ranks(2, run)[0] if kind else run(0)
    assert "is a spike. `last` has" in text
    if kind == "fsdp2":
        assert "Batch 141 on rank 1 has the largest loss" in text
    else:
        assert f"row 5 of batch 141 on rank {int(bool(kind))} (dataset index 1133)" in text


def test_a_hidden_state_does_not_put_the_blame_on_the_batch_before():
    class Carrying(Regressor):
        carried = 0

        def loss(self, batch):
            loss = super().loss(batch) * (1 + self.carried)
            self.carried = batch[0].mean()
            return loss

    batches = regression(2)
    batches[1][0][3] = math.nan
    with pack_warnings() as said:
        fit(Carrying(), batches, GradientGuard(), accumulate_grad_batches=2)
    assert "(batch 1) on rank 0, the fault is in the input" in said[0]


def test_an_incident_is_replayed_in_its_epoch():
    class Later(Regressor):
        def loss(self, batch):
            return super().loss(batch) * (math.nan if self.current_epoch else 1)

    with pack_warnings():
        fit(Later(), regression(1), GradientGuard(), max_epochs=2)
    assert replay_incident("incidents/step1-rank0.pt", Later()).phase == "forward"
