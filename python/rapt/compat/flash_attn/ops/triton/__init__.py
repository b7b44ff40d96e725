"""Stands in for `flash_attn.ops.triton`, and needs no Triton."""
