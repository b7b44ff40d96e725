"""Switches the transformers models within a module to `attn_implementation="rapt"`."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from rapt._fuse.classes import Finding
from rapt.integrations.transformers._name import NAME

# Others, such as "flash_attention_2" or a paged one, give arguments meanings of their own.
_REPLACEABLE = (None, "eager", "sdpa", NAME)


def _outermost(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _switch(model: PreTrainedModel) -> str:
    held = [
        (vars(module), name, x)
        for module in model.modules()
        for name, x in vars(module).items()
        if isinstance(x, PreTrainedConfig)
    ]
    if model.config._attn_implementation == NAME:
        return ""
    for _, _, config in held:
        if config._attn_implementation not in _REPLACEABLE:
            return f'it runs on "{config._attn_implementation}"'
        if config.output_attentions:
            return "its config asks for the attention weights"
    for x in model.parameters():
        if x.dtype == torch.float64 or x.device.type not in ("cpu", "cuda", "meta"):
            return "Rapt does not take its type or device"

    # Models that were built from one config share it, and with it their attention.
    copies: dict[int, Any] = {}
    for attributes, name, config in held:
        attributes[name] = copy.deepcopy(config, copies)
    try:
        model.set_attn_implementation(NAME)
    except ValueError as error:
        for attributes, name, config in held:
            attributes[name] = config
        return str(error).partition(f'"{NAME}": ')[2].partition(". Use ")[0] or str(error)
    return ""


def swap(model: nn.Module) -> Iterator[Finding]:
    for module in _outermost(model):
        yield "attention", module, _switch(module)
