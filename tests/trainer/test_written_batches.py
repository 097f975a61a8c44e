"""The hooks after a split evaluation step find in the batch what they would have found without the split."""

from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch

import lightning_gradkit as kit
from lightning_gradkit.batches.trees import tensors_in
from tests.helpers import as_it_is, make_trainer, out_of_memory, pack_warnings


@dataclass
class Images:
    x: torch.Tensor
    score: torch.Tensor | None = None


def by_key(batch):
    batch["score"], batch["more"] = batch["x"].sum(1), {"rows": list(batch["x"]), "sign": batch["x"] > 0}


def over_a_placeholder(batch):
    batch["out"]["score"], batch["out"]["label"] = batch["x"].sum(1), batch["x"].argmax(1)


def twice(batch):
    batch[0] = batch[0].square()


def by_attribute(batch):
    batch.score = batch.x.sum(1)


def in_each_sample(batch):
    for row, target in zip(*batch, strict=True):
        target["score"] = row.sum()


def scalar_cast(batch):
    batch["task"] = batch["task"].clone()


def offsets_copied(batch):
    batch["cu_seqlens"] = batch["cu_seqlens"].clone()


CASES = {
    by_key: lambda x: {"x": x},
    over_a_placeholder: lambda x: {"x": x, "out": {"score": torch.zeros(len(x)), "label": torch.zeros(len(x)).long()}},
    twice: lambda x: [x, x[:, 0]],
    by_attribute: Images,
    in_each_sample: lambda x: (x, [{"boxes": row[: 1 + index % 2]} for index, row in enumerate(x)]),
    scalar_cast: lambda x: {"x": x, "task": torch.tensor(3)},
    offsets_copied: lambda x: {"input_ids": x.flatten().long(), "cu_seqlens": 3 * torch.arange(len(x) + 1)},
}


class Writing(pl.LightningModule):
    def __init__(self, write, fits):
        super().__init__()
        self.write, self.fits, self.seen = write, fits, None

    def validation_step(self, batch):
        if self.write is twice:  # once before memory runs out
            twice(batch)
        rows = len(batch["cu_seqlens"]) - 1 if self.write is offsets_copied else len(next(tensors_in(batch))[1])
        if rows > self.fits:
            raise out_of_memory()
        self.write(batch)

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.seen = dict(tensors_in(batch))


def seen_by_hook(write, fits, **options):
    x = torch.randn(7, 3, generator=torch.Generator().manual_seed(0))
    model, data = Writing(write, fits), torch.utils.data.DataLoader([CASES[write](x)], None, collate_fn=as_it_is)
    with pack_warnings() as said:
        make_trainer(kit.OOMSplit(**options)).validate(model, data)
    assert ["the batch ran in" in text for text in said] == [True] * (fits < 7)
    return model.seen


@pytest.mark.parametrize("fits", [1, 2, 4])
@pytest.mark.parametrize("write", CASES)
def test_a_hook_finds_the_whole_batchs_entries(write, fits):
    torch.testing.assert_close(seen_by_hook(write, fits), seen_by_hook(write, 7))


def test_rows_are_not_put_in_the_order_of_a_users_splitter():
    def strided(batch):
        return [[value[part::2] for value in batch] for part in range(2)]

    x = torch.randn(7, 3, generator=torch.Generator().manual_seed(0))
    found = seen_by_hook(twice, 4, splitter=strided)
    torch.testing.assert_close(found["batch[0]"], x.square())  # as the attempt at the whole batch has left it
