"""A small byte-level transformer and its data. Nothing here knows about lightning_gradkit."""

import ast
import random
import sysconfig
from collections import OrderedDict
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity

START, PADDING = 256, -100
MAX_LENGTH = 96


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class ByteLM(pl.LightningModule):
    """Predicts the next byte.

    Args:
        width: The size of the hidden state.
        layers: The number of transformer blocks.
        heads: Attention heads in each block. They must divide `width`.
        learning_rate: The peak of the one-cycle schedule.
    """

    def __init__(self, width: int = 48, layers: int = 3, heads: int = 3, learning_rate: float = 1e-2) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"`heads` must divide `width`, but they are {heads} and {width}.")
        self.save_hyperparameters()
        self.embed, self.position = nn.Embedding(START + 1, width), nn.Embedding(MAX_LENGTH, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Sequential(OrderedDict(norm=nn.LayerNorm(width), linear=nn.Linear(width, 256)))
        self.perplexity = Perplexity(ignore_index=PADDING)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x).float()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = F.cross_entropy(self(batch["tokens"]).flatten(0, 1), batch["labels"].flatten(), ignore_index=PADDING)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.perplexity.update(self(batch["tokens"]), batch["labels"])
        self.log("val_perplexity", self.perplexity, prog_bar=True)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = max(int(self.trainer.estimated_stepping_batches), 20)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.learning_rate, steps, pct_start=0.15)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Text(pl.LightningDataModule):
    """Lines of text, each a sample of its own length.

    Args:
        text_file: Your own text. The default is the docstrings of Python's standard library.
        batch_size: Lines in a micro-batch.
    """

    def __init__(self, text_file: str | None = None, batch_size: int = 8) -> None:
        super().__init__()
        self.batch_size = batch_size
        text = standard_library_docstrings() if text_file is None else read_text(Path(text_file))
        encoded = (line.strip().encode() for line in text.splitlines())
        lines = [line[at : at + MAX_LENGTH] for line in encoded for at in range(0, len(line), MAX_LENGTH)]
        random.Random(0).shuffle(lines)
        held_out = min(len(lines) // 10, 256)
        self.training_lines, self.validation_lines = lines[held_out:], lines[:held_out] or lines

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training_lines, self.batch_size, shuffle=True, collate_fn=collate)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation_lines, self.batch_size, collate_fn=collate)


def collate(lines: list[bytes]) -> dict[str, Tensor]:
    return {
        "tokens": pad_sequence([torch.tensor([START, *line[:-1]]) for line in lines], batch_first=True),
        "labels": pad_sequence([torch.tensor(list(line)) for line in lines], batch_first=True, padding_value=PADDING),
    }


def read_text(path: Path) -> str:
    remedy = "Give `text_file` a file with text in it, or leave it out to use the built-in text."
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"The text file {path} can't be read: {error.strerror}. {remedy}") from None
    except UnicodeDecodeError:
        raise SystemExit(f"The text file {path} is not UTF-8. Save it again with that encoding.") from None
    if not text.strip():
        raise SystemExit(f"The text file {path} is empty. {remedy}")
    return text


def standard_library_docstrings(enough: int = 400_000) -> str:
    """Read from the source files, since importing some modules has side effects."""
    found: list[str] = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
        found += [ast.get_docstring(n) or "" for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, kinds)]
        if sum(map(len, found)) >= enough:
            break
    return "\n".join(found)
