"""The package as users install it, away from the checkout. Nothing is downloaded."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_gradkit as kit
from tests.scripts import ROOT
from tests.tables import snippets

pytestmark = pytest.mark.integration

OFFLINE = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"
MODEL = """
import lightning.pytorch as pl
import torch

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.tensor([[1, 2], [3, torch.nan], [5, 6]]))

    def training_step(self, batch):
        self.trainer.should_stop = self.current_epoch > 0
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

model = Model()
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", source)
    return Path("dist", f"lightning_gradkit-{kit.__version__}-py3-none-any.whl")


def git_url(source):
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Add the package"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement_for", [wheel, git_url])
def test_an_installed_copy_runs_the_readmes_example(requirement_for, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "lightning_gradkit", source / "lightning_gradkit")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, requirement_for(source))

    example = next(code for name, code in snippets("python") if name.startswith("README"))
    check = "\nassert model.layer.weight.isfinite().all()\nprint(kit.__file__)"
    printed = run(sys.executable, "-c", MODEL + example + check, env={**os.environ, "PYTHONPATH": str(site)})
    assert Path(printed.splitlines()[-1]).is_relative_to(site)
    assert (site / "lightning_gradkit" / "py.typed").exists()
    assert (tmp_path / "lightning_logs" / "version_0" / "gradient_report.html").exists()
