"""Incident files: what is needed to make a bad step happen again, away from the run."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradkit.core.stats import FINDING_SCHEMA
from lightning_gradkit.diagnosis.archive import read_archive, write_archive
from lightning_gradkit.diagnosis.packing import pack, unpack
from lightning_gradkit.diagnosis.trace import ROOT, Finding, bad_input, loss_of, trace
from lightning_gradkit.diagnosis.window import HeldBatch
from lightning_gradkit.model.groups import plain_name
from lightning_gradkit.model.isolation import untouched
from lightning_gradkit.model.randomness import Randomness, RandomState
from lightning_gradkit.trainer.files import read_bytes, unused_name, write_atomically
from lightning_gradkit.trainer.stand_in import lend_trainer
from lightning_gradkit.utils.messages import truncate_list, warn
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.versions import NUMBER, MapOf, OrNone, check_state, with_version

KIND = "lightning_gradkit incident"
_AUTOCAST = {"16": torch.float16, "bf": torch.bfloat16}
_RANDOM = {"torch": Tensor, "accelerator": OrNone(Tensor), "python": tuple, "numpy": tuple}
_SCHEMA = {
    "step": int,
    "epoch?": int,
    "finding": FINDING_SCHEMA,
    "precision": str,
    "model": str,
    "shapes": MapOf(str, [int]),
    "evaluating": [str],
    "batches": [{"divisor": NUMBER, "arguments": MapOf(str, object), "random": _RANDOM}],
    "weights": OrNone(MapOf(str, Tensor)),
}


def write_incident(
    folder: str, model: nn.Module, summary: dict[str, Any], batches: Sequence[HeldBatch], precision: str, weights: bool
) -> str:
    content = with_version(
        kind=KIND,
        **summary,
        precision=precision,
        model=type(model).__name__,
        shapes=_shapes(model),
        evaluating=[plain_name(name) for name, module in model.named_modules() if not module.training],
        batches=[
            {
                "index": held.index,
                "divisor": held.status.divisor,
                "arguments": pack(dict(held.arguments)),
                "random": held.random_state.as_plain(),
            }
            for held in batches
        ],
        weights={name: pack(value) for name, value in _tensors(model).items()} if weights else None,
    )
    name = unused_name(folder, f"step{summary['step']}-rank{summary['rank']}", ".pt")
    return write_atomically(folder, name, write_archive(content))


def replay_incident(path: str | os.PathLike[str], model: nn.Module) -> Finding | None:
    """Run an incident's batch through a model again, with the saved random state, and trace the fault.

    If the file holds weights, they are used for the replay. The model is left as it was.

    Args:
        path: A file that `GradientGuard` wrote.
        model: An instance of the LightningModule that was trained. It needs no Trainer: a module that reads
            `self.trainer` finds an idle one, at the incident's step and epoch.

    Returns:
        Where the fault arises, or None if it does not recur, as after a fix.
    """
    incident = _load(os.fspath(path))
    _check_model(incident, model, path)
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    dtype = _AUTOCAST.get(incident["precision"][:2])

    def compute_loss(arguments: dict[str, Any], divisor: float) -> Tensor | None:
        with nullcontext() if dtype is None else torch.autocast(device.type, dtype, cache_enabled=False):
            return loss_of(model.training_step(*arguments.values()), divisor)  # type: ignore[operator]

    with untouched(model, trained=()), Patches() as patches:
        patches.set(model, "log", lambda *_, **__: None)
        lend_trainer(model, incident["step"], incident.get("epoch", 0), patches)
        for name, module in model.named_modules():
            module.training = plain_name(name) not in incident["evaluating"]
        for name, tensor in _tensors(model).items():
            if name in (incident["weights"] or ()):
                patches.callback(setattr, tensor, "data", tensor.data)
                tensor.data = incident["weights"][name].to(tensor.device, tensor.dtype)
        for entry in incident["batches"]:
            arguments = unpack(entry["arguments"], device)
            RandomState.from_plain(entry["random"], Randomness(model).accelerators).restore()
            try:
                finding = trace(model, arguments.get("batch"), partial(compute_loss, arguments, entry["divisor"]))
            except Exception as error:
                finding = _without_replay(incident, arguments.get("batch"), error, path)
            if finding:
                return finding
    return None


def _without_replay(incident: dict[str, Any], batch: object, error: Exception, path: object) -> Finding:
    """What can be said of a batch that `training_step` won't take away from its run."""
    failure = f"`training_step` fails on the saved batch, with {type(error).__name__}: {str(error)[:300]}"
    if recorded := incident.get("finding"):
        finding = Finding(**recorded)
    elif detail := bad_input(batch):
        finding = Finding("input", ROOT, detail)
    else:
        raise RuntimeError(
            f"{path} can't be replayed: {failure}. Give the model what it had in the run, such as its Trainer, and "
            "import the class of the batch."
        ) from error
    warn(f"{path} can't be replayed: {failure}. The finding is that of the run, and does not show a fix.")
    return finding


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): tensor for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def _shapes(model: nn.Module) -> dict[str, list[int]]:
    return {plain_name(name): list(parameter.shape) for name, parameter in model.named_parameters()}


def _load(path: str) -> dict[str, Any]:
    content = read_bytes(path)
    try:
        incident = read_archive(content)
    except Exception as error:
        raise ValueError(
            f"{path} can't be read as an incident file: it is damaged or cut short. Copy it again from the run."
        ) from error
    if not isinstance(incident, dict) or incident.get("kind") != KIND:
        raise ValueError(f"{path} is not an incident file. Pass one that GradientGuard named in its warning.")
    check_state(incident, _SCHEMA, path)
    return incident


def _check_model(incident: dict[str, Any], model: nn.Module, path: Any) -> None:
    saved, given = incident["shapes"], _shapes(model)
    different = [name for name in {**saved, **given} if saved.get(name) != given.get(name)]
    if different or not hasattr(model, "training_step"):
        problem = f"these parameters differ: {truncate_list(different)}" if different else "it has no `training_step`"
        raise ValueError(
            f"{path} was written for another model, a {incident['model']}. In this {type(model).__name__}, "
            f"{problem}. Pass the LightningModule of that run, built with the same arguments."
        )
