import inspect
import math
import sys
from pathlib import Path

import docstring_parser
import lightning.pytorch.cli
import pytest
import pytorch_lightning.cli
import torch
import yaml

import lightning_gradkit as kit
from tests.helpers import Tagger, loader, sgd, token_batches, weights
from tests.scripts import EXAMPLES

ARGUMENTS = {
    "ActivationStatsLogger": "{every_n_steps: 1e1, modules: [layers.*, head]}",
    "ChunkedForward": "{modules: [embed, layers.0], chunks: 2}",
    "DivergenceRollback": "{every_n_steps: 1e1, dirpath: snapshots}",
    "GradKit": "{}",
    "GradientNoiseScale": "{every_n_steps: 1, smoothing: 0.9}",
    "AdaGC": "{warmup_steps: 2}",
    "AdaptiveGradientClipping": "{exclude: [head]}",
    "AutoClip": "{history_size: 1e3}",
    "FinalGradientHook": f"{{hook: {__name__}.do_nothing}}",
    "GradientAccumulation": "{batches: {0: 1, 2: 2}, weight_by: Tokens}",
    "GradientGuard": "{spike_sigmas: 6, incident_dir: somewhere}",
    "GradientHistogramLogger": "{every_n_steps: 1e3, groups: {body: [embed, layers.*], head: head}}",
    "GradientNormClipping": "{max_norm: 1e-1, norm_type: inf, groups: [layers.0, head]}",
    "GradientReport": "{print_summary: false}",
    "GradientStatsLogger": "{groups: head}",
    "GradientValueClipping": "{max_value: 1}",
    "OOMSkip": "{}",
    "OOMSplit": "{max_consecutive: 5}",
    "ZClip": "{warmup_steps: 2, max_norm: null}",
}

BASE = """\
seed_everything: 0
trainer:
  accelerator: cpu
  max_epochs: 1
  enable_progress_bar: false
  enable_model_summary: false
"""


def do_nothing(trainer, module, optimizer):
    pass


class Job(Tagger):
    def train_dataloader(self):
        return loader(token_batches([9, 3, 20, 1]))


class LegacyJob(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.layers, self.head = Tagger().children()
        self.reduction = "mean"

    forward, loss, training_step, train_dataloader = (
        Tagger.forward,
        Tagger.loss,
        Tagger.training_step,
        Job.train_dataloader,
    )

    def configure_optimizers(self):
        return sgd()(self.parameters())


def entry(name, arguments, key="callbacks"):
    return f"  {key}:\n" * bool(key) + f"    - class_path: lightning_gradkit.{name}\n      init_args: {arguments}\n"


EVERYTHING = (
    BASE
    + entry("GradKitPrecision", "{precision: 16, init_scale: 256, growth_interval: 1e3}", "plugins")
    + "  callbacks:\n"
    + "".join(entry(name, arguments, "") for name, arguments in ARGUMENTS.items())
)


@pytest.fixture(autouse=True)
def _no_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])


def cli(config, *more, legacy=False):
    Path("run.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
    package, model = (pytorch_lightning, LegacyJob) if legacy else (lightning.pytorch, Job)
    return package.cli.LightningCLI(model, args=["fit", "--config=run.yaml", *more])


def test_every_public_callback_is_covered():
    classes = {name for name in kit.__all__ if inspect.isclass(getattr(kit, name))}
    assert classes - set(ARGUMENTS) == {"GradKitPrecision", "GradKitWarning", "GradientClipping", "TensorHistogram"}


@pytest.mark.parametrize("legacy", [False, True])
def test_every_class_builds_round_trips_and_resumes(legacy, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli(EVERYTHING, "--print_config", legacy=legacy)
    printed = capsys.readouterr().out
    assert len(yaml.safe_load(printed)["trainer"]["callbacks"]) == len(ARGUMENTS)
    whole = cli(EVERYTHING, "--trainer.max_epochs=2", legacy=legacy)
    first = cli(printed, legacy=legacy)
    checkpoint = first.trainer.checkpoint_callback.best_model_path
    resumed = cli(printed, "--trainer.max_epochs=2", f"--ckpt_path={checkpoint}", legacy=legacy)
    assert not torch.equal(weights(whole.model), weights(first.model))
    assert torch.equal(weights(whole.model), weights(resumed.model))
    built = {type(callback).__name__: callback for callback in resumed.trainer.callbacks}
    assert built["GradientNormClipping"].norm_type == math.inf
    assert built["GradientHistogramLogger"].every_n_steps == 1000
    assert built["GradientAccumulation"].weight_by == "tokens"


@pytest.mark.parametrize("name", [*ARGUMENTS, "GradKitPrecision"])
def test_help_describes_every_argument(name, capsys):
    key = "plugins" if name == "GradKitPrecision" else "callbacks"
    with pytest.raises(SystemExit, match="0"):
        cli(BASE, f"--trainer.{key}.help=lightning_gradkit.{name}")
    shown = " ".join(capsys.readouterr().out.split())
    described = {each.arg_name: each.description for each in docstring_parser.parse(getattr(kit, name).__doc__).params}
    for argument in inspect.signature(getattr(kit, name)).parameters:
        assert f".{argument} " in shown
        assert " ".join(described[argument].split()[:2]) in shown


@pytest.mark.parametrize("value", ["", "-1", ".nan", "0", "one"])
def test_a_bad_threshold_in_yaml_is_named(value, capsys):
    with pytest.raises((ValueError, SystemExit)) as raised:
        cli(BASE + entry("GradientNormClipping", f"{{max_norm: {value}}}"))
    assert "max_norm" in str(raised.value) + capsys.readouterr().err.partition("error:")[2]


@pytest.mark.parametrize("typed", [lambda text: b"\xef\xbb\xbf" + text, lambda text: text.replace(b"\n", b"\r\n")])
def test_a_byte_order_mark_or_crlf_gives_the_same_run(typed):
    assert torch.equal(weights(cli(typed(EVERYTHING.encode())).model), weights(cli(EVERYTHING).model))


def test_overlays_add_to_the_callbacks():
    overlays = [f"--config={path}" for path in sorted((EXAMPLES / "overlays").iterdir()) if path.stem != "deepspeed"]
    trainer = cli(BASE + entry("OOMSkip", "{}"), *overlays).trainer
    names = {type(callback).__name__ for callback in trainer.callbacks}
    assert {"OOMSkip", "OOMSplit", "ZClip", "GradientGuard", "GradientStatsLogger", "GradientReport"} <= names
    assert trainer.precision == "16-mixed"
