"""What users wrote and stored against a release keeps working. The files in data/ are never rewritten."""

import inspect
import math
from pathlib import Path

import torch

import lightning_gradkit as kit
from tests.helpers import Regressor, fit, pack_warnings, sgd, short_at

DATA = Path(__file__).parent / "data"
# Changes that keep every released call working: an argument made optional, and a default that corrects a result.
CHANGED = {
    ("GradientAccumulation", "batches"): "batches=None",
    ("GradientAccumulation", "weight_by='samples'"): "weight_by='auto'",
}


def arguments_of(name):
    parameters = inspect.signature(getattr(kit, name)).parameters.values()
    return [str(parameter.replace(annotation=inspect.Parameter.empty)) for parameter in parameters]


def test_the_public_api_only_grows():
    released = dict(line.partition(":")[::2] for line in (DATA / "api.txt").read_text().splitlines())
    assert sorted(released) == sorted(kit.__all__), "add new names to data/api.txt"
    for name, arguments in released.items():
        if name != "GradKitWarning":
            old, now = [each for each in arguments.strip().split(", ") if each], arguments_of(name)
            assert now[: len(old)] == [CHANGED.get((name, argument), argument) for argument in old]
            assert all("=" in added for added in now[len(old) :])


def stateful_run(epochs, checkpoint=None):
    """The run that wrote data/format_1/: two epochs of it are in the checkpoint."""
    callbacks = [
        kit.AutoClip(history_size=8, groups="first"),
        kit.ZClip(warmup_steps=2, z_threshold=0.5),
        kit.AdaGC(warmup_steps=2),
        kit.GradientGuard(spike_sigmas=6, max_incidents=1, incident_dir="."),
        kit.GradientAccumulation(2),
        kit.OOMSkip(),
        kit.GradientReport(print_summary=False),
    ]
    model, plugin = Regressor().using(sgd(momentum=0.9)), kit.GradKitPrecision("16-true", 256, hysteresis=2)
    for index, parameter in enumerate(model.parameters()):
        parameter.data = 0.5 * torch.arange(index, index + parameter.numel()).square().sin().view_as(parameter)
    sizes = [3, 5, 2, 4, 6, 3, 4, 2]
    batches = [tuple(torch.arange(i, i + n * w).cos().view(n, w) for w in (4, 2)) for i, n in enumerate(sizes)]
    batches[2][0][0, 0] = math.nan
    short_at(model, {5: "forward"})
    with pack_warnings():
        trainer = fit(model, batches, *callbacks, plugins=plugin, max_epochs=epochs, ckpt_path=checkpoint)
    return trainer, model, callbacks


def test_a_checkpoint_of_format_1_resumes_whole():
    def state(trainer, model, callbacks):
        trainer.save_checkpoint("now.ckpt")
        saved = torch.load("now.ckpt", weights_only=True)
        for each in saved["callbacks"]:
            saved["callbacks"][each].get("states", {}).get("0/", {}).pop("names", None)
            saved["callbacks"][each].get("histories", {}).get("", {}).pop("groups", None)
            saved["callbacks"][each].get("histories", {}).get("", {}).pop("levels", None)
        return [saved["callbacks"], saved["GradKitPrecision"], saved["lightning_gradkit"]["counts"]]

    resumed = state(*stateful_run(3, DATA / "format_1" / "run.ckpt"))
    assert resumed[2]["skipped_nonfinite"] == resumed[2]["oom_events"] == 3
    # The file was written on one machine, and fp16 kernels round differently on others.
    torch.testing.assert_close(resumed, state(*stateful_run(3)), rtol=2e-2, atol=2e-3, equal_nan=True)


def test_an_incident_file_of_format_1_replays():
    finding = kit.replay_incident(DATA / "format_1" / "step1-rank0.pt", Regressor())
    assert (finding.phase, finding.detail) == ("input", "batch[0] holds NaN")
