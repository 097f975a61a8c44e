"""Groups by role on real models. Each role is checked against names read from the model's own source."""

import re
import sys
from contextlib import contextmanager
from importlib import import_module

import pytest
import torch
import transformers

import lightning_gradkit as kit
from lightning_gradkit.model.roles import role_groups
from tests.helpers import MemoryLogger, Tagger, fit, token_batches
from tests.ranks import on_ranks
from tests.scripts import ROOT


@contextmanager
def vision_libraries():
    """PyPI's torchvision has no operators beside a CPU build of torch, and torchmetrics fails if it finds it so.

    Hence it has a folder of its own. It insists on two operators, which the models do not need.
    """
    operators = torch.library.Library("torchvision", "FRAGMENT")
    for name in ("nms", "qnms") if torch.version.cuda is None else ():
        operators.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    sys.path.append(str(ROOT / ".venv" / "vision"))
    yield


def timm(name):
    return lambda: import_module("timm").create_model(name)


def torchvision(name):
    return lambda: import_module("torchvision").models.get_model(name)


def hugging_face(kind, task):
    return lambda: getattr(transformers, f"AutoModelFor{task}").from_config(transformers.AutoConfig.for_model(kind))


# For each model, the pattern of the norms, the embeddings, attention, the MLPs and the head. The first match counts.
HUGGING_FACE = {
    "gpt2": (hugging_face("gpt2", "CausalLM"), "ln_", "wte|wpe", "attn", "mlp", "lm_head"),
    "llama": (hugging_face("llama", "CausalLM"), "norm", "embed_tokens", "self_attn", "mlp", "lm_head"),
    "mixtral": (hugging_face("mixtral", "CausalLM"), "norm", "embed_tokens", "self_attn", "mlp", "lm_head"),
    "qwen3_moe": (hugging_face("qwen3_moe", "CausalLM"), "norm", "embed_tokens", "self_attn", "mlp", "lm_head"),
    "convnext": (
        hugging_face("convnext", "ImageClassification"),
        r"norm|sampling_layer\.0",
        "embeddings",
        "$^",
        "pwconv",
        "classifier",
    ),
    "opt": (hugging_face("opt", "CausalLM"), "norm", "embed_", "self_attn", "fc[12]", "lm_head"),
    "bert": (hugging_face("bert", "MaskedLM"), "LayerNorm", "embeddings", "attention", "intermediate|output", "cls"),
    "t5": (hugging_face("t5", "Seq2SeqLM"), "norm", "shared", "Attention", "DenseReluDense", "lm_head"),
    "vit": (hugging_face("vit", "ImageClassification"), "norm", "embeddings", "attention", "mlp", "classifier"),
}
VISION = {
    "timm vit": (timm("vit_tiny_patch16_224"), "norm", "embed|cls_token", "attn", "mlp", "head"),
    "timm swin": (timm("swin_tiny_patch4_window7_224"), "norm", "embed", "attn", "mlp", "head"),
    "timm resnet": (timm("resnet18"), r"bn|downsample\.1", "$^", "$^", "$^", "fc"),
    "torchvision vit": (torchvision("vit_b_32"), "ln", "_token|conv_proj|pos_emb", "attention", "mlp", "heads"),
    "torchvision resnet": (torchvision("resnet18"), r"bn|downsample\.1", "$^", "$^", "$^", "fc"),
}


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_transformers(name):
    check_roles(*HUGGING_FACE[name])


@pytest.mark.filterwarnings("ignore:Failed to load image Python extension")
def test_timm_and_torchvision():
    def run(rank):
        with vision_libraries():
            import_module("timm")
            return [check_roles(*case) for case in VISION.values()]

    assert len(on_ranks(1, run)[0]) == len(VISION)


def check_roles(make, *patterns):
    with torch.device("meta"):
        model = torch.nn.ModuleDict({"model": make()})
    rules = list(zip(["norm", "embedding", "attention", "mlp", "head"], patterns, strict=True))
    wanted = {
        name: next((role for role, pattern in rules if re.search(pattern, name)), "other")
        for name, _ in model.named_parameters()
    }
    assert {name: role for role, names in role_groups(model).items() for name in names} == wanted


def test_roles_are_groups_of_any_callback():
    model, logger = Tagger(), MemoryLogger()
    fit(model, token_batches([5]), kit.GradientStatsLogger(groups="by_role"), logger=logger)
    assert logger.values("grad_norm/embedding") == pytest.approx([model.embed.weight.grad.norm().item()])
    assert {tag for tag in logger.tags if tag.startswith("grad_norm/")} == {
        f"grad_norm/{role}" for role in ("embedding", "head", "other")
    }
