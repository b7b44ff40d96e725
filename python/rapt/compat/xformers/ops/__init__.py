"""Stands in for `xformers.ops`."""

from torch import unbind

from rapt.compat.xformers.ops import fmha
from rapt.compat.xformers.ops.fmha import (
    AttentionBias,
    LowerTriangularMask,
    MemoryEfficientAttentionCutlassOp,
    MemoryEfficientAttentionFlashAttentionOp,
    memory_efficient_attention,
    memory_efficient_attention_forward,
)

__all__ = [
    "AttentionBias",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "fmha",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
    "unbind",
]
