"""A sample of the sweep, with an architecture for each way in which one can go wrong."""

import pytest
import torch
import verdicts

from rapt._fuse import tables
from rapt.integrations.transformers import _lists, _loading, _mask

RIGHT = {
    "llama": "the usual decoder",
    "gpt_oss": "has sinks and a window, and refuses sdpa",
    "bigbird_pegasus": "leaves is_causal False in its decoder, and has its own code in its encoder",
    "doge": "edits its mask",
    "deepseek_v32": "passes indices",
    "deepseek_v4": "extends its mask over a pool of compressed keys",
    "minimax_m3_vl_text": "passes block_indices",
    "glm5_next_text": "turns its lists into a mask",
    "blt": "pools rows of padding into its patches",
    "llama4_text": "attends within chunks",
    "gemma3": "attends both ways within an image",
    "qwen2_vl": "passes its own inputs down to attention",
    "got_ocr2": "has a vision encoder with its own code",
    "longt5": "has an encoder with its own code and a copy of the config",
    "modernbert": "has a window on both sides",
    "siglip2_vision_model": "hands its mask to PyTorch's attention",
    "pix2struct_vision_model": "does not tell its layers of output_attentions",
    "granite_swa": "leaves its sinks out of its weights",
    "informer": "relies on having no mask",
}
REFUSED = {
    "bloom": "adds the mask to scores of its own",
    "mpnet": "does so in an encoder",
    "deberta-v2": "makes its own mask too",
    "falcon": "picks its layers from a table",
    "kosmos_2_5_vision_model": "looks its function up in a way that never finds one",
    "mamba": "has no attention",
    "moshi": "sees the future under eager",
    "grounding-dino": "gives BERT a boolean mask, which eager adds",
}
# With the operations that `rapt.fuse` must bring in.
FUSED = {
    "gemma3_text": "attention norm rotary cross_entropy",  # Its norms of heads are transposed.
    "gpt_oss": "attention norm rotary cross_entropy",  # Its tables hold each angle once.
    "glm": "attention norm rotary cross_entropy",  # It interleaves, and turns half of a head.
    "deberta": "norm",
}
ON_GPU = ["gpt_oss", "deepseek_v32", "gemma3", "modernbert"]


@pytest.mark.parametrize("name", RIGHT)
def test_right(name):
    verdict = verdicts.judge(name)
    assert (verdict.outcome, verdict.detail) == (verdicts.RIGHT, ""), RIGHT[name]
    assert {"outputs", "gradients"} <= set(verdict.scenarios)


@pytest.mark.parametrize("name", FUSED)
def test_right_when_fused(name):
    verdict = verdicts.judge(name, switch=verdicts.Fusion())
    assert (verdict.outcome, verdict.detail) == (verdicts.RIGHT, "")
    assert {f"with {x}" for x in FUSED[name].split()} <= set(verdict.scenarios)


def test_the_sweep_notices_a_wrong_swap(monkeypatch):
    monkeypatch.setattr(tables, "mark_of", lambda table: (tables.HALVES, table[..., ::2]))
    assert verdicts.judge("llama", switch=verdicts.Fusion()).outcome == verdicts.WRONG


def test_a_model_that_negates_its_mask_gets_that_of_sdpa():
    assert verdicts.judge("nemotron_asr_streaming_encoder").outcome == verdicts.RIGHT


@pytest.mark.parametrize("name", ON_GPU)
def test_right_on_a_gpu(name, gpu):
    verdict = verdicts.judge(name, gpu)
    assert (verdict.outcome, verdict.detail) == (verdicts.RIGHT, "")


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    assert verdicts.judge(name).outcome == verdicts.REFUSED, REFUSED[name]


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "fault", "detail"),
    [
        ("doge", _mask.LazyMask, "tensor", lambda mask: torch.zeros(mask.shape), "outputs"),
        ("deepseek_v32", _lists.KeyLists, "options", lambda *_: {}, "outputs"),
        ("pix2struct_vision_model", _loading, "_before_forward", lambda *_: None, "weights"),
        ("mpnet", _loading, "_check", lambda *_: None, "never reaches Rapt"),
    ],
)
def test_the_sweep_notices_a_fault(name, owner, attribute, fault, detail, monkeypatch):
    monkeypatch.setattr(owner, attribute, fault)
    verdict = verdicts.judge(name)
    assert verdict.outcome == verdicts.WRONG
    assert detail in verdict.detail
