import peft
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import lightning_gradkit as kit
from tests.ecosystem.harness import SAMPLES, Case, Wrapped, assert_exact, big_batch_gradient, each_plan, train
from tests.helpers import Applied, fit, relative_error

VOCABULARY = 40
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))


def gpt2(dropout=0.0):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **rates
    )
    return transformers.GPT2LMHeadModel(config)


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, **NO_DROPOUT))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def checkpointed(reentrant):
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def sample(index, own_labels):
    """A sequence of its own length. Part of it is a prompt, or is not masked, and so has no label."""
    generator = torch.Generator().manual_seed(index)
    length = 4 + index * 5 % 13
    tokens, labels = torch.randint(1, VOCABULARY, (2, length), generator=generator)
    if own_labels:
        return tokens, labels[: 1 + index * 3 % 7]
    return tokens, tokens.masked_fill(torch.arange(length) < 1 + index % 3, -100)


def collate(samples):
    """Padded to the longest of these samples, in the mapping that a tokenizer returns."""
    tokens, labels = zip(*samples, strict=True)
    ids = pad_sequence(tokens, batch_first=True)
    entries = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": pad_sequence(labels, True, -100)}
    return transformers.BatchEncoding(entries)


def case(make):
    samples = [sample(index, own_labels=make is t5) for index in range(SAMPLES)]
    model = Wrapped(make(), lambda network, batch: network(**batch).loss)
    return Case(model, samples, collate, lambda batch: len(batch["labels"]))


@each_plan
@pytest.mark.parametrize("make", [llama, gpt2, bert, t5, lora])
def test_the_gradient_is_that_of_one_big_batch(make, plan):
    assert_exact(case(make), plan)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing(reentrant):
    assert_exact(case(lambda: checkpointed(reentrant)), "accumulated and split")


@pytest.mark.parametrize(("make", "layers"), [(llama, "model.layers"), (gpt2, "transformer.h")])
def test_decoder_layers_run_in_chunks_beside_their_shared_positions(make, layers):
    chosen, applied, sizes = case(make), Applied(), []
    chosen.model.network.config.use_cache = False
    wanted = big_batch_gradient(chosen, chosen.samples)
    names = [f"network.{layers}.{index}" for index in range(2)]
    chosen.model.get_submodule(names[0]).mlp.register_forward_hook(lambda *call: sizes.append(len(call[2])))
    fit(chosen.model, [collate(chosen.samples)], applied, kit.ChunkedForward(names, 3))
    assert max(sizes) == 4
    assert relative_error(applied.gradients[0], wanted) < 1e-5


def assert_exact_in_chunks(network, loss, names, chunks=3):
    samples, applied = [sample(index, own_labels=False) for index in range(SAMPLES)], Applied()
    chosen = Case(Wrapped(network, loss), samples, collate, lambda batch: len(batch["labels"]))
    wanted = big_batch_gradient(chosen, samples, torch.float32)
    fit(chosen.model, [collate(samples)], applied, kit.ChunkedForward(names, chunks))
    assert relative_error(applied.gradients[0], wanted) < 1e-4


@pytest.mark.parametrize("chunks", [3, SAMPLES])
@pytest.mark.parametrize("name", ["network", "network.bert.encoder", "network.bert.encoder.layer.1"])
def test_hidden_states_and_attentions_from_chunks_have_all_rows(name, chunks):
    def loss(network, batch):
        output = network(batch["input_ids"], batch["attention_mask"], output_hidden_states=True, output_attentions=True)
        assert [len(each) for each in (*output.hidden_states, *output.attentions)] == [SAMPLES] * 5
        return (
            output.logits.square().mean()
            + output.hidden_states[-2][:, 0, 0].var()
            + output.attentions[-1][:, 0, 0, 0].var()
        )

    network = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, **NO_DROPOUT, attn_implementation="eager"))
    assert_exact_in_chunks(network, loss, name, chunks)


@pytest.mark.parametrize("chunks", [2, SAMPLES])
def test_router_logits_from_chunks_give_the_whole_batchs_balance_loss(chunks):
    options = {"output_router_logits": True, "router_aux_loss_coef": 1.0, "experts_implementation": "eager"}
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=4, use_cache=False, **options)
    names = [f"network.model.layers.{index}" for index in range(2)]
    assert_exact_in_chunks(transformers.MixtralForCausalLM(config), lambda net, batch: net(**batch).loss, names, chunks)


def test_each_call_in_chunks_keeps_its_adapter():
    def loss(network, batch):
        towers = []
        for adapter in ("default", "document"):
            network.set_adapter(adapter)
            towers.append(network(batch["input_ids"]).logits[:, 1])
        for name, parameter in network.named_parameters():
            parameter.requires_grad_("lora" in name)
        return torch.nn.functional.cross_entropy(towers[0] @ towers[1].T, torch.arange(SAMPLES))

    config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    network = peft.get_peft_model(bert(), config)
    network.add_adapter("document", config)
    network.base_model.set_adapter(["default", "document"])
    assert_exact_in_chunks(network, loss, "network")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_dropout_raises_no_alarm(precision):
    ((_, said),), _ = train(case(lambda: gpt2(dropout=0.1)), "split", precision=precision)
    assert not said


def test_a_router_loss_is_mentioned_and_the_tokens_are_followed():
    config = transformers.MixtralConfig(
        **SMALL, num_key_value_heads=2, num_local_experts=4, output_router_logits=True, experts_implementation="eager"
    )
    mixtral = case(lambda: transformers.MixtralForCausalLM(config))
    ((gradient, said),), samples = train(mixtral, "accumulated")
    assert relative_error(gradient, big_batch_gradient(mixtral, samples, torch.float32)) < 1e-3
    assert len(said) == 1
    assert "different denominators" in said[0]
