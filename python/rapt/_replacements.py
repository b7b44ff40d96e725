"""The functions that `enable` puts in the place of PyTorch's, so that its layers reach Rapt."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import checkpoint

from rapt import (
    _flex_routing,
    _multi_head,
    _norm_routing,
    _private,
    _routing,
    _selective,
    _varlen_routing,
)
from rapt._enable import enable
from rapt._private import addmm_activation
from rapt._routing import copy_of, notice, refusal, scaled_dot_product_attention, show_original
from rapt._sdpa import without_repeats

_PYTORCH_MULTI_HEAD = F.multi_head_attention_forward
_PYTORCH_FUSED_ATTENTION = getattr(*_private.FUSED_ATTENTION)
_PYTORCH_FUSED_LAYER = getattr(*_private.FUSED_ENCODER_LAYER)
_PYTORCH_REENTRANT_CHECKPOINT = checkpoint.CheckpointFunction.forward
_PYTORCH_CHECKPOINT = getattr(*_private.CHECKPOINT_GENERATOR)
# The compiler does not look inside the functions of torch.nn.functional that it knows. It would
# not notice that this one now calls Rapt, and its caches would mix up the two.
_traceable_multi_head = copy_of(_PYTORCH_MULTI_HEAD)


def multi_head_attention_forward(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    needs_weights = options.get("need_weights", arguments[15] if len(arguments) > 15 else True)
    if not (needs_weights and _routing.enabled):
        return _pytorch_multi_head(*arguments, **options)
    if not isinstance(outcome := _multi_head.forward(arguments, options), str):
        return outcome
    results = _pytorch_multi_head(*arguments, **options)
    _multi_head.note_fallback(outcome)
    return results


def _pytorch_multi_head(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    if torch.compiler.is_compiling():
        return _traceable_multi_head(*arguments, **options)
    # The original would announce to subclasses and modes whatever has its name, which is this.
    tensors = (*arguments[:3], *arguments[5:9], *arguments[11:13])  # The inputs and the weights.
    if not torch.overrides.has_torch_function(tensors):
        return _PYTORCH_MULTI_HEAD(*arguments, **options)
    announce = functools.partial(
        torch.overrides.handle_torch_function, _PYTORCH_MULTI_HEAD, tensors
    )
    return show_original(_PYTORCH_MULTI_HEAD, lambda: announce(*arguments, **options))


# In inference, nn.MultiheadAttention and nn.TransformerEncoderLayer each call one C++ function.
# Turning that fast path off would change results and refuse nested tensors, so the next two
# functions take its place. Both only ever see self-attention with the batch first.


def _takes_fast_path(x: Tensor, heads: int) -> bool:
    if x.is_nested:
        reason = "Rapt takes nested tensors only with layout=torch.jagged"
    else:
        head = x[..., : x.shape[-1] // heads]
        reason = refusal(head, head, head, None, 0.0)
    return not (reason and notice(reason))


def _as_attn_mask(mask: Tensor | None, mask_type: int | None, like: Tensor) -> Tensor | None:
    """A float mask is added to the scores, as in training. PyTorch's own fast path masks a key
    wherever such a mask is not 0, which is right only for one that was made from a boolean mask."""
    if mask is None:
        return None
    # Type 1 is a (B, S) padding mask.
    mask = without_repeats(mask[:, None, None] if mask_type == 1 else mask)
    if not mask.is_floating_point():
        return mask == 0
    return mask if mask.dtype == torch.float32 else mask.to(like.dtype)


def _self_attention(
    x: Tensor, heads: int, weights: tuple[Tensor, ...], mask: Tensor | None, mask_type: int | None
) -> Tensor:
    q, k, v = F.linear(x, *weights[:2]).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    out = scaled_dot_product_attention(q, k, v, _as_attn_mask(mask, mask_type, x))
    return F.linear(out.transpose(1, 2).flatten(-2), *weights[2:])


def _native_multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, embed_dim: int, heads: int, *rest: Any, **named: Any
) -> tuple[Tensor, Tensor | None]:
    # Only the form in which nn.MultiheadAttention calls it.
    if len(rest) == 8 and query is key is value:
        *weights, mask, need_weights, average, mask_type = rest
        if _takes_fast_path(query, heads):
            # The module comes here only with boolean masks, which it has turned into 0 and -inf.
            mask = None if mask is None else without_repeats(mask) != 0
            if not need_weights:
                return _self_attention(query, heads, tuple(weights), mask, mask_type), None
            visible = _as_attn_mask(mask, mask_type, query)
            outcome = _multi_head.self_attention(query, heads, weights, visible, average)
            if not isinstance(outcome, str):
                return outcome
            _multi_head.note_fallback(outcome)
    return _PYTORCH_FUSED_ATTENTION(query, key, value, embed_dim, heads, *rest, **named)


def _transformer_encoder_layer_fwd(
    x: Tensor, embed_dim: int, heads: int, *rest: Any, **named: Any
) -> Tensor:
    # Only the form in which nn.TransformerEncoderLayer calls it.
    if len(rest) != 17 or not _takes_fast_path(x, heads):
        return _PYTORCH_FUSED_LAYER(x, embed_dim, heads, *rest, **named)
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norms, up, down, masking = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15], rest[15:]

    def attend(y: Tensor) -> Tensor:
        return _self_attention(y, heads, projections, *masking)

    def feed_forward(y: Tensor) -> Tensor:
        # Neither a learned mask nor a tangent keeps the module from its fast path.
        if y.requires_grad or _private.is_in_forward_ad():
            return F.linear((F.gelu if use_gelu else F.relu)(F.linear(y, *up)), *down)
        # As in PyTorch's function, the activation is the epilogue of the GEMM.
        hidden = addmm_activation(up[1], y.flatten(0, 1), up[0].T, use_gelu=use_gelu)
        return F.linear(hidden.unflatten(0, y.shape[:2]), *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        # In place, so that under the CPU's autocast the sum has the type that PyTorch gives it.
        if norm_first:
            x = block(F.layer_norm(x, (embed_dim,), weight, bias, eps)).add_(x)
        else:
            x = F.layer_norm(block(x).add_(x), (embed_dim,), weight, bias, eps)
    return x


# Checkpointing repeats forward during backward, when `with rapt.enable()` may have ended. PyTorch's
# attention would then save other tensors than Rapt did, and drop other scores.


def _always_enabled(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, **options: Any) -> Any:
        with enable():
            return function(*arguments, **options)

    return run


def _reentrant_checkpoint(ctx: Any, function: Callable[..., Any], *rest: Any) -> Any:
    return _PYTORCH_REENTRANT_CHECKPOINT(ctx, _always_enabled(function), *rest)


def _checkpoint(function: Callable[..., Any], /, *rest: Any, **named: Any) -> Any:
    return _PYTORCH_CHECKPOINT(_always_enabled(function), *rest, **named)


REPLACEMENTS = (
    (F, "scaled_dot_product_attention", scaled_dot_product_attention),
    (F, "multi_head_attention_forward", multi_head_attention_forward),
    (*_private.FUSED_ATTENTION, _native_multi_head_attention),
    (*_private.FUSED_ENCODER_LAYER, _transformer_encoder_layer_fwd),
    (checkpoint.CheckpointFunction, "forward", staticmethod(_reentrant_checkpoint)),
    (*_private.CHECKPOINT_GENERATOR, _checkpoint),
    *_flex_routing.REPLACEMENTS,
    *_norm_routing.REPLACEMENTS,
    *_varlen_routing.REPLACEMENTS,
    *_selective.REPLACEMENTS,
)

# Dynamo and TorchScript each index PyTorch's functions on first use, and must find the originals.
# TorchScript then compiles a replacement as the operator that it stands for.
_private.index_functions_for_dynamo()
for _, _name, _replacement in REPLACEMENTS:
    if hasattr(torch.ops.aten, _name):
        _private.register_script_builtin(_replacement, f"aten::{_name}")
vars(multi_head_attention_forward)["__prepare_scriptable__"] = lambda: _PYTORCH_MULTI_HEAD
