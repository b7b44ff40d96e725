"""Softmax: the public function and its operations."""

from typing import Any

from torch import Tensor

from rapt import _composite, _core
from rapt._call import Flat
from rapt._dtensor import by_rows
from rapt._operation import Operation, needs_formula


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
    return _SOFTMAX.call((x, mask), (scale, causal))


class _SoftmaxForward(Operation):
    name = "softmax_forward"
    table = ("Tensor x", "Tensor? mask", "float scale", "bool causal")
    differentiable = ("x",)
    run = staticmethod(_core.softmax_forward)

    def run_transformed(self, tensors: Flat, options: Flat, **keywords: bool) -> Tensor:
        return _composite.softmax(*tensors, *options)

    def run_sharded(self, tensors: Flat, options: Flat, **keywords: bool) -> Tensor:
        def run(local: Flat) -> Flat:
            return (self.call(local, options),)

        return by_rows(run, self.tensor_names, tensors, row_axes=2 if options[1] else 1)[0]

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Tensor) -> None:
        ctx.save_for_backward(results)

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        (y,), (dy,), (scale, _) = ctx.saved_tensors, cotangents, ctx.options
        if not needs_formula():
            return (SOFTMAX_BACKWARD.call((y, dy), ctx.options),)
        weighted = y.float() * dy.masked_fill(y == 0, 0)
        return ((scale * (weighted - y * weighted.sum(-1, keepdim=True))).to(y.dtype),)


class _SoftmaxBackward(Operation):
    name = "softmax_backward"
    table = ("Tensor y", "Tensor dy", "float scale", "bool causal")
    run = staticmethod(_core.softmax_backward)


_SOFTMAX, SOFTMAX_BACKWARD = _SoftmaxForward(), _SoftmaxBackward()
