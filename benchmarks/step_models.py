"""The models of training_step.py, with random weights and inputs. On the CPU they are cut down."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn


@dataclass
class Workload:
    model: nn.Module
    run: Callable[[Any], Tensor]  # Takes the model. In training, it returns the loss.


SMALL_LLAMA = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
T5_BASE = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
CUT_DOWN = {"num_hidden_layers": 1, "vocab_size": 512}


def _build(kind: Any, small: bool, **settings: Any) -> Any:
    if small:
        settings |= CUT_DOWN | dict.fromkeys(settings.keys() & {"num_layers"}, 1)
    model = kind(kind.config_class(**settings))
    # GPT-2 names no loss, and the warning about that would break a compiled graph.
    model.loss_type = model.loss_type or "ForCausalLM"
    return model


def _tokens(model: Any, small: bool, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (2, 64) if small else (batch, length))


def _padding(tokens: Tensor) -> Tensor:
    batch, length = tokens.shape
    return torch.arange(length) < torch.randint(length // 8, length + 1, (batch, 1))


def bert(small: bool) -> Workload:
    model = _build(transformers.BertForMaskedLM, small, use_cache=False)
    used = _padding(tokens := _tokens(model, small, 32, 512))
    labels = tokens.where(used, -100)
    return Workload(model.train(), lambda model: model(tokens, used, labels=labels).loss)


def decoder(kind: Any, settings: dict[str, int], batch: int, length: int, small: bool) -> Workload:
    model = _build(kind, small, **settings, use_cache=False)
    tokens = _tokens(model, small, batch, length)
    return Workload(model.train(), lambda model: model(tokens, labels=tokens).loss)


def t5(small: bool) -> Workload:
    kind = transformers.T5ForConditionalGeneration
    model = _build(kind, small, **T5_BASE, decoder_start_token_id=0, use_cache=False)
    used = _padding(tokens := _tokens(model, small, 32, 512))
    labels = _tokens(model, small, 32, 128)
    return Workload(model.train(), lambda model: model(tokens, used, labels=labels).loss)


def classifier(name: str, cut_down: dict[str, Any], small: bool) -> Workload:
    import timm

    timm.layers.set_fused_attn(True, experimental=True)  # Without this, Swin has its own code.
    model = timm.create_model(name, **cut_down if small else {})
    batch = 1 if small else 128
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return Workload(model.train(), lambda model: nn.functional.cross_entropy(model(images), labels))


def wan(small: bool) -> Workload:
    import diffusers

    dtype = torch.float32 if small else torch.bfloat16
    kind: Any = diffusers.WanTransformer3DModel
    model = kind(num_attention_heads=12, ffn_dim=8960, num_layers=1 if small else 6)
    for name, weight in model.named_parameters():  # The types that `from_pretrained` gives.
        if set(name.split(".")).isdisjoint(kind._keep_in_fp32_modules):
            weight.data = weight.data.to(dtype)
    video = torch.randn((1, 16, 2, 8, 8) if small else (1, 16, 21, 60, 104), dtype=dtype)
    time, text = torch.tensor([500]), torch.randn(1, 16 if small else 512, 4096, dtype=dtype)
    return Workload(model.eval(), lambda model: model(video, time, text).sample)


def minilm(small: bool) -> Workload:
    model = _build(transformers.BertModel, small, **MINILM)
    used = _padding(tokens := _tokens(model, small, 256, 128))

    def embed(model: Any) -> Tensor:
        states = model(tokens, used).last_hidden_state
        return (states * used[..., None]).sum(1) / used.sum(1, keepdim=True)

    return Workload(model.to(torch.float32 if small else torch.float16).eval(), embed)


def generate(small: bool) -> Workload:
    model = _build(transformers.LlamaForCausalLM, small, **LLAMA_1B, eos_token_id=None)
    prompts = _tokens(model, small, 8, 1024)
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": 2 if small else 32}
    model = model.to(torch.float32 if small else torch.bfloat16).eval()
    return Workload(model, lambda model: model.generate(prompts, **options))


def cut_stacks(model: nn.Module, layers: int) -> None:
    """Keeps the first layers of each stack of like ones."""
    stack: Any
    for stack in list(model.modules()):
        is_stack = (
            isinstance(stack, nn.ModuleList | nn.Sequential) and len({*map(type, stack)}) == 1
        )
        if is_stack and not hasattr(stack[0], "blocks"):  # Swin's stages differ in width.
            del stack[layers:]


EAGER_ONLY = ("generate",)
MODELS: dict[str, Callable[[bool], Workload]] = {
    "bert": bert,
    "gpt2": functools.partial(decoder, transformers.GPT2LMHeadModel, {}, 16, 1024),
    "llama": functools.partial(decoder, transformers.LlamaForCausalLM, SMALL_LLAMA, 4, 4096),
    "vit": functools.partial(classifier, "vit_base_patch16_224", {"depth": 1}),
    "swin": functools.partial(classifier, "swin_tiny_patch4_window7_224", {"depths": (2, 1, 1, 1)}),
    "t5": t5,
    "wan": wan,
    "minilm": minilm,
    "generate": generate,
}
