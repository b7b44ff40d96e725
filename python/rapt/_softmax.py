"""Softmax: the public function, its operators and its derivatives.

As for attention, plain eager calls go round the dispatcher. Function transforms and second
derivatives, which the fused kernels do not cover, go through the formula in `rapt.reference`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rapt import _core, _ops, reference
from rapt._call import Flat, check_tensors
from rapt._dispatch import direct_route, is_direct, is_transformed, needs_formula


def softmax(
    x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0, causal: bool = False
) -> Tensor:
    """softmax(scale * x) over the last axis, in one pass, in the type of x.

    Hidden columns give 0, and so does a whole row that has none visible.

    Args:
        x: float16, bfloat16 or float32, with any strides.
        mask: Boolean, and broadcasts to x. True marks the columns that count.
        scale: Any finite number.
        causal: x is (..., Sq, Sk), and row i sees columns 0 to i + Sk - Sq.
    """
    recorded = direct_route((x, mask))
    if recorded is not None:
        return (_Softmax.apply if recorded else _core.softmax_forward)(x, mask, scale, causal)
    check_tensors((x, mask), ("x", "mask"), required=1)
    if not is_compiling() and is_transformed():
        return reference.softmax(x.float(), mask, scale=scale, causal=causal).to(x.dtype)
    return _softmax_forward(x, mask, scale, causal)


def softmax_backward(y: Tensor, dy: Tensor, scale: float, causal: bool) -> Tensor:
    run = _core.softmax_backward if is_direct((y, dy)) else _softmax_backward
    return run(y, dy, scale, causal)


def _remember_softmax(ctx: Any, inputs: Flat, output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.scale, ctx.causal = inputs[2:]


def _differentiate_softmax(ctx: Any, dy: Tensor) -> Flat:
    (y,) = ctx.saved_tensors
    if needs_formula():
        weighted = y.float() * dy.masked_fill(y == 0, 0)
        dx = (ctx.scale * (weighted - y * weighted.sum(-1, keepdim=True))).to(y.dtype)
    else:
        dx = softmax_backward(y, dy, ctx.scale, ctx.causal)
    return dx, None, None, None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y = _core.softmax_forward(*inputs)
        _remember_softmax(ctx, inputs, y)
        return y

    backward = staticmethod(_differentiate_softmax)


def _fake_like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


_softmax_forward = _ops.define(
    "softmax_forward",
    "(Tensor x, Tensor? mask, float scale, bool causal) -> Tensor",
    _core.softmax_forward,
    _fake_like_first,
)
_softmax_backward = _ops.define(
    "softmax_backward",
    "(Tensor y, Tensor dy, float scale, bool causal) -> Tensor",
    _core.softmax_backward,
    _fake_like_first,
)
torch.library.register_autograd(
    _softmax_forward, _differentiate_softmax, setup_context=_remember_softmax, lib=_ops.library
)
