"""Stands in for the `flash_attn_interface` module: FlashAttention 3.

Arguments that only tune its kernels (num_splits, pack_gqa, sm_margin, scheduler_metadata) are
accepted and not needed, and only `attention_chunk` uses the maximum lengths. With
`return_attn_probs` a function gives (out, lse).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.compat import _flash


def _batch(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    return q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1


def _descale(k: Tensor, *descale: Tensor | None) -> dict[str, Any]:
    """As in the original, scales are ignored without fp8."""
    return {"descale": descale} if k.dtype == torch.float8_e4m3fn else {}


def _chunk_mask(
    q: Tensor, k: Tensor, options: dict[str, Any], chunk: int, longest: Sequence[int | None]
) -> Tensor:
    """The mask under which a query sees the keys in its own run of `chunk` positions."""

    def extents(name: str, rows: int, stated: int | None) -> tuple[int, Any]:
        """The rows that the mask needs on one side, and those that each sequence uses."""
        offsets, used = options.get(f"cu_seqlens_{name}"), options.get(f"seqlens_{name}")
        if offsets is None:
            return rows, rows if used is None else used
        return stated or rows, offsets.diff() if used is None else used

    pages = 1 if options.get("page_table") is None else options["page_table"].shape[1]
    rows, used_q = extents("q", q.shape[-3], longest[0])
    columns, used_k = extents("k", pages * k.shape[-3], longest[1])
    offset = used_k - used_q
    offset = offset.view(-1, 1, 1, 1) if isinstance(offset, Tensor) else offset
    positions = torch.arange(rows, device=q.device).view(1, 1, -1, 1) + offset
    return positions // chunk == torch.arange(columns, device=q.device) // chunk


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    attention_chunk: int,
    longest: Sequence[int | None],
    **options: Any,
) -> Any:
    if attention_chunk > 0:
        options["mask"] = _chunk_mask(q, k, options, attention_chunk, longest)
    if qv is not None:
        q, k = _flash.with_qv(q, qv, k, v)
    return _flash.attention(q, k, v, **options)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is (B, Sq, H, D); k and v are (B, Sk, Hk, D)."""
    options = _flash.options(softmax_scale, causal, window_size, softcap, deterministic)
    options |= _descale(k, q_descale, k_descale, v_descale)
    return _attend(
        q, k, v, qv, attention_chunk, (None, None), return_lse=return_attn_probs, **options
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is (T, H, D); k and v are (Tk, Hk, D)."""
    options = _flash.options(softmax_scale, causal, window_size, softcap, deterministic)
    options |= _descale(k, q_descale, k_descale, v_descale)
    options |= _flash.Keys(k, v, seqused_k, cu_seqlens_k).keywords(q, cu_seqlens_q, seqused_q)
    longest = (max_seqlen_q, max_seqlen_k)
    return _attend(q, k, v, qv, attention_chunk, longest, return_lse=return_attn_probs, **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (B, S, 3, H, D), or (B, S, H + 2 Hk, D) with `num_heads_q` = H."""
    q, k, v = _flash.unpack_qkv(qkv, num_heads_q)
    descales = (q_descale, k_descale, v_descale)
    return flash_attn_func(
        *(q, k, v, softmax_scale, causal, None, *descales, window_size, attention_chunk, softcap),
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any new k and v into the caches at `cache_seqlens`, and attends. It has no gradient.

    The caches are (B, capacity, Hk, D), or (pool, page size, Hk, D) with `page_table`. With
    `return_softmax_lse` it gives what `_flash_attn_forward` does.
    """
    return _flash_attn_forward(
        *(q, k_cache, v_cache, k, v, qv),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        seqused_k=_flash.lengths_of(cache_seqlens, _batch(q, cu_seqlens_q), q),
        max_seqlen_q=max_seqlen_q,
        page_table=page_table,
        kv_batch_idx=cache_batch_idx,
        leftpad_k=cache_leftpad,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        seqlens_rotary=rotary_seqlens,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size_left=window_size[0],
        window_size_right=window_size[1],
        attention_chunk=attention_chunk,
        softcap=softcap,
        rotary_interleaved=rotary_interleaved,
        return_lse=return_softmax_lse,
    )


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *tuning: Any,
    **named_tuning: Any,
) -> Tensor:
    """A placeholder for `scheduler_metadata`: Rapt schedules each call by itself, on the device."""
    return cache_seqlens.new_zeros(1, dtype=torch.int32)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges (splits, B, S, H, D) outputs by their (splits, B, S, H) LSEs."""
    merged, lse = rapt.merge(out_partial.unbind(), lse_partial.mT.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


@_flash.without_gradients
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    return_lse: bool = True,
) -> Any:
    """The output, the LSE and two empty tensors. It serves every kind of batch and cache.

    `return_lse=False`, which the original lacks, gives the output alone.
    """
    options = _flash.options(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options |= _descale(k, q_descale, k_descale, v_descale)
    keys = _flash.Keys(k, v, seqused_k, cu_seqlens_k, page_table)
    keys.select(_batch(q, cu_seqlens_q), kv_batch_idx)
    q = _flash.append(
        *(keys, q, k_new, v_new),
        queries_advance=_flash.is_local(options) or attention_chunk > 0,
        descale=options.get("descale"),
        cu_seqlens=cu_seqlens_k_new,
        cu_seqlens_q=cu_seqlens_q,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=bool(rotary_interleaved),
        rotary_positions=None if rotary_cos is None else seqlens_rotary,
    )
    if leftpad_k is not None:
        keys.skip(leftpad_k)
    options |= keys.keywords(q, cu_seqlens_q, seqused_q)
    longest = (max_seqlen_q, max_seqlen_k)
    found = _attend(
        q, keys.k, keys.v, qv, attention_chunk, longest, return_lse=return_lse, **options
    )
    out, lse = found if return_lse else (found, None)
    out = out if out_ is None else out_.copy_(out)
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # Spelled as in the original.
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> None:
    """Writes dq, dk and dv. `out` and `softmax_lse` may be merged over several blocks of keys."""
    window_size = (window_size_left, window_size_right)
    options = _flash.options(softmax_scale, is_causal, window_size, softcap, deterministic)
    options |= _flash.Keys(k, v, sequed_k, cu_seqlens_k).keywords(q, cu_seqlens_q, sequed_q)
    _flash.backward_into((dq, dk, dv), dout, q, k, v, out, softmax_lse, **options)
