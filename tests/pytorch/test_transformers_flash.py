"""Unedited transformers models that ask for FlashAttention, and get Rapt's stand-ins."""

import pytest
import torch
import transformers
from installing import flash_attention_for_transformers
from small_models import ROUNDINGS, check, check_generation, check_packed, padded_batch, pair
from support import assert_near, counting_calls

import rapt


@pytest.fixture(autouse=True)
def _installed():
    with flash_attention_for_transformers():
        yield


def flash_pair(name, device, version=2):
    models = pair(name, device, f"flash_attention_{version}")
    assert models[0].config._attn_implementation == f"flash_attention_{version}"
    return models


@pytest.mark.parametrize(
    ("name", "version", "side"),
    [
        ("llama", 2, "left"),
        ("gemma2", 2, "right"),
        ("bert", 2, "right"),
        ("modernbert", 2, "right"),
        ("llama", 3, "right"),
        ("gpt_oss", 4, "left"),
    ],
)
def test_training_on_padded_batches(name, version, side, device):
    inputs = padded_batch(side, device)
    check(flash_pair(name, device, version), inputs["attention_mask"].bool(), **inputs)


@pytest.mark.parametrize("given", ["positions", "offsets"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_sequences(name, given, device):
    with counting_calls() as calls:
        check_packed(flash_pair(name, device), given)
    assert calls


@pytest.mark.parametrize(
    ("name", "cache", "padded"),
    [("llama", "dynamic", False), ("llama", "static", True), ("gemma2", "dynamic", True)],
)
def test_generation(name, cache, padded, device):
    with counting_calls() as calls:
        check_generation(flash_pair(name, device), cache, padded)
    assert calls


@torch.no_grad()
def test_continuous_batching(gpu):
    """It replays CUDA graphs on a paged cache, with three requests in a batch of four."""
    model, eager = flash_pair("llama", gpu)
    options = dict(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = dict(num_blocks=16, block_size=16, max_batch_tokens=32, max_blocks_per_request=2)
    sizes["max_requests_per_batch"] = 4
    results = model.generate_batch(
        [[5, 6, 7, 8, 9, 3], [4, 5], [9] * 13],
        transformers.GenerationConfig(**options),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
        progress_bar=False,
    )
    rapt.check_errors()
    assert [len(x.generated_tokens) for x in results.values()] == [6] * 3
    for result in results.values():
        tokens = torch.tensor(result.prompt_ids + result.generated_tokens, device=gpu)
        logits = eager(tokens[None, :-1]).logits[0, -6:]
        chosen = logits.gather(1, tokens[-6:, None])[:, 0]
        assert_near(chosen.to(model.dtype), logits.amax(1), ROUNDINGS)
