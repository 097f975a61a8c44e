"""Groups of parameters by what they do, from the names and classes that model libraries use."""

import re

from torch import nn

from lightning_gradkit.model.groups import plain_name

BY_ROLE = "by_role"
ROLES = ("embedding", "attention", "mlp", "norm", "head", "other")

_NORM = re.compile(r"Norm|LayerScale")
_ATTENTION = re.compile(r"att(entio)?n", re.IGNORECASE)
_MLP_CLASS = re.compile(r"mlp|feed_?forward|ffn|moe|experts|glu$|Dense\w*Dense|Intermediate$|Output$", re.IGNORECASE)
_MLP_NAME = re.compile(r"mlp.*|ff|ffn|feed_?forward|fc[12]|linear[12]|pwconv[12]")
_BODY = (nn.Embedding, nn.ModuleList, nn.MultiheadAttention)
_WHOLE_MODEL = re.compile(r"Model$|For[A-Z][a-z]")
_GATE = re.compile(r"SqueezeExcit|^SE[A-Z]")
_EMBEDDING = re.compile(r"embed|(^|_)(emb|pos|position|token|tokens)$|^(wte|wpe|conv_proj)$", re.IGNORECASE)
_HEAD = re.compile(
    r"(\w+_)?(heads?|classifier|predictions|pred)(_\w+)?|\w+_predictor|cls|score|fc|pooler|qa_outputs"
    r"|vocab_(transform|projector)"
)
# These also name whole networks and parts of blocks, so they count only for a linear layer outside the blocks.
_LAST_LAYER = ("output", "generator")


def role_groups(model: nn.Module) -> dict[str, list[str]]:
    """Parameter names by role. A tied weight has the role of its first name, which is the embedding as a rule."""
    modules = dict(model.named_modules(remove_duplicate=False))
    groups: dict[str, list[str]] = {role: [] for role in ROLES}
    for name, _ in model.named_parameters():
        parts = name.split(".")
        owners = [modules[".".join(parts[:depth])] for depth in range(1, len(parts))]
        groups[_role(parts, owners)].append(plain_name(name))
    return {role: names for role, names in groups.items() if names}


def _role(parts: list[str], owners: list[nn.Module]) -> str:
    """`owners` are the modules around the parameter, from the outermost in, and `parts` their names and its own."""
    if owners and (_NORM.search(type(owners[-1]).__name__) or "Norm" in type(owners[-1]).__mro__[1].__name__):
        return "norm"
    in_stack = _in_stack(parts, owners)
    # The user's attribute for a whole network may be called `classifier` too.
    is_network = [any(isinstance(each, _BODY) for each in owner.modules()) for owner in owners] if not in_stack else []
    if any(_HEAD.fullmatch(part) and not whole for part, whole in zip(parts, is_network, strict=False)):
        return "head"
    if not in_stack and owners and isinstance(owners[-1], nn.Linear) and parts[-2] in _LAST_LAYER:
        return "head"
    # The innermost match decides. BERT's `attention.output` is attention, and the `output` beside it the MLP.
    for part, owner in reversed(list(zip(parts, owners, strict=False))):
        if _WHOLE_MODEL.search(kind := type(owner).__name__):
            break
        if _GATE.search(kind):
            return "other"
        if _holds_stack(owner) and not isinstance(owner, nn.Sequential) and not _MLP_CLASS.search(kind):
            break
        if kind.endswith(("Block", "Layer")) and not _MLP_CLASS.search(kind) and not _ATTENTION.search(part):
            break
        if _ATTENTION.search(kind) or _ATTENTION.search(part) or kind.endswith("SelfOutput") or part == "qkv":
            return "attention"
        if _MLP_CLASS.search(kind) or _MLP_NAME.fullmatch(part):
            return "mlp"
    if in_stack and len(owners) > 1 and isinstance(owners[-1], nn.Linear) and isinstance(owners[-2], nn.Sequential):
        return "mlp"
    is_table = bool(owners) and isinstance(owners[-1], (nn.Embedding, nn.EmbeddingBag))
    return "embedding" if is_table or (not in_stack and any(map(_EMBEDDING.search, parts))) else "other"


def _in_stack(parts: list[str], owners: list[nn.Module]) -> bool:
    """Whether the parameter is in one of a run of repeated blocks. A head may be a Sequential too, of plain layers."""
    return any(
        part.isdigit() and next(owner.children(), None) is not None for part, owner in zip(parts, owners, strict=False)
    )


def _holds_stack(module: nn.Module) -> bool:
    return any(isinstance(child, nn.ModuleList) for child in module.children())
