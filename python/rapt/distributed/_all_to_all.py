"""The all-to-all strategy: ranks exchange a split by tokens for a split by heads, and back.

In between, a rank has the whole sequence, so one ordinary call does the attention. The method is
that of DeepSpeed-Ulysses.

Tensors are (B, S, H, D) here, with B = 1 for packed documents.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rapt import _ops
from rapt._attention import flatten
from rapt.distributed._ranks import Ranks
from rapt.distributed._sharding import join, views


def _to_heads(ranks: Ranks, shards: Sequence[Tensor]) -> tuple[Tensor, ...]:
    stacks = [x.unflatten(2, (ranks.count, -1)).movedim(2, 0) for x in shards]
    return tuple(join(x, 1) for x in ranks.all_to_all(stacks))


def _to_tokens(ranks: Ranks, wholes: Sequence[Tensor]) -> tuple[Tensor, ...]:
    stacks = []
    for x in wholes:
        stacks.append(x.new_empty(ranks.count, len(x), x.shape[1] // ranks.count, *x.shape[2:]))
        for rank, shard in enumerate(stacks[-1]):
            torch.cat(views(x, 1, rank, ranks.count), 1, out=shard)
    return tuple(x.movedim(0, 2).flatten(2, 3).contiguous() for x in ranks.all_to_all(stacks))


class _Exchange(torch.autograd.Function):
    """Takes its tensors together, so that backward is the same on every rank whichever it used."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, to_heads: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks, ctx.to_heads = ranks, to_heads
        return (_to_heads if to_heads else _to_tokens)(ranks, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Exchange.apply(ctx.ranks, not ctx.to_heads, *gradients)


def attend(
    ranks: Ranks, inputs: Sequence[Tensor], options: dict[str, Any], per_head: Sequence[str]
) -> tuple[Tensor, ...]:
    """The output, followed by the terms of the LSE if it is asked for.

    `per_head` names the options that are tensors whose last axis is the query head.
    """
    (q, k, v), return_lse = inputs, options.get("return_lse", False)
    # A key head that query heads on several ranks read goes to each of them.
    copies = ranks.count // math.gcd(k.shape[2], ranks.count)
    k, v = (x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (k, v))
    q, k, v = _Exchange.apply(ranks, True, q, k, v)

    first_head = ranks.rank * q.shape[2]
    options = options | {"origin": (0, first_head, 0, 0)}
    for name in options.keys() & per_head:
        options[name] = options[name].narrow(-1, first_head, q.shape[2])
    packed = "cu_seqlens_q" in options
    if packed:
        q, k, v = (x.squeeze(0) for x in (q, k, v))
    results = _ops.forward(*flatten(q, k, v, **options), return_lse)
    wholes = (results[0], results[1].transpose(-2, -3)) if return_lse else results[:1]
    out, *lse = _Exchange.apply(ranks, False, *(x[None] if packed else x for x in wholes))
    return out, *(x.transpose(-2, -3) for x in lse)
