"""FlashMLA's functions, on Rapt. As in the original, they have no gradient.

The values are the first channels of the keys. A sink scales the output and is left out of the LSE.
A row with no key gives 0 and an LSE of +inf. Nothing here waits for the device.
"""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._call import check_tensors
from rapt.compat import _flash
from rapt.compat.flash_mla._fp8 import read_tokens


class FlashMLASchedMeta:
    """The original keeps its schedule here. Rapt needs none, so one serves any calls."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def _require(name: str, x: Any, *shape: int | str) -> None:
    """A string stands for an axis of any size."""
    check_tensors((x,), (name,))
    fits = (isinstance(y, str) or y == size for y, size in zip(shape, x.shape, strict=False))
    if x.dim() != len(shape) or not all(fits):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must be ({wanted})")


def _values(name: str, size: int, keys: Tensor) -> Tensor:
    if not isinstance(size, int) or not 0 < size <= keys.shape[-1]:
        raise ValueError(f"{name} is {size!r}, but must be from 1 to the keys' {keys.shape[-1]}")
    return keys[..., :size]


def _in_use(names: tuple[str, str], indices: Tensor, lengths: Tensor | None, slots: int) -> Tensor:
    """Which entries name one of the slots, and come before their list's length."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{names[0]} is {indices.dtype}, but must be int32 or int64")
    used = (indices >= 0) & (indices < slots)
    if lengths is None:
        return used
    _require(names[1], lengths, len(indices))
    return used & (torch.arange(indices.shape[2], device=indices.device) < lengths[:, None, None])


def _finish(out: Tensor, lse: Tensor, sink: Tensor | None) -> Tensor:
    """Scales `out` by the sink, and gives FlashMLA's LSE. Both have the heads after the queries."""
    empty = lse.isneginf()
    if sink is not None:
        _require("attn_sink", sink, out.shape[-2])
        out.mul_((lse - sink).sigmoid_().masked_fill_(empty, 0)[..., None])
    return lse.masked_fill(empty, torch.inf)


def _attend_to_slots(
    names: tuple[str, str, str],
    q: Tensor,
    pool: tuple[Any, Any, Tensor | None],
    is_fp8: bool,
    head_dim_v: int,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """All queries are one sequence, whose keys are the slots of the pool."""
    cache, indices, lengths = pool
    _require(names[0], cache, "pages", "page size", 1, "bytes" if is_fp8 else q.shape[3])
    _require(names[1], indices, *q.shape[:2], "n")
    slots = cache.shape[0] * cache.shape[1]
    used = _in_use(names[1:], indices, lengths, slots)
    paging: dict[str, Any] = {}
    if is_fp8:
        rows = indices.where(used, 0).flatten()  # An empty pool has no slot 0.
        keys = read_tokens(names[0], cache, rows if slots else rows[:0], q)[None, :, None]
        indices = torch.arange(used.numel(), dtype=torch.int32, device=q.device).view(used.shape)
    elif cache.stride(0) == cache.shape[1] * cache.stride(1):
        keys = cache.flatten(0, 1)[None]
    else:  # There are gaps between the pages.
        keys, table = cache, torch.arange(len(cache), dtype=torch.int32, device=q.device)[None]
        paging = {"page_table": table, "seqlens_k": table.new_full((1,), slots), "q_offset": 0}
    out, lse = rapt.attention(
        *(q.flatten(0, 1)[None], keys, _values("head_dim_v", head_dim_v, keys)),
        key_indices=indices.where(used, -1).flatten(0, 1)[None, :, None],
        scale=scale,
        return_lse=True,
        **paging,
    )
    return out, lse


@_flash.without_gradients
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives the (B, Sq, H, head_dim_v) output and the (B, H, Sq) LSE.

    Args:
        q: (B, Sq, H, D).
        k_cache: (pages, page size, Hk, D), or bytes in place of D if `is_fp8_kvcache`.
        block_table: (B, pages). Not needed with `indices`.
        cache_seqlens: (B). Not needed with `indices`.
        head_dim_v: How many of a key's channels are its value.
        tile_scheduler_metadata: Not needed.
        num_splits: Not needed.
        softmax_scale: By default 1 / sqrt(D).
        causal: The last query sits at the last key. Not with `indices`.
        is_fp8_kvcache: Both caches are in FlashMLA's fp8 layout. Only with `indices`.
        indices: (B, Sq, n) slots: page * page size + row. One that does not exist is skipped.
        attn_sink: (H).
        extra_k_cache: A second cache, in the same softmax.
        extra_indices_in_kvcache: Its slots.
        topk_length: (B): how many of each list's first entries count.
        extra_topk_length: The same for the second cache.
    """
    _require("q", q, "B", "Sq", "H", "D")
    pools = {("k_cache", "indices", "topk_length"): (k_cache, indices, topk_length)}
    extra: Any = (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    if any(x is not None for x in extra):
        pools["extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"] = extra

    if indices is not None:
        if causal:
            raise ValueError("causal is True, but indices name slots, which have no positions")
        options = (bool(is_fp8_kvcache), head_dim_v, softmax_scale)
        parts = [_attend_to_slots(names, q, pool, *options) for names, pool in pools.items()]
        out, lse = parts[0] if len(parts) == 1 else rapt.merge(*zip(*parts, strict=True))
        out, lse = (x[0].unflatten(0, q.shape[:2]) for x in (out, lse.mT))
        return out, _finish(out, lse, attn_sink).mT.contiguous()

    for names, pool in pools.items():
        for name, x in zip(names, pool, strict=True):
            if x is not None and name != "k_cache":
                raise ValueError(f"{name} is given, but it needs indices")
    if is_fp8_kvcache:
        raise NotImplementedError("is_fp8_kvcache is True, but such a cache needs indices")
    _require("k_cache", k_cache, "pages", "page size", "Hk", q.shape[3])
    _require("block_table", block_table, len(q), "pages")
    _require("cache_seqlens", cache_seqlens, len(q))
    values = _values("head_dim_v", head_dim_v, k_cache)
    keys = _flash.Keys(k_cache, values, cache_seqlens, page_table=block_table)
    keywords = keys.keywords(q, None, None)
    keywords |= {"scale": softmax_scale, "causal": bool(causal)}
    out, lse = rapt.attention(q, k_cache, values, return_lse=True, **keywords)
    return out, _finish(out, lse.mT, attn_sink).mT.contiguous()


@_flash.without_gradients
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the (T, H, d_v) output, and each row's greatest score and LSE: float32 (T, H).

    Args:
        q: (T, H, D).
        kv: (Tk, Hk, D).
        indices: (T, Hk, n). An entry below 0 or past the last key is skipped.
        sm_scale: The factor on q.k.
        d_v: How many of a key's channels are its value.
        attn_sink: (H).
        topk_length: (T): how many of each list's first entries count.
    """
    _require("q", q, "T", "H", "D")
    _require("kv", kv, "Tk", "Hk", q.shape[2])
    _require("indices", indices, len(q), kv.shape[1], "n")
    used = _in_use(("indices", "topk_length"), indices, topk_length, len(kv))
    out, lse, most = rapt.attention(
        *(q[None], kv[None], _values("d_v", d_v, kv[None])),
        key_indices=indices.where(used, -1)[None],
        scale=sm_scale,
        return_lse=True,
        return_max_scores=True,
    )
    return out[0], most[0].mT.contiguous(), _finish(out[0], lse[0].mT, attn_sink).contiguous()
