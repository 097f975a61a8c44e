"""Damaged stored state gives a ValueError that names the key or the file, and nothing is half loaded."""

import copy
import io
import math
import random
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import Given, Regressor, fit, loader, pack_warnings, poisoned, regression, rows, short_at
from tests.pieces import build, trainer_with

pytestmark = pytest.mark.usefixtures("no_charts")

NAMES = ["autoclip", "zclip", "adagc", "guard", "report", "masters", "accumulation", "skip"]
HISTORY = ["groups", "origin", "width", "peaks", "totals", "latest", "levels", "zeros"]
EVENT = ["step", "batch", "rank", "phase", "shapes", "outcome", "dropped"]


def under(prefix, keys):
    return [(*prefix, key) for key in keys]


# The keys that format 1 always has, as paths into each owner's state.
REQUIRED = {
    "autoclip": [("states",), *under(("states", "0/"), ["history", "seen"])],
    "zclip": [("states",), *under(("states", "0/"), ["mean", "variance", "seen"])],
    "adagc": [("states",), *under(("states", "0/"), ["names", "gamma", "seen"])],
    "guard": [("in_a_row",), ("spikes",)],
    "report": [("histories",), *under(("histories", ""), HISTORY), ("histories", "", "latest", "weight_norm")],
    "masters": [("strikes",), *under(("scaler",), ["scale", "_growth_tracker"])],
    "run": [
        *under((), ["counts", "seconds", "events", "incidents", "window"]),
        *under(("events", 0), EVENT),
        *under(("incidents", 0), ["step", "rank", "finding"]),
    ],
}
# Keys that a healthy state may lack, but whose values have a type.
OPTIONAL = {
    "autoclip": [("states", "0/")],
    "guard": [("spikes", 0)],
    "report": [("histories", "")],
    "masters": [("scaler",), ("masters",), ("masters", "last.bias")],
    "run": [("counts", "applied_steps"), ("seconds", "forward"), ("window", "seen"), ("window", "reference")],
}
MISSING = object()


def damaged(state, path, value):
    state = copy.deepcopy(state)
    holder = reduce(getitem, path[:-1], state)
    if value is MISSING:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return state


def damages(state, required, optional=()):
    """Each way to damage a state: what was done, the name that the error must give, and the result."""
    for path in [("format_version",), *required, *optional]:
        wrong = [3.5] if isinstance(reduce(getitem, path, state), str) else "text"
        name = next(key for key in reversed(path) if isinstance(key, str) and key)
        for value in [wrong] if path in optional else [wrong, MISSING]:
            yield (path, "missing" if value is MISSING else value), name, damaged(state, path, value)


def complaint(name, function, *arguments):
    """What is wrong with how a call fails, or None if it gives a ValueError with the name in it."""
    try:
        function(*arguments)
    except Exception as error:
        named = name.replace("_", " ") in str(error).replace("_", " ")
        return None if isinstance(error, ValueError) and named else repr(error)
    return "no error"


def same(first, second):
    if isinstance(first, torch.Tensor):
        alike = isinstance(second, torch.Tensor) and (first.dtype, first.shape) == (second.dtype, second.shape)
        return alike and bool(first.isclose(second, 0, 0, equal_nan=True).all())
    if isinstance(first, dict):
        return isinstance(second, dict) and same(list(first.items()), list(second.items()))
    if isinstance(first, (list, tuple)):
        return type(first) is type(second) and len(first) == len(second) and all(map(same, first, second))
    return first == second


def eventful_run(count):
    pieces, model, batches = dict(zip(NAMES, build(*NAMES), strict=True)), Regressor(), regression(count)
    batches[2] = poisoned(batches[2])
    short_at(model, {5: "forward"})
    trainer = trainer_with(*pieces.values())
    with pack_warnings():
        trainer.fit(model, loader(batches))
    trainer.save_checkpoint("whole.ckpt")
    return pieces, torch.load("whole.ckpt", weights_only=True)


def resume(checkpoint, model=None):
    torch.save(checkpoint, "damaged.ckpt")
    with pack_warnings():
        trainer = trainer_with(*build(*NAMES), max_epochs=2)
        trainer.fit(model or Regressor(), loader(regression(2)), ckpt_path="damaged.ckpt")
    return trainer


