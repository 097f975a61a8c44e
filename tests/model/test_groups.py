import pytest
from torch import nn

from lightning_gradkit.model.groups import default_groups, matches, parse_groups


@pytest.mark.parametrize(
    ("pattern", "name", "wanted"),
    [
        ("layers.1", "model.layers.1.weight", True),
        ("layers.1", "model.layers.10.weight", False),
        ("bias", "a.bias", True),
        ("bias", "a.in_proj_bias", False),
        ("*bias", "a.in_proj_bias", True),
        ("layers.*.attn", "layers.3.attn.q.weight", True),
        ("layers.[01]", "layers.2.weight", False),
        ("model._orig_mod.head", "model.head.weight", True),
    ],
)
def test_patterns_match_whole_dotted_parts(pattern, name, wanted):
    assert matches(pattern, name) is wanted


@pytest.mark.parametrize("groups", [[], {}, [""], [None], {"a": []}, [["a"]], 1.5])
def test_malformed_groups_are_named(groups):
    with pytest.raises(ValueError, match="`groups` must be"):
        parse_groups("groups", groups)


def test_default_groups_are_the_models_blocks():
    def groups(**children):
        return list(default_groups([name for name, _ in nn.ModuleDict(children).named_parameters()]))

    def stack(depth):
        return nn.Sequential(*(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)) for _ in range(depth)))

    wrapped = nn.ModuleDict({"embed": nn.Embedding(1, 1), "blocks": stack(3), "head": nn.Linear(1, 1)})
    assert groups(model=wrapped) == ["model.embed", "model.blocks.0", "model.blocks.1", "model.blocks.2", "model.head"]
    assert groups(net=nn.Sequential(stack(3), nn.Linear(1, 1))) == ["net.0.0", "net.0.1", "net.0.2", "net.1"]
    assert groups(layer=nn.Linear(1, 1)) == ["layer"]
    assert groups(layers=stack(100))[:2] == ["layers.0-2", "layers.3-5"]
    assert len(groups(layers=stack(1000))) <= 48
