"""FlashAttention's rotary kernel, on `rapt.rotary`."""

import operator

import torch
from torch import Tensor

import rapt
from rapt._call import check_tensors


def _positions(x: Tensor, offsets: Tensor | None, cu_seqlens: Tensor | None) -> Tensor | None:
    """Each token's row of the tables, or None if that is its index."""
    batch = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    if offsets is not None and offsets.shape != (batch,):
        raise ValueError(f"seqlen_offsets has shape {tuple(offsets.shape)}, but must be ({batch},)")
    if cu_seqlens is None:
        return (
            None
            if offsets is None
            else offsets[:, None] + torch.arange(x.shape[1], device=x.device)
        )
    tokens = torch.arange(len(x), dtype=cu_seqlens.dtype, device=x.device)
    sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    origins = cu_seqlens[:-1] if offsets is None else cu_seqlens[:-1] - offsets
    return (tokens - origins[sequences]).where(tokens < cu_seqlens[-1], 0)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """x is (B, S, H, D), or (T, H, D) with `cu_seqlens`, and the tables are (positions, R).

    Each sequence starts at its `seqlen_offsets`. `conjugate` turns the other way. Autograd is not
    told of a write in place: this function is for use inside an `autograd.Function`.
    """
    check_tensors((x, cos, sin, cu_seqlens), ("x", "cos", "sin", "cu_seqlens"))
    if x.dim() != (4 if cu_seqlens is None else 3):
        needed = "(B, S, H, D) without" if cu_seqlens is None else "(T, H, D) with"
        raise ValueError(f"x has shape {tuple(x.shape)}, but must be {needed} cu_seqlens")
    if isinstance(seqlen_offsets, Tensor):
        positions = _positions(x, seqlen_offsets, cu_seqlens)
    elif operator.index(seqlen_offsets) < 0:
        raise ValueError(f"seqlen_offsets is {seqlen_offsets}, but must not be negative")
    else:
        positions = _positions(x, None, cu_seqlens)
        cos, sin = cos[seqlen_offsets:], sin[seqlen_offsets:]
    sin = -sin if conjugate else sin
    if not inplace:
        return rapt.rotary(x, cos, sin, interleaved=bool(interleaved), positions=positions)
    with torch.no_grad():
        y = rapt.rotary(x, cos, sin, interleaved=bool(interleaved), positions=positions)
        # Counting the write would make backward refuse the other slices of x's tensor too.
        (x if torch.compiler.is_compiling() else x.data).copy_(y)
    return x
