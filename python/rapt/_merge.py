"""Joining the results of attention over separate blocks of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rapt import _lse
from rapt._call import check_tensors


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, layout: str = "bshd"
) -> tuple[Tensor, Tensor]:
    """Joins the (output, lse) of the same queries over disjoint sets of keys. Differentiable.

    Each of `lses` is the tensor that `attention` or `merge` returned, or its `lse_terms`. Any other
    tensor, such as a copy, has only the digits of a float32. Where those cannot give the weights of
    a row's parts, which takes LSEs of 2^17 or more in size, the row's output is NaN.
    """
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout must be 'bshd' or 'bhsd', but is {layout!r}")
    if len(outs) == 0 or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses must hold the same number of results, at least one, "
            f"but hold {len(outs)} and {len(lses)}"
        )
    for i in range(len(outs)):
        check_tensors((outs[i], lses[i]), (f"outs[{i}]", f"lses[{i}]"))
    shape = outs[0].shape
    if len(shape) < 3:
        raise ValueError(f"outs[0] must have at least 3 axes, but has shape {tuple(shape)}")
    heads_first = layout == "bhsd" and len(shape) > 3  # Packed queries are always (T, H, D).
    lse_shape = shape[:-1] if heads_first else (*shape[:-3], shape[-2], shape[-3])
    parts = []
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        is_terms = lse.shape == (*lse_shape, _lse.TERMS)
        if out.shape != shape or not (is_terms or lse.shape == lse_shape):
            raise ValueError(
                f"outs[{i}] and lses[{i}] must have shapes {tuple(shape)} and {tuple(lse_shape)} "
                f"in layout {layout!r}, but have {tuple(out.shape)} and {tuple(lse.shape)}"
            )
        terms = lse if is_terms else _lse.carried_terms(lse)
        parts.append(_lse.with_other_terms(lse, torch.nan) if terms is None else terms)

    weights, terms = _lse.combine(torch.stack(parts))
    if not heads_first:
        weights = weights.transpose(-1, -2)
    merged = outs[0] * weights[0, ..., None]
    for i in range(1, len(outs)):
        merged = merged.addcmul(outs[i], weights[i, ..., None])
    return merged.to(outs[0].dtype), _lse.rounded(terms)
