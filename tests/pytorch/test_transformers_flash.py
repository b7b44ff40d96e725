"""Unedited transformers models that ask for FlashAttention, and get Rapt's stand-ins."""

import pytest
from installing import flash_attention_for_transformers
from small_models import check, check_generation, check_packed, padded_batch, pair
from support import counting_calls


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
