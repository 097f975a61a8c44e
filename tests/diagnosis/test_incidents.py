"""Incident files: writing them, and replaying them later."""

import math
from collections import UserDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_gradkit import GradientGuard, replay_incident
from lightning_gradkit.diagnosis.packing import unpack
from tests.diagnosis.traps import WHERE, Trapped, diagnosed, planted
from tests.helpers import Regressor, fit, pack_warnings, poisoned, regression, weights
from tests.ranks import on_ranks, parallel


def test_files_are_capped_and_a_failed_write_does_not_end_the_run(tmp_path):
    bad = [poisoned(regression(1)[0])] * 6
    diagnosed(Regressor(), bad, max_incidents=2, incident_dir=tmp_path / "here")
    assert sorted(path.name for path in (tmp_path / "here").iterdir()) == ["step0-rank0.pt", "step1-rank0.pt"]
    Path("file").touch()
    assert "No file was written" in diagnosed(Regressor(), bad, incident_dir="file/below")


def test_runs_that_share_a_folder_keep_each_other_s_files():
    names = ["step0-rank0.pt", "step0-rank0-2.pt", "step0-rank0-3.pt"]
    for rows, name in enumerate(names, 1):
        assert diagnosed(Regressor(), [poisoned(regression(1, rows)[0])]).endswith(name)
    saved = [torch.load(Path("incidents", name), weights_only=True)["batches"][0] for name in names]
    assert [len(unpack(each["arguments"], torch.device("cpu"))["batch"][0]) for each in saved] == [1, 2, 3]


def test_saved_weights_are_used_for_the_replay_and_then_put_back():
    broken, fresh = Regressor(), Regressor()
    broken.middle.weight.data[0, 0] = math.nan
    assert "its `weight` is not finite" in diagnosed(broken, regression(1), save_weights=True)
    assert replay_incident("incidents/step0-rank0.pt", fresh).module == "middle"
    assert torch.equal(weights(fresh), weights(Regressor()))
    assert all(parameter.grad is None for parameter in fresh.parameters())


Named = namedtuple("Named", "x y")


@dataclass
class Fields:
    x: torch.Tensor
    y: np.ndarray


class Wrapped(UserDict):
    def __getattr__(self, name):
        if name not in ("x", "y"):
            raise AttributeError(name)
        return self[name]


@pytest.mark.parametrize("kind", [Named, Fields, Wrapped])
def test_batches_of_any_container_come_back_from_the_file(kind):
    class ByField(Trapped):
        def training_step(self, batch):
            assert type(batch) is kind
            return self.loss((batch.x, torch.from_numpy(batch.y)))

    x, y = planted("backward")[4]
    diagnosed(ByField(), [kind(x=x, y=y.numpy())])
    assert replay_incident("incidents/step0-rank0.pt", ByField()).module == "blocks.1.trap"


def test_a_bad_file_or_another_model_gets_a_clear_error():
    diagnosed(Trapped(), planted("forward"))
    path = Path("incidents/step4-rank0.pt")
    with pytest.raises(ValueError, match=r"another model, a Trapped.*blocks\.0\.linear\.weight"):
        replay_incident(path, Regressor())
    torch.save({**torch.load(path), "format_version": 7}, "later.pt")
    torch.save({"state_dict": {}}, "other.pt")
    Path("cut.pt").write_bytes(path.read_bytes()[:2000])
    for name, message in [("later.pt", "Upgrade"), ("other.pt", "not an incident file"), ("cut.pt", "damaged")]:
        with pytest.raises(ValueError, match=message):
            replay_incident(name, Trapped())


class Callable:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __call__(self):
        return self.x, self.y


@pytest.mark.parametrize("phase", ["input", "backward"])
def test_a_module_that_reads_its_trainer_replays_a_callable_batch(phase):
    class Reading(Trapped):
        def training_step(self, batch, batch_idx):
            assert self.trainer.global_step == batch_idx
            return self.loss(batch()) * self.optimizers().param_groups[0]["lr"] / self.trainer.world_size

    assert f"in {'the input: batch.x' if phase == 'input' else phase}" in diagnosed(
        Reading(), [Callable(*batch) for batch in planted(phase)]
    )
    model = Reading()
    finding = replay_incident("incidents/step4-rank0.pt", model)
    assert (finding.phase, finding.module) == (phase, WHERE[phase][1])
    assert model._trainer is None


def test_a_batch_that_cannot_be_replayed_gives_the_finding_of_the_run():
    class NeedsItsData(Trapped):
        def training_step(self, batch):
            return self.loss(batch) / len(self.trainer.train_dataloader)

    diagnosed(NeedsItsData(), planted("forward"))
    with pack_warnings() as texts:
        assert replay_incident("incidents/step4-rank0.pt", NeedsItsData()).module == "blocks.1.trap"
    assert "The finding is that of the run" in texts[0]


def test_under_fsdp_the_batch_with_the_bad_loss_is_saved():
    def run(rank):
        model = Trapped()
        with pack_warnings() as texts:
            fit(model, planted("forward") if rank else regression(6), GradientGuard(), **parallel("fsdp2", model))
        return texts

    assert "(batch 4) on rank 1" in on_ranks(2, run)[0][0]
    assert replay_incident("incidents/step4-rank1.pt", Trapped()).module == "blocks.1.trap"
