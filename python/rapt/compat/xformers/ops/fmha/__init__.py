"""xformers' `memory_efficient_attention`, on Rapt."""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._call import check_tensors, is_autocasting
from rapt._sdpa import as_number, may_train, without_repeats
from rapt.compat._flash import without_gradients
from rapt.compat.xformers.ops.fmha import attn_bias
from rapt.compat.xformers.ops.fmha.attn_bias import (
    AttentionBias,
    BlockDiagonalMask,
    LowerTriangularMask,
)

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "attn_bias",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]


class _Kernels:
    """What callers read from one half of an `op`, which names a forward and a backward kernel."""

    SUPPORTED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


MemoryEfficientAttentionCutlassOp = MemoryEfficientAttentionFlashAttentionOp = (_Kernels, _Kernels)


def _options(bias: Any, query: Tensor) -> dict[str, Any]:
    """`attn_bias` as keywords of `rapt.attention`, for inputs with one axis of heads."""
    if isinstance(bias, AttentionBias):
        options = bias.options()
    elif bias is None or isinstance(bias, Tensor):
        options = {"bias": bias}
    else:
        raise TypeError(
            f"attn_bias must be a tensor or an object from {attn_bias.__name__}, but is of type "
            f"{type(bias).__module__}.{type(bias).__name__}"
        )
    if (tensor := options.get("bias")) is not None:
        if tensor.dim() != query.dim() or not tensor.is_floating_point():
            raise ValueError(
                f"attn_bias is {tensor.dtype} of shape {tuple(tensor.shape)}, but must be a float "
                f"tensor with {query.dim()} axes, as query has"
            )
        tensor = tensor[:, None] if tensor.dim() == 3 else tensor.flatten(1, -3)
        options["bias"] = without_repeats(tensor)
    return options


def _with_one_axis_of_heads(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    if query.dim() not in (3, 4, 5) or not query.dim() == key.dim() == value.dim():
        raise ValueError(
            "query, key and value must all have 3, 4 or 5 axes, but have shapes "
            f"{tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        )
    if query.dim() == 3:
        return [x[:, :, None] for x in (query, key, value)]
    if not query.shape[2:-1] == key.shape[2:-1] == value.shape[2:-1]:
        raise ValueError(
            f"key and value have shapes {tuple(key.shape)} and {tuple(value.shape)}, but must have "
            f"query's heads, {tuple(query.shape[2:-1])}: expand those that are shared"
        )
    if key.stride(-2) == value.stride(-2) == 0 and not may_train(key, value):
        key, value = key[..., :1, :], value[..., :1, :]  # The original's way to ask for GQA.
    return [x.flatten(2, -2) for x in (query, key, value)]


def _packed(tensors: list[Tensor], bias: Any) -> list[Tensor]:
    sides = (("query", bias.q_seqinfo), ("key", bias.k_seqinfo), ("value", bias.k_seqinfo))
    for (name, sequences), x in zip(sides, tensors, strict=True):
        sequences.check(name, x)
    return [x.squeeze(0) for x in tensors]


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """The inputs are (B, S, D), (B, S, H, D) or (B, S, groups, H, D), and `p` is dropout's rate.

    `op` only chooses among the original's kernels, and is not needed. Autocast has no effect.
    """
    check_tensors((query, key, value), ("query", "key", "value"), required=3)
    if is_autocasting() and torch.is_autocast_enabled(query.device.type):
        with torch.autocast(query.device.type, enabled=False):
            return memory_efficient_attention(
                query, key, value, attn_bias, p, scale, output_dtype=output_dtype
            )
    tensors = _with_one_axis_of_heads(query, key, value)
    options = _options(attn_bias, query)
    options |= {"dropout_p": as_number("p", p), "scale": as_number("scale", scale)}
    if "cu_seqlens_q" in options:
        tensors = _packed(tensors, attn_bias)
    if output_dtype in (None, query.dtype):
        out = rapt.attention(*tensors, **options)
    else:
        out = rapt.unrounded(rapt.attention(*tensors, return_lse=True, **options)[0])
        out = out.to(output_dtype)
    return out.reshape(*query.shape[:-1], value.shape[-1])


memory_efficient_attention_forward = without_gradients(memory_efficient_attention)
