"""Choosing submodules by name, or one for each block of the model."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import nn

from lightning_gradkit.model.groups import MOST_DEFAULT_GROUPS, Patterns, blocks, plain_name, suggest


def choose_modules(model: nn.Module, patterns: Patterns | None, argument: str) -> dict[str, list[nn.Module]]:
    """Modules by their name, or by the name that the user gave to their patterns.

    A pattern has to reach to the end of a module's name, and of nested matches the outermost is taken.
    """
    named: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if plain_name(name):
            named.setdefault(plain_name(name), module)
    if patterns is None:
        weights = [plain_name(name) for name, _ in model.named_parameters(remove_duplicate=False)]  # a head may be tied
        titles = [title for title in blocks(weights) if title in named]
        found = [entry for title in titles for entry in _callable(title, named[title])]
        places = np.linspace(0, len(found) - 1, min(len(found), MOST_DEFAULT_GROUPS)).round().astype(int)
        return {name: [module] for name, module in (found[place] for place in places)}
    chosen: dict[str, list[nn.Module]] = {}
    for title, members in patterns.items():
        found = [entry for pattern in members for entry in _matching(pattern, named, argument)]
        if members == [title]:
            chosen.update({name: [module] for name, module in found})
        else:
            chosen[title] = list(dict(found).values())
    return chosen


def _matching(pattern: str, named: dict[str, nn.Module], argument: str) -> list[tuple[str, nn.Module]]:
    outermost: list[str] = []
    for name in named:
        is_inner = bool(outermost) and name.startswith(f"{outermost[-1]}.")
        if not is_inner and fnmatchcase(f".{name}", f"*.{plain_name(pattern)}"):
            outermost.append(name)
    if not outermost:
        raise ValueError(f"The pattern {pattern!r} in `{argument}` matches no module. {suggest(pattern, list(named))}")
    return [entry for name in outermost for entry in _callable(name, named[name])]


def _callable(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A container such as ModuleList is never called, so its children stand for it. Scripted modules take no hooks."""
    if is_container(module):
        for key, child in module.named_children():
            yield from _callable(f"{name}.{key}", child)
    elif not isinstance(module, torch.jit.ScriptModule):
        yield name, module


def is_container(module: nn.Module) -> bool:
    """The class of a scripted module raises when it is asked for `forward`."""
    return "forward" not in vars(module) and getattr(type(module), "forward", None) is nn.Module.forward
