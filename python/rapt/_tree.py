"""`tree_mask`: the score function of `rapt::mod::tree_mask`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt._call import check_tensors


def tree_mask(tree: Tensor, cached: Tensor) -> Callable[..., Any]:
    """A `score_mod` that masks just the new tokens, as a tree of speculative tokens needs.

    It hides none of the older keys, and leaves new tokens from the nth on alone.

    Args:
        tree: Boolean (B, n, n), or (n, n) for every sequence: whether new token i sees new token j.
        cached: (B): the keys of each sequence that come before the new ones.
    """
    check_tensors((tree, cached), ("tree", "cached"))
    if tree.dtype != torch.bool:
        raise TypeError(f"tree has dtype {tree.dtype}, but must be bool")
    if cached.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cached has dtype {cached.dtype}, but must be int32 or int64")
    if cached.dim() != 1:
        raise ValueError(f"cached has shape {tuple(cached.shape)}, but must be (B)")
    batch, size = cached.shape[0], tree.shape[-1] if tree.dim() else 0
    if size == 0 or tree.shape not in ((size, size), (batch, size, size)):
        raise ValueError(
            f"tree has shape {tuple(tree.shape)}, but must be (n, n) or ({batch}, n, n)"
        )
    trees = tree.expand(batch, size, size)

    def hide(score: Any, b: Any, h: Any, query: Any, key: Any) -> Any:
        token = key - cached[b]
        masked = torch.where(trees[b, query, token], score, -math.inf)
        return torch.where((token >= 0) & (token < size) & (query < size), masked, score)

    return hide
