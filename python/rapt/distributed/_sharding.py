"""Which tokens a rank holds.

For P ranks a sequence is split into 2P equal chunks, and rank r holds chunk r and then the r-th
from the end (zigzag sharding). Under causal attention early queries see few keys and late ones
many, so each rank gets the same work. Both strategies use this one arrangement, so data cannot be
sharded for the wrong one.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rapt._call import check_tensors
from rapt.distributed._ranks import Ranks


def chunks(length: int, rank: int, count: int) -> tuple[range, range]:
    """The tokens of a sequence that one of `count` ranks holds."""
    size = length // (2 * count)
    start = rank * size
    return range(start, start + size), range(length - start - size, length - start)


def views(whole: Tensor, dim: int, rank: int, count: int) -> list[Tensor]:
    """The two parts of a rank's shard."""
    return [whole.narrow(dim, x.start, len(x)) for x in chunks(whole.shape[dim], rank, count)]


def join(shards: Tensor, dim: int) -> Tensor:
    """The whole, from a stack of every rank's shard. `dim` is an axis of one shard."""
    early, late = zip(*(x.tensor_split(2, dim) for x in shards), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


def check_length(what: str, length: int, count: int) -> None:
    if length < 0 or length % (2 * count) != 0:
        raise ValueError(
            f"{what} is {length}, but must be a multiple of {2 * count}, twice the number of "
            "ranks: pad the sequence"
        )


def check_documents(name: str, offsets: list[int], length: int) -> None:
    """Rows outside every document are refused, since a shard's own offsets would look like that."""
    if offsets[0] != 0 or offsets[-1] != length:
        raise ValueError(
            f"{name} runs from {offsets[0]} to {offsets[-1]}, but must run from 0 to {length}: it "
            "describes the whole sequence, not a shard, and any padding is one more document"
        )
    for before, after in pairwise(offsets):
        if after < before:
            raise ValueError(f"{name} falls from {before} to {after}, but must not fall")


def shard(x: Tensor, dim: int = 1, *, group: dist.ProcessGroup | None = None) -> Tensor:
    """This rank's tokens out of a whole sequence that lies along `dim`. It sends nothing."""
    check_tensors((x,), ("x",))
    ranks = Ranks(group)
    check_length(f"the length of x along dim {dim}", x.size(dim), ranks.count)
    return torch.cat(views(x, dim, ranks.rank, ranks.count), dim)


def unshard(x: Tensor, dim: int = 1, *, group: dist.ProcessGroup | None = None) -> Tensor:
    """The whole sequence, in order, on every rank. Every rank must call it with its shard.

    The gradient is that of the sum of all the ranks' losses.
    """
    check_tensors((x,), ("x",))
    ranks = Ranks(group)
    facts = {"the shape of x": tuple(x.shape), "the dtype of x": x.dtype, "dim": dim}
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    ranks.agree(facts | {"whether x needs a gradient": needs_gradient}, x.device)
    check_length(f"the whole length along dim {dim}", x.size(dim) * ranks.count, ranks.count)
    return _Unshard.apply(x, dim, ranks)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, ranks: Ranks) -> Tensor:
        ctx.dim, ctx.ranks = dim, ranks
        return join(ranks.gather(x), dim)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = ctx.ranks.sum(gradient.to(torch.promote_types(gradient.dtype, torch.float32)))
        return shard(total, ctx.dim, group=ctx.ranks.group).to(gradient.dtype), None, None


def positions(
    length: int,
    *,
    group: dist.ProcessGroup | None = None,
    cu_seqlens: Tensor | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Where this rank's tokens lie in a whole sequence of `length`, as int64. It sends nothing.

    With `cu_seqlens`, the offsets of packed documents, a position counts from the start of its
    document, as rotary embeddings need.
    """
    ranks = Ranks(group)
    check_length("length", length, ranks.count)
    held = chunks(length, ranks.rank, ranks.count)
    found = torch.cat([torch.arange(x.start, x.stop, device=device) for x in held])
    if cu_seqlens is None:
        return found
    check_tensors((cu_seqlens,), ("cu_seqlens",))
    if cu_seqlens.dim() != 1 or len(cu_seqlens) == 0 or cu_seqlens.is_floating_point():
        raise ValueError(
            f"cu_seqlens is {cu_seqlens.dtype} of shape {tuple(cu_seqlens.shape)}, but must hold "
            "n + 1 integer offsets on one axis"
        )
    check_documents("cu_seqlens", cu_seqlens.tolist(), length)
    starts = cu_seqlens.to(found)
    return found - starts[torch.searchsorted(starts, found, right=True) - 1]
