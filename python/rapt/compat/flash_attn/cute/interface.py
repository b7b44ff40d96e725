"""FlashAttention 4's functions, on Rapt.

The two attention functions give (out, lse). The LSE is None unless it is asked for or an input
requires a gradient. Arguments that only tune the original's kernels are accepted and not needed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.compat import _flash
from rapt.compat import flash_attn_interface as version_3

_LATENT_SIZE = 512  # The original takes one tensor of this size, as k and v, for latent attention.
_TUNING = frozenset(
    (
        "config",
        "disable_scheduler_metadata",
        "gather_bwd_recompute_p",
        "gather_bwd_token_chunk",
        "scheduler_metadata",
        "seqlen_k_per_split",
    )
)
_TILING = frozenset(("tile_mn", "mma_pv_is_rs", "intra_wg_overlap", "_arch"))
# What to use in place of each argument that is written for the original's own kernels.
_REPLACED_BY = {
    "score_mod": "rapt.attention(..., score_mod=) takes a function in FlexAttention's form",
    "mask_mod": "rapt.create_block_mask takes a function in FlexAttention's form",
    "block_sparse_tensors": "rapt.BlockMask.from_kv_blocks takes lists of blocks",
    "gather_kv_indices": "rapt.attention(..., key_indices=) takes lists of keys",
    "seqused": "leave it out to merge every row",
    "virtual_batch_idx": "leave it out to merge every row",
}


class TensorwiseScales(NamedTuple):
    """What fp8 inputs are multiplied by: float32 (B, Hk) tensors."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def _refuse(tuning: dict[str, Any], **unsupported: Any) -> None:
    for name in tuning:
        if name not in _TUNING:
            raise TypeError(f"{name} is not an argument of FlashAttention 4's functions")
    for name, value in unsupported.items():
        if value is not None:
            raise NotImplementedError(f"{name} is not supported here: {_REPLACED_BY[name]}")


def _needs_gradient(*inputs: Tensor | None) -> bool:
    return any(x is not None and x.requires_grad for x in inputs)


def _queries_and_keys(
    q: Tensor | None, k: Tensor | None, v: Tensor, qv: Tensor | None
) -> tuple[Tensor, Tensor, bool]:
    """The two factors of the scores, and whether this is latent attention."""
    if k is v and v.shape[-1] == _LATENT_SIZE:
        q, k, qv = None, None, q if qv is None else qv
    if q is not None and k is not None:
        return (q, k, False) if qv is None else (*_flash.with_qv(q, qv, k, v), True)
    if qv is None or q is not None or k is not None:
        raise ValueError("q and k must both be tensors, or both be None beside a qv")
    return qv, v, True


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float | None = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bwd: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    return_lse: bool = False,
    *,
    scales: TensorwiseScales | None = None,
    **tuning: Any,
) -> tuple[Tensor, Tensor | None]:
    """Each side is packed as (T, H, D) if it has offsets, and is otherwise (B, S, H, D)."""
    _refuse(
        tuning,
        score_mod=score_mod,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        gather_kv_indices=gather_kv_indices,
    )
    if scales is not None and not isinstance(scales, TensorwiseScales):
        raise TypeError(f"scales must be TensorwiseScales, but is of type {type(scales).__name__}")
    q, k, is_latent = _queries_and_keys(q, k, v, qv)
    options = _flash.options(softmax_scale, causal, window_size, softcap, deterministic)
    keys = _flash.Keys(k, v, seqused_k, cu_seqlens_k, page_table)
    options |= keys.keywords(q, cu_seqlens_q, seqused_q)
    options |= {"sinks": learnable_sink, "descale": scales and tuple(scales)}
    if not (return_lse or _needs_gradient(q, k, v, learnable_sink)):
        return _flash.attention(q, k, v, **options), None
    out, lse = _flash.attention(q, k, v, return_lse=True, **options)
    return out, lse.mT.contiguous() if is_latent else lse


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float | None = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bwd: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    *,
    scales: TensorwiseScales | None = None,
    **tuning: Any,
) -> tuple[Tensor, Tensor | None]:
    """q is (B, Sq, H, D); k and v are (B, Sk, Hk, D)."""
    _refuse(tuning, block_sparse_tensors=block_sparse_tensors_bwd)
    return flash_attn_varlen_func(
        *(q, k, v, qv),
        gather_kv_indices=gather_kv_indices,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        learnable_sink=learnable_sink,
        softcap=softcap,
        deterministic=deterministic,
        score_mod=score_mod,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        return_lse=return_lse,
        scales=scales,
    )


def _flash_attn_fwd(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    *,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None, None, None, None]:
    """`flash_attn_varlen_func` with no gradient. The last three results serve its own backward."""
    inputs = (q, k, v, qv, others.get("learnable_sink"))
    with torch.no_grad():
        found, found_lse = flash_attn_varlen_func(
            *(q, k, v, qv, cu_seqlens_q, cu_seqlens_k),
            window_size=(window_size_left, window_size_right),
            return_lse=return_lse or lse is not None or _needs_gradient(*inputs),
            **{name: x for name, x in others.items() if name not in _TILING},
        )
        found_lse = None if found_lse is None else _flash.written("lse", lse, found_lse)
        return _flash.written("out", out, found), found_lse, None, None, None


@_flash.without_gradients
def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Version 3's function, which takes packed parts too. It merges every row."""
    _refuse({}, seqused=seqused, virtual_batch_idx=virtual_batch_idx)
    out, lse = version_3.flash_attn_combine(out_partial, lse_partial, out, out_dtype)
    return out, lse if return_lse else None
