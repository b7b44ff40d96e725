"""Stands in for `flash_attn.cute`: FlashAttention 4."""

from rapt.compat.flash_attn.cute.interface import (
    TensorwiseScales,
    flash_attn_func,
    flash_attn_varlen_func,
)

__version__ = "4.0.0b43"  # The release whose signatures these are.

__all__ = ["TensorwiseScales", "flash_attn_func", "flash_attn_varlen_func"]
