"""Whether a submodule is cut into chunks inside or outside the code that `torch.compile` has put around it."""

from torch import nn

from lightning_gradkit.model.groups import plain_name

_INSIDE = ("._orig_mod", "._orig_mod._checkpoint_wrapped_module")


def by_plain_name(model: nn.Module) -> dict[str, nn.Module]:
    """A wrapper shares its name with what it wraps, and stays outside the chunks.

    That of `torch.compile` goes inside them, unless code around it is compiled too, which would bypass it, or it
    would take the user's hooks along.
    """
    is_compiled = getattr(model, "_compiler_ctx", None) is not None
    return {
        plain_name(name): module
        for name, module in model.named_modules(remove_duplicate=False)
        if is_compiled or not name.endswith(_INSIDE) or name.count("_orig_mod") > 1 or _has_users_hooks(module)
    }


def why_uncompiled(module: nn.Module, model: nn.Module) -> str | None:
    """The cause and the remedy, if a module from `by_plain_name` loses a compilation of its own."""
    if getattr(module, "_compiled_call_impl", None) is not None:
        return "its `.compile()` lies outside the chunks. To compile them, replace it with `torch.compile(module)`"
    names = (name for name, each in model.named_modules(remove_duplicate=False) if each is module)
    if _has_users_hooks(module) and any(name.endswith(_INSIDE) for name in names):
        return "its hooks would otherwise see one chunk at a time. Register them on what `torch.compile` returns"
    return None


def _has_users_hooks(module: nn.Module) -> bool:
    """FSDP's and those of tensor parallelism work on any rows."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    packages = (str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks)
    return any(package not in ("torch", "lightning_gradkit") for package in packages)
