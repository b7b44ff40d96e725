"""Whole models under attn_implementation="rapt", against the same weights under "eager"."""

import pytest
import torch
import transformers
from small_models import (
    ROUNDINGS,
    check,
    check_generation,
    check_packed,
    padded_batch,
    pair,
)
from support import assert_near, counting_calls

import rapt
import rapt.integrations.transformers

DECODERS = ["llama", "gemma2", "gpt_oss"]


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, "bert"])
def test_training_on_padded_batches(name, side, device):
    inputs = padded_batch(side, device)
    rows = ... if side == "none" else inputs["attention_mask"].bool()
    check(
        pair(name, device), rows, **{"input_ids": inputs["input_ids"]} if side == "none" else inputs
    )


def test_vit(device):
    check(pair("vit", device), pixel_values=torch.randn(2, 3, 16, 16, device=device))


@pytest.mark.parametrize("route", ["integration", "enable"])
def test_t5_learns_its_position_bias(route, device):
    inputs = padded_batch("right", device)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :7]
    if route == "integration":
        check(pair("t5", device), **inputs)
    else:
        with rapt.enable():
            check(pair("t5", device, "sdpa"), **inputs)


@pytest.mark.parametrize("given", ["positions", "offsets"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_sequences_do_not_see_each_other(name, given, device):
    check_packed(pair(name, device), given)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation(name, cache, padded, device):
    check_generation(pair(name, device), cache, padded)


def test_a_mask_of_the_callers_own(device):
    hidden = torch.rand(3, 1, 20, 20, device=device).triu(1) > 0.5
    mask = torch.zeros_like(hidden, dtype=torch.float32).masked_fill(hidden, -1e4)
    check(pair("llama", device), **padded_batch("left", device) | dict(attention_mask=mask))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_offloaded_activations(reentrant, device):
    """GPT-2 hands its mask to the checkpoint as an argument, which is saved like an activation."""
    models, inputs = pair("gpt2", device), padded_batch("left", device)
    models[0].gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    for model in models:
        with torch.autograd.graph.save_on_cpu():
            logits = model.train()(**inputs, use_cache=False).logits
        logits[inputs["attention_mask"].bool()].float().sin().sum().backward()
    assert_near(*(x.transformer.wpe.weight.grad for x in models), ROUNDINGS)


@torch.no_grad()
def test_compiled_layers_take_each_new_mask_without_compiling_again(device):
    model, eager = pair("llama", device)
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    for stance, side in (("default", "left"), ("fail_on_recompile", "right")):
        inputs = padded_batch(side, device)
        rows = inputs["attention_mask"].bool()
        with torch.compiler.set_stance(stance):
            actual = model(**inputs, use_cache=False).logits[rows]
        assert_near(actual, eager(**inputs).logits[rows], ROUNDINGS)


@torch.no_grad()
def test_compiled_decoding(device):
    model, eager = pair("gemma2", device)
    config = transformers.CompileConfig(backend="aot_eager", mode=None, fullgraph=True)
    config._compile_all_devices = True
    inputs = padded_batch("left", device)
    options = dict(max_new_tokens=4, pad_token_id=0, eos_token_id=None, output_logits=True)
    options |= dict(return_dict_in_generate=True, prefix_allowed_tokens_fn=lambda *_: [7])
    actual = model.generate(
        **inputs, **options, cache_implementation="static", compile_config=config
    )
    expected = eager.generate(**inputs, **options)
    assert_near(torch.stack(actual.logits).to(model.dtype), torch.stack(expected.logits), ROUNDINGS)


def test_an_exported_model_takes_other_lengths():
    model, eager = pair("llama", torch.device("cpu"))
    tokens = torch.randint(99, (2, 20))
    inputs = dict(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    axes = {1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (), inputs, dynamic_shapes=(axes, axes, None))
    inputs = {name: x[:2, 6:] for name, x in padded_batch("left", "cpu").items()}
    rows = inputs["attention_mask"].bool()
    actual = program.module()(**inputs, use_cache=False).logits[rows]
    assert_near(actual, eager(**inputs).logits[rows], ROUNDINGS)


def test_a_compiled_model_has_no_graph_break(device):
    model, eager = pair("gemma2", device)
    model.compile(backend="aot_eager", fullgraph=True)
    inputs = padded_batch("right", device)
    check((model, eager), inputs["attention_mask"].bool(), use_cache=False, **inputs)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
@torch.inference_mode()
def test_pretrained_models(name):
    generates = name.endswith("gpt2")
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModelForMaskedLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if generates:
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.eos_token
    texts = ["The capital of France is", "A fused kernel reads each key once, which is why it"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    model = kind.from_pretrained(name, attn_implementation="rapt")

    def run():
        logits = model(**inputs).logits[inputs["attention_mask"].bool()]
        options = dict(max_new_tokens=12, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        return logits, generates and model.generate(**inputs, **options).tolist()

    with counting_calls() as calls:
        logits, text = run()
        assert calls
        calls.clear()
        model.set_attn_implementation("eager")
        expected_logits, expected_text = run()
        assert not calls
    assert_near(logits, expected_logits, ROUNDINGS)
    assert text == expected_text
