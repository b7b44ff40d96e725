"""`rapt.rotary`: the public function and its operations."""

from typing import Any

import torch
from torch import Tensor

from rapt import _composite, _core
from rapt._call import Flat
from rapt._operation import Operation, formula_gradients, needs_formula


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """The rotary embedding of each head, in one pass, as a contiguous tensor of the type of x.

    A pair of channels (a, b) becomes (a cos - b sin, b cos + a sin).

    Args:
        x: (..., S, H, D), or (T, H, D) if packed. float16, bfloat16 or float32, with any strides.
        cos, sin: (positions, R), of any one of those types. They turn a head's first 2R channels.
            Tables of (..., positions, R) give each sequence angles of its own.
        interleaved: Pair i is channels 2i and 2i + 1, in place of i and i + R.
        positions: int32 or int64, and broadcasts to (..., S): each token's row of the tables. By
            default token i has row i. One that is out of range raises `rapt.BadLengthsError`.
        norm_weight: (D). Each head is first RMS-normalised, and multiplied by this.
        eps: Of that norm; by default float32's. Given alone, it asks for a norm without a weight.
    """
    return _FORWARD.call((x, cos, sin, positions, norm_weight), (interleaved, eps))


_TENSORS = ("Tensor x", "Tensor cos", "Tensor sin", "Tensor? positions", "Tensor? norm_weight")
_OPTIONS = ("bool interleaved", "float? eps")


class _Forward(Operation):
    name = "rotary_forward"
    table = (*_TENSORS, *_OPTIONS)
    differentiable = ("x", "cos", "sin", "norm_weight")
    run = staticmethod(_core.rotary_forward)

    def run_transformed(self, tensors: Flat, options: Flat, **keywords: bool) -> Tensor:
        return _composite.rotary(*tensors, *options)

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Tensor) -> None:
        x, cos, sin, positions, weight = tensors
        is_linear = weight is None and options[1] is None
        keeps_x = not is_linear or cos.requires_grad or sin.requires_grad
        ctx.save_for_backward(x if keeps_x else None, cos, sin, positions, weight)

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        (x, cos, sin, positions, weight), (dy,) = ctx.saved_tensors, cotangents
        if not (needs[1] or needs[2] or needs_formula()):
            tensors = (dy if x is None else x, cos, sin, positions, weight, dy)
            dx, dweight = _BACKWARD.call(tensors, (*ctx.options, needs[3]))
            return dx if needs[0] else None, None, None, dweight if needs[3] else None

        def formula(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None) -> Tensor:
            return _composite.rotary(x, cos, sin, positions, weight, *ctx.options)

        if x is None:  # The result is linear in x, so any will do.
            x = torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device, requires_grad=True)
        return formula_gradients(formula, (x, cos, sin, weight), needs, dy)


class _Backward(Operation):
    """Without a norm, only the shape and type of x count."""

    name = "rotary_backward"
    table = (*_TENSORS, "Tensor dy", *_OPTIONS, "bool weight_gradient")
    results = "(Tensor, Tensor)"
    run = staticmethod(_core.rotary_backward)

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        x, weight = tensors[0], tensors[4]
        return x.new_empty(x.shape), weight.new_empty(weight.shape) if options[2] else x.new_empty(
            0
        )


_FORWARD, _BACKWARD = _Forward(), _Backward()
