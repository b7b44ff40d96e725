"""The functions that `enable` puts in the place of PyTorch's, so that its layers reach Rapt."""

import functools
import types
from typing import Any

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor

from rapt._attention import attention
from rapt._routing import notice, refusal, scaled_dot_product_attention
from rapt._sdpa import without_repeats

_PYTORCH_FUSED_ATTENTION = torch._native_multi_head_attention
_PYTORCH_FUSED_LAYER = torch._transformer_encoder_layer_fwd


def _copy_of(function: Any) -> Any:
    """The same code under another name.

    The compiler does not look inside the functions of torch.nn.functional that it knows. It would
    not notice that this one now calls Rapt, and its caches would mix up the two.
    """
    copy = types.FunctionType(
        function.__code__.replace(), function.__globals__, argdefs=function.__defaults__
    )
    functools.update_wrapper(copy, function)
    copy.__module__ = __name__
    del copy.__wrapped__  # type: ignore[attr-defined]
    return copy


multi_head_attention_forward = _copy_of(F.multi_head_attention_forward)


# In inference, nn.MultiheadAttention and nn.TransformerEncoderLayer each call one C++ function.
# Turning that fast path off would change results and refuse nested tensors, so the next two
# functions take its place. Both only ever see self-attention with the batch first.


def _takes_fast_path(x: Tensor, heads: int, mask: Tensor | None) -> bool:
    if x.is_nested:
        reason = "Rapt takes nested tensors only with layout=torch.jagged"
    else:
        head = x[..., : x.shape[-1] // heads]
        reason = refusal(head, head, head, mask, 0.0)
    return not (reason and notice(reason))


def _self_attention(
    x: Tensor, heads: int, weights: tuple[Tensor, ...], mask: Tensor | None, mask_type: int | None
) -> Tensor:
    if mask is not None:
        # The fast path hides a key wherever its mask is not 0. Type 1 is a (B, S) padding mask.
        mask = without_repeats(mask[:, None, None] if mask_type == 1 else mask) == 0
        mask = mask if mask.dim() == 4 else mask[None, None]
    q, k, v = F.linear(x, *weights[:2]).unflatten(-1, (3, heads, -1)).unbind(-3)
    return F.linear(attention(q, k, v, mask=mask).flatten(-2), *weights[2:])


def _native_multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, embed_dim: int, heads: int, *rest: Any, **named: Any
) -> tuple[Tensor, Tensor | None]:
    # Only the form in which nn.MultiheadAttention calls it.
    if len(rest) == 8 and query is key is value:
        *weights, mask, need_weights, _, mask_type = rest
        if not need_weights and _takes_fast_path(query, heads, mask):
            return _self_attention(query, heads, tuple(weights), mask, mask_type), None
    return _PYTORCH_FUSED_ATTENTION(query, key, value, embed_dim, heads, *rest, **named)


def _transformer_encoder_layer_fwd(
    x: Tensor, embed_dim: int, heads: int, *rest: Any, **named: Any
) -> Tensor:
    # Only the form in which nn.TransformerEncoderLayer calls it.
    if len(rest) != 17 or not _takes_fast_path(x, heads, rest[15]):
        return _PYTORCH_FUSED_LAYER(x, embed_dim, heads, *rest, **named)
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norms, up, down, masking = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15], rest[15:]

    def attend(y: Tensor) -> Tensor:
        return _self_attention(y, heads, projections, *masking)

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(y, *up)), *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, (embed_dim,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (embed_dim,), weight, bias, eps)
    return x


REPLACEMENTS = (
    (F, "scaled_dot_product_attention", scaled_dot_product_attention),
    (F, "multi_head_attention_forward", multi_head_attention_forward),
    (torch, "_native_multi_head_attention", _native_multi_head_attention),
    (torch, "_transformer_encoder_layer_fwd", _transformer_encoder_layer_fwd),
)

# Dynamo and TorchScript each index PyTorch's functions on first use, and must find the originals.
# TorchScript then compiles a replacement as the operator that it stands for.
torch._dynamo.trace_rules.get_torch_obj_rule_map()
for _, _name, _replacement in REPLACEMENTS:
    if hasattr(torch.ops.aten, _name):
        torch.jit._builtins._register_builtin(_replacement, f"aten::{_name}")
