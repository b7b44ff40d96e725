"""FlashAttention's ways of naming the keys of a call, in Rapt's terms.

Lengths and indices stay on the device throughout, so a call can be captured in a CUDA graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rapt


@dataclass
class Keys:
    """Keys and values, and where each sequence's lie in them."""

    k: Tensor
    v: Tensor
    lengths: Tensor | None = None
    offsets: Tensor | None = None
    page_table: Tensor | None = None

    def __post_init__(self) -> None:
        if self.page_table is not None and self.offsets is not None:
            self.lengths = self.offsets.diff() if self.lengths is None else self.lengths
            self.offsets = None

    def select(self, batch: int, index: Tensor | None) -> None:
        """Makes sequence b the one at `index[b]`, or at b, of a cache that may hold more."""
        table = self.page_table
        if index is None:
            if table is None and self.offsets is None and self.k.shape[0] > batch:
                self.k, self.v = self.k[:batch], self.v[:batch]
        elif table is None:
            self.page_table = index[:, None]  # Each row of the cache is one large page.
        else:
            inside = index.clamp(0, len(table) - 1)
            self.page_table = table[inside].where((inside == index)[:, None], -1)

    def skip(self, counts: Tensor) -> None:
        """Leaves out the first rows of each sequence, which its length counts."""
        if self.offsets is not None:
            lengths = self.offsets.diff() if self.lengths is None else self.lengths
            self.lengths = lengths - counts
            self.offsets = torch.cat([self.offsets[:-1] + counts, self.offsets[-1:]])
            return
        # What is left does not start on a page, so every row becomes a page of its own.
        size, table = self.k.shape[1], self.page_table
        if table is None:
            table = torch.arange(len(counts), device=counts.device)[:, None]
        capacity = size * table.shape[1]
        rows = torch.arange(capacity, device=counts.device) + counts[:, None]
        inside = rows.clamp(0, capacity - 1)
        slots = table.gather(1, inside // size).long() * size + inside % size
        self.page_table = slots.where(inside == rows, -1)
        self.lengths = (capacity if self.lengths is None else self.lengths) - counts
        self.k, self.v = (x.flatten(0, 1)[:, None] for x in (self.k, self.v))

    def keywords(self, q: Tensor, offsets: Tensor | None, used: Tensor | None) -> dict[str, Any]:
        """Those of `rapt.attention` that say which rows of these keys and of q count."""
        keywords = {
            "cu_seqlens_q": offsets,
            "seqlens_q": used,
            "cu_seqlens_k": self.offsets,
            "seqlens_k": self.lengths,
            "page_table": self.page_table,
        }
        # With Sq == Sk and only seqlens_k, Rapt suspects a padded batch whose seqlens_q was
        # forgotten, and raises unless q_offset states the alignment.
        all_queries = offsets is None and used is None
        if all_queries and self.lengths is not None and q.shape[1] == self.k.shape[1] > 1:
            keywords["q_offset"] = self.lengths - q.shape[1]
        return keywords


def lengths_of(cache_seqlens: int | Tensor | None, batch: int, like: Tensor) -> Tensor | None:
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    return like.new_full((batch,), cache_seqlens, dtype=torch.int32)


def _widened(table: Tensor | None) -> Tensor | None:
    """FlashAttention 3 takes fp8 rotary tables with fp8 inputs. bfloat16 holds them exactly."""
    if isinstance(table, Tensor) and table.dtype == torch.float8_e4m3fn:
        return table.bfloat16()
    return table


def append(
    keys: Keys,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    *,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """Adds any new k and v to `keys` by `rapt.append_kv`, and returns q, rotated if they are."""
    rotary = rotary_cos is not None or rotary_sin is not None
    if k is None or v is None:
        if rotary or k is not None or v is not None:
            raise ValueError(
                f"{'k' if k is None else 'v'} is None, but appending to the cache, and a rotary "
                "embedding, need both new keys and new values"
            )
        return q
    if keys.lengths is None:
        raise ValueError("cache_seqlens is None, but must say where the new k and v go")
    results = rapt.append_kv(
        *(keys.k, keys.v, k, v),
        seqlens_k=keys.lengths,
        page_table=keys.page_table,
        rotary_cos=_widened(rotary_cos),
        rotary_sin=_widened(rotary_sin),
        q=q if rotary else None,
        cu_seqlens_q=cu_seqlens_q if rotary else None,
        **keywords,
    )
    keys.lengths, q = results if rotary else (results, q)
    return q
