"""Softmax, layer norm and RMS norm: the public functions and their operations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rapt import _composite, _core
from rapt._call import Flat, check_tensors
from rapt._operation import Operation, is_direct, needs_formula

_STATISTICS_BYTES = 8  # For each row: its mean and inverse deviation, in float32.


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


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`. The parameters may have a float type of their own."""
    return _norm(input, normalized_shape, weight, bias, True, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`. By default `eps` is that of float32, as it is there."""
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm(input, normalized_shape, weight, None, False, eps)


def _norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    centred: bool,
    eps: float,
) -> Tensor:
    if not (
        isinstance(x, Tensor)
        and (weight is None or isinstance(weight, Tensor))
        and (bias is None or isinstance(bias, Tensor))
    ):
        check_tensors((x, weight, bias), ("input", "weight", "bias"), required=1)
    shape = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"normalized_shape is {shape}, but must be the last one or more axes of input, "
            f"whose shape is {tuple(x.shape)}"
        )
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(parameter.shape)}, but must be normalized_shape, {shape}"
            )
    if len(shape) > 1:
        weight, bias = (t if t is None else t.flatten() for t in (weight, bias))
        flat = _norm(x.flatten(-len(shape)), math.prod(shape), weight, bias, centred, eps)
        return flat.view(x.shape)
    return _NORM.call((x, weight, bias), (centred, eps))[0]


def norm_with_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, centred: bool, eps: float
) -> Flat:
    """The output, and the bytes that `norm_backward` needs, for callers outside autograd."""
    run = _NORM.run_operator if is_direct((x, weight, bias)) else _NORM.call_operator
    return run((x, weight, bias), (centred, eps))


def norm_backward(tensors: Flat, centred: bool, from_output: bool, needs: Sequence[bool]) -> Flat:
    """(dx, dweight, dbias), the last two if `needs` asks for them.

    `tensors` are (x, weight, bias, statistics, dy), or with `from_output`, y in place of x.
    """
    dx, dweight, dbias = _NORM_BACKWARD.call(tensors, (centred, from_output, *needs))
    return dx, dweight if needs[0] else None, dbias if needs[1] else None


class _NormForward(Operation):
    """Its results are the output and, where backward may follow, the statistics of each row."""

    name = "norm_forward"
    table = ("Tensor x", "Tensor? weight", "Tensor? bias", "bool centred", "float eps")
    results = "(Tensor, Tensor)"
    differentiable = ("x", "weight", "bias")

    def run(self, tensors: Flat, options: Flat) -> Flat:
        return _core.norm_forward(tensors, options, False)

    def run_operator(self, tensors: Flat, options: Flat) -> Flat:
        return _core.norm_forward(tensors, options, True)

    def run_and_save(self, ctx: Any, tensors: Flat, options: Flat) -> Flat:
        results = self.run_operator(tensors, options)
        self.save(ctx, tensors, options, results)
        return results[:1]

    def run_transformed(self, tensors: Flat, options: Flat, **keywords: bool) -> Flat:
        return (_composite.norm(*tensors, *options),)

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        x = tensors[0]
        statistics = x.new_empty(_STATISTICS_BYTES * math.prod(x.shape[:-1]), dtype=torch.uint8)
        return x.new_empty(x.shape), statistics

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Flat) -> None:
        ctx.save_for_backward(*tensors, results[1])

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        saved, dy = ctx.saved_tensors, cotangents[0]
        if not needs_formula():
            return norm_backward((*saved, dy), ctx.options[0], False, needs[1:])
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh views keep the derivatives partial where x itself depends on a parameter.
            inputs: Flat = tuple(t if t is None else t.view_as(t) for t in saved[:3])
            (y,) = self.run_transformed(inputs, ctx.options)
        wanted = [t for t, needed in zip(inputs, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(y, wanted, dy, create_graph=differentiable))
        return tuple(next(found) if needed else None for needed in needs)


class _NormBackward(Operation):
    name = "norm_backward"
    table = (
        *("Tensor x", "Tensor? weight", "Tensor? bias", "Tensor statistics", "Tensor dy"),
        *("bool centred", "bool from_output", "bool weight_gradient", "bool bias_gradient"),
    )
    results = "(Tensor, Tensor, Tensor)"
    run = staticmethod(_core.norm_backward)

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        pairs = zip(tensors[:3], (True, *options[-2:]), strict=True)
        return tuple(t.new_empty(t.shape) if need else tensors[0].new_empty(0) for t, need in pairs)


_SOFTMAX, SOFTMAX_BACKWARD = _SoftmaxForward(), _SoftmaxBackward()
_NORM, _NORM_BACKWARD = _NormForward(), _NormBackward()