@pytest.mark.parametrize("owner", REQUIRED)
def test_a_missing_or_mistyped_key_in_a_checkpoint_is_named(owner):
    pieces, checkpoint = eventful_run(8)
    assert resume(checkpoint).global_step == 5
    special = {"run": ("lightning_gradkit",), "masters": ("GradKitPrecision",)}
    place = special.get(owner) or ("callbacks", pieces[owner].state_key)
    found = {
        str(what): complaint(name, resume, damaged(checkpoint, place, state))
        for what, name, state in damages(reduce(getitem, place, checkpoint), REQUIRED[owner], OPTIONAL.get(owner, ()))
    }
    assert {what: text for what, text in found.items() if text} == {}


@pytest.mark.parametrize(
    ("owner", "path"),
    [
        ("autoclip", ("states", "0/", "history")),
        ("zclip", ("states", "0/", "mean")),
        ("adagc", ("states", "0/", "gamma")),
        ("report", ("histories", "", "peaks")),
        ("report", ("histories", "", "totals")),
    ],
)
def test_a_tensor_of_the_wrong_shape_is_named(owner, path):
    pieces, checkpoint = eventful_run(8)
    with pytest.raises(ValueError, match=path[-1]):
        resume(damaged(checkpoint, ("callbacks", pieces[owner].state_key, *path), torch.ones(3, 1)))


@pytest.mark.parametrize("owner", [name for name in REQUIRED if name != "run"])
def test_a_refused_state_leaves_its_owner_as_it_was(owner):
    other, piece = eventful_run(12)[0][owner].state_dict(), eventful_run(8)[0][owner]
    if owner == "guard":
        other["in_a_row"] = {0: 2}
    before = copy.deepcopy(piece.state_dict())
    assert not same(before, other)
    for what, name, state in damages(other, REQUIRED[owner], OPTIONAL.get(owner, ())):
        assert complaint(name, piece.load_state_dict, state) is None, what
        assert same(piece.state_dict(), before), what


@pytest.fixture(params=["new", "format 1"])
def incident(request):
    """A healthy incident file's path and its model."""
    if request.param == "format 1":
        return Path(__file__).parent / "data" / "format_1" / "step1-rank0.pt", Regressor()
    with pytest.warns(kit.GradKitWarning, match="skipped step 0"):
        fit(Given(64), rows([math.nan, *range(63)]), kit.GradientGuard(incident_dir=".", save_weights=True))
    return Path("step0-rank0.pt"), Given(64)


def test_a_flipped_bit_in_an_incident_file_is_noticed(incident):
    """Only a bit that carries none of the content, such as one of the archive's padding, may pass."""
    path, model = incident
    content, whole, rng = path.read_bytes(), torch.load(path, weights_only=True), random.Random(0)
    noticed = 0
    for position in [*rng.sample(range(len(content)), 150), *rng.sample(range(len(content) - 600, len(content)), 50)]:
        flipped = bytearray(content)
        flipped[position] ^= 1 << rng.randrange(8)
        Path("flipped.pt").write_bytes(flipped)
        text = complaint("flipped.pt", kit.replay_incident, "flipped.pt", model)
        assert text in (None, "no error"), position
        assert text is None or same(torch.load(io.BytesIO(flipped), weights_only=True), whole), position
        noticed += text is None
    assert noticed > 100


def test_a_missing_or_mistyped_key_in_an_incident_file_is_named(incident):
    path, model = incident
    required = [
        *under((), ["precision", "model", "shapes", "evaluating", "batches", "weights"]),
        *under(("batches", 0), ["arguments", "random", "divisor"]),
        *under(("batches", 0, "random"), ["torch", "python"]),
    ]
    before, found = copy.deepcopy(model.state_dict()), {}
    for what, name, state in damages(torch.load(path, weights_only=True), required):
        torch.save(state, "edited.pt")
        texts = [complaint(word, kit.replay_incident, "edited.pt", model) for word in (name, "edited.pt")]
        found[str(what)] = texts[0] and texts[1]
    assert {what: text for what, text in found.items() if text} == {}
    assert same(dict(model.state_dict()), dict(before))


@pytest.mark.parametrize("key", ["seen", "reference", "batches"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -1])
def test_an_impossible_count_in_the_window_is_named(key, value):
    with pytest.raises(ValueError, match=f"'window'..'{key}'"):
        resume(damaged(eventful_run(8)[1], ("lightning_gradkit", "window", key), value))
