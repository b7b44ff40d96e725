"""Joining the results of attention over separate blocks of keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rapt import _core, _lse, _residual
from rapt._call import Flat, check_tensors
from rapt._operation import Operation, is_direct, is_eager, needs_formula
from rapt._private import is_transformed


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, layout: str = "bshd"
) -> tuple[Tensor, Tensor]:
    """Joins the (output, lse) of the same queries over disjoint sets of keys. Differentiable.

    Each of `lses` is the tensor that `attention` or `merge` returned, or its `lse_terms`. Any other
    tensor, such as a copy, has only the digits of a float32. Where those cannot give the weights of
    a row's parts, which takes LSEs of 2^17 or more in size, the row's output is NaN.
    Each of `outs` is likewise the tensor that was returned, or its `unrounded`. Any other counts as
    exact.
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
    if (rank := outs[0].dim()) < 3:
        raise ValueError(f"outs[0] must have at least 3 axes, but has shape {tuple(outs[0].shape)}")
    heads_first = layout == "bhsd" and rank > 3  # Packed queries are always (T, H, D).
    lses = [_lse.most_exact(lse) for lse in lses]
    residuals = [_residual.carried(out) for out in outs]
    given = [x for x in residuals if x is not None]
    if (
        rank > 5
        or is_transformed()
        or any(x.dtype == torch.float64 for x in outs)
        or any(x.dtype != torch.float32 for x in lses)
        or not all(map(_residual.is_bytes, given))
    ):
        exact, terms = _composite(outs, lses, residuals, heads_first)
        out, residual = exact.to(outs[0].dtype), exact.detach().float()
    else:
        held = [given[0].new_empty(0) if x is None else x for x in residuals] if given else []
        out, terms, residual = _FORWARD.call((*outs, *lses, *held), (heads_first, len(given) > 0))
    return _residual.carrying(out, residual) if given else out, _lse.rounded(terms)


def merge_into(out: Tensor, terms: Tensor, other: Tensor, other_terms: Tensor) -> None:
    """Merges `other` into `out` and `terms`, in place. The layout is bshd. Not differentiable."""
    tensors = (out, other, terms, other_terms)
    if is_direct(tensors):
        _core.merge_into_first(tensors)
    else:
        for target, result in zip(
            (out, terms), _FORWARD.call(tensors, (False, False)), strict=False
        ):
            target.copy_(result)


def _composite(
    outs: Sequence[Tensor],
    lses: Sequence[Tensor],
    residuals: Sequence[Tensor | None],
    heads_first: bool,
) -> Flat:
    """src/rules/merge.hpp for what the kernels do not cover, such as float64 and torch.func.

    The output is not rounded.
    """
    outs = [_residual.restored(*each) for each in zip(outs, residuals, strict=True)]
    rows = outs[0].shape[:-1] if heads_first else outs[0].transpose(-2, -3).shape[:-1]
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if out.shape != outs[0].shape or lse.shape not in (rows, (*rows, _lse.TERMS)):
            raise ValueError(
                f"outs[{i}] and lses[{i}] must have shapes {tuple(outs[0].shape)} and "
                f"{tuple(rows)}, but have {tuple(out.shape)} and {tuple(lse.shape)}"
            )
    stack = [x if x.dim() > len(rows) else _lse.with_other_terms(x, torch.nan) for x in lses]
    first, to_maximum, log_sum = torch.stack(stack).double().unbind(-1)
    known = log_sum.isfinite()
    maxima = first + to_maximum.detach().where(known, 0)  # In float64 this sum is exact.
    top = maxima.detach().amax(0)
    empty = top.isneginf()
    logits = (maxima - top + log_sum.detach().where(known, 0)).masked_fill(empty, 0)
    # `MergeRow::check_rounding`. Only an LSE near the largest can count, so all share its error.
    counts = logits > -17 - top.abs() * 2**-23
    unknown = (counts & ~known & first.isfinite() & (first.abs() >= 2**17)).any(0)
    ambiguous = unknown & (counts.sum(0) > 1)
    weights = logits.softmax(0).masked_fill(empty, 0).masked_fill(ambiguous, torch.nan)
    weights = (weights if heads_first else weights.mT).to(lses[0].dtype)
    merged: Any = sum(x * weight[..., None] for x, weight in zip(outs, weights, strict=True))
    log_sum = logits.logsumexp(0).masked_fill(empty, 0)
    lse = (top + log_sum).to(lses[0].dtype)
    others = (top - lse).masked_fill(empty, 0), log_sum.masked_fill(unknown, torch.nan)
    terms = torch.stack([lse, *(x.detach().to(lse.dtype) for x in others)])
    return merged, terms.movedim(0, -1)


class _Forward(Operation):
    """It gives the output, the LSE's terms and the residual.

    Its tensors are the outputs, the LSEs, and perhaps the residuals, of which some may be empty.
    """

    name = "merge_forward"
    table = ("Tensor[] partials", "bool heads_first", "bool has_residuals")
    results = "(Tensor, Tensor, Tensor)"
    differentiable = ("partials",)

    def run(self, tensors: Flat, options: Flat) -> Flat:
        return _core.merge_forward(tensors, options[0], options[1], False)

    def run_operator(self, tensors: Flat, options: Flat) -> Flat:
        out, terms, residual = self.run(tensors, options)
        return out, terms, out.new_empty(0, dtype=torch.uint8) if residual is None else residual

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        out = tensors[0]
        _, rows, _ = _core.result_shapes(out, out, options[0], True)
        size = _core.residual_bytes(out) if options[1] and out.dtype in _residual.TYPES else 0
        residual = out.new_empty(size, dtype=torch.uint8)
        return out.new_empty(out.shape), _lse.empty_terms(rows, out.device), residual

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Flat) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        saved, (dout, dlse, _) = ctx.saved_tensors, cotangents
        heads_first, has_residuals = ctx.options
        count = len(saved) // (2 + has_residuals)
        dout = torch.zeros_like(saved[0]) if dout is None else dout
        given = (dout,) if dlse is None else (dout, dlse)
        of_residuals = (None,) * (count * has_residuals)
        # Batched gradients come as tensors that no operator on a list of tensors can take.
        if not needs_formula() and (is_compiling() or is_eager(given)):
            return *_BACKWARD.call((*saved, *given), ctx.options), *of_residuals

        residuals = [x if x.numel() else None for x in saved[2 * count :]] or [None] * count

        def formula(*x: Tensor) -> Flat:
            out, terms = _composite(x[:count], x[count:], residuals, heads_first)
            return (out.to(x[0].dtype), terms)[: len(given)]

        return *torch.func.vjp(formula, *saved[: 2 * count])[1](given), *of_residuals


class _Backward(Operation):
    """Its tensors are those of forward, then `dout` and perhaps `dlse`."""

    name = "merge_backward"
    table = ("Tensor[] tensors", "bool heads_first", "bool has_residuals")
    results = "Tensor[]"

    def run(self, tensors: Flat, options: Flat) -> list[Tensor]:
        return _core.merge_backward(tensors, *options)

    def fake(self, tensors: Flat, options: Flat) -> list[Tensor]:
        count = (len(tensors) - 1) // (2 + options[1])
        return [x.new_empty(x.shape) for x in tensors[: 2 * count]]


_FORWARD, _BACKWARD = _Forward(), _Backward()
