"""Small models of transformers, and their comparison with the same weights under "eager"."""

import torch
import transformers
from support import assert_near, counting_calls, dtype_for, integers

SMALL = dict(hidden_size=128, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
DECODER = SMALL | dict(vocab_size=99, num_key_value_heads=1, head_dim=64, initializer_range=0.1)
WINDOWED = DECODER | dict(sliding_window=5)
NO_DROPOUT = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "gemma2": (
        "Gemma2ForCausalLM",
        WINDOWED | dict(attn_logit_softcapping=1.0, query_pre_attn_scalar=9),
    ),
    "gpt_oss": ("GptOssForCausalLM", WINDOWED | dict(num_local_experts=2, num_experts_per_tok=2)),
    "llama4": (
        "Llama4ForCausalLM",
        DECODER | dict(attention_chunk_size=4, intermediate_size_mlp=64, moe_layers=[]),
    ),
    "gpt2": ("GPT2LMHeadModel", dict(vocab_size=99, n_embd=128, n_layer=2, n_head=2) | NO_DROPOUT),
    "bert": ("BertForMaskedLM", SMALL | dict(vocab_size=99, initializer_range=0.1)),
    "modernbert": (
        "ModernBertForMaskedLM",
        SMALL | dict(vocab_size=99, local_attention=6, pad_token_id=0),
    ),
    "vit": ("ViTForImageClassification", SMALL | dict(image_size=16, patch_size=4)),
    "t5": (
        "T5ForConditionalGeneration",
        dict(vocab_size=99, d_model=32, d_ff=64, num_layers=2, num_heads=2),
    ),
}
ROUNDINGS = 64  # Errors add up over the layers.


def pair(name, device, implementation="rapt"):
    """A model on Rapt, and a float32 copy with eager attention."""
    kind = getattr(transformers, MODELS[name][0])
    models = []
    for attention in (implementation, "eager"):
        torch.manual_seed(0)
        config = kind.config_class(**MODELS[name][1])
        options = dict(attn_implementation=attention, experts_implementation="eager")
        models.append(kind._from_config(config, **options).to(device, dtype_for(device)).eval())
    return models[0], models[1].float()


def padded_batch(side, device):
    tokens = torch.randint(3, 99, (3, 20), device=device)
    mask = torch.arange(20, device=device) < integers(device, 20, 13, 2)[:, None]
    return dict(input_ids=tokens, attention_mask=(mask.flip(1) if side == "left" else mask).long())


def logits_and_gradients(model, rows=..., **inputs):
    logits = model(**inputs).logits[rows]
    weights = torch.arange(logits.numel(), device=logits.device).view(logits.shape).sin()
    gradients = torch.autograd.grad((logits * weights).sum(), [*model.parameters()])
    # Some true gradients are 0, such as that of a bias on the keys, so all share one scale.
    return logits, torch.cat([gradient.flatten() for gradient in gradients])


def check(models, rows=..., **inputs):
    with counting_calls() as calls:
        actual = logits_and_gradients(models[0], rows, **inputs)
    assert calls
    assert_near(actual, logits_and_gradients(models[1], rows, **inputs), ROUNDINGS)


def check_packed(models, given):
    model, eager = models
    device = model.device
    sequences = [torch.randint(99, (1, length), device=device) for length in (9, 1, 14)]
    positions = torch.cat([torch.arange(x.shape[1], device=device) for x in sequences])[None]
    offsets = integers(device, 0, 9, 10, 24)
    options = dict(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=14, max_length_k=14)
    options = options if given == "offsets" else dict(use_cache=False)
    logits = model(torch.cat(sequences, 1), position_ids=positions, **options).logits
    assert_near(logits, torch.cat([eager(x).logits for x in sequences], 1), ROUNDINGS)


@torch.inference_mode()
def check_generation(models, cache, padded):
    model, eager = models
    device = model.device
    inputs = {key: x if padded else x[:1] for key, x in padded_batch("left", device).items()}
    options = dict(max_new_tokens=5, do_sample=False, pad_token_id=0, eos_token_id=None)
    options |= dict(output_logits=True, return_dict_in_generate=True, disable_compile=True)
    result = model.generate(**inputs, cache_implementation=cache, **options)

    # Eager attention scores the same text without a cache, so that a near tie cannot part the two.
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
    positions = (mask.cumsum(1) - 1).clamp(0)
    expected = eager(result.sequences, mask, position_ids=positions).logits[:, 19:-1]
    assert_near(torch.stack(result.logits, 1).to(model.dtype), expected, ROUNDINGS)
