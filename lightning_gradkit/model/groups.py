"""Named groups of parameters, from patterns or from the shape of the model."""

import difflib
import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from lightning_gradkit.utils.validation import as_list

GroupsArgument = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
Patterns = dict[str, list[str]]

WRAPPER_PARTS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
MOST_DEFAULT_GROUPS = 48


def plain_name(name: str) -> str:
    """A dotted name without the parts that torch.compile, FSDP and checkpoint wrappers add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_PARTS)


def parse_groups(argument: str, groups: GroupsArgument) -> Patterns | None:
    """Normalise a pattern, a list of patterns or a mapping of names to patterns."""
    if groups is None:
        return None

    def patterns(value: object) -> list[str]:
        values = as_list(value)
        # YAML reads the name of a Sequential's child as a number.
        if not values or not all(type(v) in (str, int) and str(v).strip() for v in values):
            raise ValueError(
                f"`{argument}` must be a list of name patterns, such as ['encoder', 'layers.*.attn'], or a mapping "
                f"from a group's name to its patterns, but got {groups!r}. Use None for the default."
            )
        return [str(v).strip() for v in values]

    if isinstance(groups, Mapping) and groups:
        return {str(name): patterns(value) for name, value in groups.items()}
    return {pattern: [pattern] for pattern in patterns(groups)}


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern covers whole dotted parts anywhere in the name.

    >>> matches("layers.1", "model.layers.1.weight"), matches("layers.1", "model.layers.10.weight")
    (True, False)
    """
    return fnmatchcase(f".{name}.", f"*.{plain_name(pattern)}.*")


def resolve_groups(argument: str, groups: Patterns | None, names: Sequence[str]) -> dict[str, list[str]]:
    """The parameter names in each group. A pattern that matches nothing is an error."""
    if groups is None:
        return default_groups(names)
    for pattern in (pattern for patterns in groups.values() for pattern in patterns):
        if not any(matches(pattern, name) for name in names):
            raise ValueError(f"The pattern {pattern!r} in `{argument}` matches no parameter. {suggest(pattern, names)}")
    return {
        group: [name for name in names if any(matches(pattern, name) for pattern in patterns)]
        for group, patterns in groups.items()
    }


def suggest(wanted: str, names: Sequence[str]) -> str:
    spans: set[str] = set()
    for parts in (name.split(".") for name in names):
        spans.update(".".join(parts[i:j]) for i in range(len(parts)) for j in range(i + 1, len(parts) + 1))
    near = difflib.get_close_matches(wanted, sorted(spans), n=3)
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"The model has {', '.join(map(repr, list(default_groups(names))[:8])) or 'no parameters'}."


def default_groups(names: Sequence[str]) -> dict[str, list[str]]:
    """One group for each block of the model; in a very deep model, for each run of neighbouring blocks."""
    found = blocks(names)
    if len(found) <= MOST_DEFAULT_GROUPS:
        return found
    titles = list(found)
    width = math.ceil(len(titles) / MOST_DEFAULT_GROUPS)
    runs = [titles[start : start + width] for start in range(0, len(titles), width)]
    return {_run_title(run): [name for title in run for name in found[title]] for run in runs}


def blocks(names: Sequence[str]) -> dict[str, list[str]]:
    """Parameter names by the block that holds them: a child of the model, or a member of a stack of layers."""
    return _blocks("", list(names), len(names)) if names else {}


def _blocks(prefix: str, names: list[str], total: int) -> dict[str, list[str]]:
    children: dict[str, list[str]] = {}
    for name in names:
        children.setdefault(name[len(prefix) :].partition(".")[0], []).append(name)
    blocks: dict[str, list[str]] = {}
    for child, members in children.items():
        path = prefix + child
        below = [name[len(path) + 1 :].split(".")[:-1] for name in members]
        holds_stack = any(part.isdigit() for parts in below for part in parts)
        if child.isdigit():
            opens = holds_stack and len(members) > total / 2
        else:
            opens = holds_stack or (len(members) == total and any(below))
        blocks.update(_blocks(path + ".", members, total) if opens else {path: members})
    return blocks


def _run_title(run: list[str]) -> str:
    if len(run) == 1:
        return run[0]
    stem, _, last = run[-1].rpartition(".")
    return f"{run[0]}-{last if stem == run[0].rpartition('.')[0] else run[-1]}"
