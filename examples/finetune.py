"""Fine-tunes distilgpt2 on the docstrings of Python's standard library, with lines of very different lengths.

    pip install transformers
    python examples/finetune.py [STEPS]

The first run downloads the model, about 350 MB, from huggingface.co.
"""

import sys
from functools import partial

import lightning.pytorch as pl
import torch
from byte_lm import standard_library_docstrings
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import lightning_gradkit as kit

NAME = "distilbert/distilgpt2"


class FineTuner(pl.LightningModule):
    """Knows nothing about lightning_gradkit."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(NAME).train()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.log("val_loss", self.model(**batch).loss, batch_size=int((batch["labels"][:, 1:] != -100).sum()))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def collate(tokenizer: PreTrainedTokenizerBase, lines: list[str]) -> dict[str, Tensor]:
    batch = dict(tokenizer(lines, padding=True, truncation=True, max_length=32, return_tensors="pt"))
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def main(steps: int = 20) -> None:
    pl.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    lines = [line.strip() for line in standard_library_docstrings(100_000).splitlines() if len(line.split()) > 1]
    make_loader = partial(DataLoader, batch_size=4, collate_fn=partial(collate, tokenizer))
    held_out, training = lines[::50], [line for index, line in enumerate(lines) if index % 50]

    callbacks = [
        kit.GradKit(),
        kit.GradientStatsLogger(groups="by_role"),
        kit.GradientAccumulation(tokens_per_step=96, shift_labels=True),
        kit.GradientNormClipping(1.0),
    ]
    model = FineTuner()
    trainer = pl.Trainer(max_steps=steps, callbacks=callbacks, log_every_n_steps=2, enable_checkpointing=False)
    before = trainer.validate(model, make_loader(held_out), verbose=False)[0]["val_loss"]
    trainer.fit(model, make_loader(training, shuffle=True))
    after = trainer.validate(model, make_loader(held_out), verbose=False)[0]["val_loss"]
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
