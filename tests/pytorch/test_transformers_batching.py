"""Continuous batching in transformers, with attn_implementation="rapt"."""

import pytest
import torch
import transformers
from small_models import ROUNDINGS, pair
from support import assert_near, counting_calls
from transformers.generation.continuous_batching.cache import PagedAttentionMemoryHandler

import rapt.integrations.transformers


@pytest.fixture(autouse=True)
def _has_memory(monkeypatch):
    """Without psutil, transformers takes a CPU to have none."""
    monkeypatch.setattr(PagedAttentionMemoryHandler, "get_available_memory", lambda self: 2**30)


def generate_batch(model, prompts, count):
    """Prompts are cut into chunks, which share steps with the tokens of other requests."""
    options = dict(max_new_tokens=count, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = dict(num_blocks=32, block_size=16, max_batch_tokens=16, max_requests_per_batch=4)
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(**options),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
        progress_bar=False,
    )
    rapt.check_errors()
    assert [len(x.generated_tokens) for x in results.values()] == [count] * len(prompts)
    return sorted(x.prompt_ids + x.generated_tokens for x in results.values())


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_each_token_is_the_likeliest(name, device):
    model, eager = pair(name, device)
    prompts = [torch.randint(3, 99, (length,)).tolist() for length in (6, 2, 21)]
    with counting_calls() as calls:
        texts = generate_batch(model, prompts, 6)
    assert calls
    assert model.config._attn_implementation == "rapt"
    for text in texts:
        tokens = torch.tensor(text, device=device)
        logits = eager(tokens[None, :-1]).logits[0, -6:]
        chosen = logits.gather(1, tokens[-6:, None])[:, 0]
        assert_near(chosen.to(model.dtype), logits.amax(1), ROUNDINGS)


def test_an_ordinary_forward_pass_is_refused():
    model, _ = pair("llama", torch.device("cpu"), "paged|rapt")
    with pytest.raises(ValueError, match="only for continuous batching"):
        model(torch.tensor([[5, 6]]))


@pytest.mark.pretrained
def test_a_pretrained_model_gives_the_tokens_of_sdpa():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["The capital of France is", "One, two,", "A fused kernel reads each key once. " * 3]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="rapt", dtype=torch.float32
    )
    with counting_calls() as calls:
        tokens = generate_batch(model, prompts, 10)
        assert calls
        calls.clear()
        model.set_attn_implementation("sdpa")
        assert tokens == generate_batch(model, prompts, 10)
        assert not calls
