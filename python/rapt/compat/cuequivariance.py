"""Stands in for cuEquivariance's `triangle_attention`."""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._call import autocast, check_tensors

__all__ = ["triangle_attention"]

_HIDDEN_SCORE = -1e9


def _with_five_axes(name: str, x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    check_tensors((x,), (name,))
    full = x[(None,) * (5 - x.dim())]
    if full.dim() != 5 or shape not in (None, full.shape):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must be {shape or 'of five axes'}"
        )
    return full


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Any:
    """Attention along the rows of a pair representation. Leading axes of size 1 may be left out.

    Args:
        q: (B, N, H, Sq, D).
        k: (B, N, H, Sk, D).
        v: Like k.
        bias: (B, 1, H, Sq, Sk).
        mask: (B, N, 1, 1, Sk), of any type. Where it is 0 the score becomes -1e9, so a row with no
            key averages the values.
        scale: By default 1 / sqrt(D).
        return_aux: Also return each row's LSE and its greatest score: float32 (B, N, H, Sq).
        kv_lengths: (B, N, 1, 1, 1), in place of `mask`: how many keys are in use. With none, all
            results are 0.
    """
    if mask is not None and kv_lengths is not None:
        raise ValueError("mask and kv_lengths are both given, but only one of them may be")
    q, k, v = _with_five_axes("q", q), _with_five_axes("k", k), _with_five_axes("v", v)
    (batch, rows, heads, queries, _), keys = q.shape, k.shape[3]
    bias = _with_five_axes("bias", bias, (batch, 1, heads, queries, keys))
    options: dict[str, Any] = {"bias": bias if bias.dtype == autocast(q).dtype else bias.float()}
    if mask is not None:
        kept = _with_five_axes("mask", mask, (batch, rows, 1, 1, keys)).flatten(0, 3).bool()
        options["score_mod"] = lambda x, b, h, i, j: torch.where(kept[b, j], x, _HIDDEN_SCORE)
    if kv_lengths is not None:
        lengths = _with_five_axes("kv_lengths", kv_lengths, (batch, rows, 1, 1, 1))[..., 0, 0, 0]
        options |= {"seqlens_k": lengths.clamp(max=keys), "q_offset": 0}
    if not return_aux:
        return rapt.attention(q, k, v, layout="bhsd", scale=scale, **options)
    out, *aux = rapt.attention(
        q, k, v, layout="bhsd", scale=scale, return_lse=True, return_max_scores=True, **options
    )
    if kv_lengths is not None:
        aux = [x.masked_fill(lengths[..., None, None] == 0, 0) for x in aux]
    return out, *aux
