"""Layer norm and RMS norm: the public functions, their operators and their derivatives.

As for attention, plain eager calls go round the dispatcher. Function transforms and second
derivatives, which the fused kernels do not cover, go through the formula in `rapt.reference`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rapt import _core, _ops, reference
from rapt._call import Flat, check_tensors
from rapt._dispatch import direct_route, is_direct, is_transformed, needs_formula

_STATISTICS_BYTES = 8  # For each row: its mean and inverse deviation, in float32.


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
    recorded = direct_route((x, weight, bias))
    if recorded is None or x is None:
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

    if recorded:
        return _Norm.apply(x, weight, bias, centred, eps)
    if recorded is not None:
        return _core.norm_forward(x, weight, bias, centred, eps, False)[0]
    if not is_compiling() and is_transformed():
        return _norm_formula(x, weight, bias, centred, eps)
    return _norm_forward(x, weight, bias, centred, eps)[0]


def _norm_formula(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, centred: bool, eps: float
) -> Tensor:
    return reference.norm(x.float(), weight, bias, eps=eps, centred=centred).to(x.dtype)


def _run_norm_forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    x, weight, bias, centred, eps = inputs
    return _core.norm_forward(x, weight, bias, centred, eps, True)


def norm_with_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, centred: bool, eps: float
) -> tuple[Tensor, Tensor]:
    """The output, and the bytes that `norm_backward` needs, for callers outside autograd."""
    run = _run_norm_forward if is_direct((x, weight, bias)) else _norm_forward
    return run(x, weight, bias, centred, eps)


def norm_backward(tensors: Flat, centred: bool, from_output: bool, needs: Sequence[bool]) -> Flat:
    """(dx, dweight, dbias), the last two if `needs` asks for them.

    `tensors` are (x, weight, bias, statistics, dy), or with `from_output`, y in place of x.
    """
    run: Any = _core.norm_backward if is_direct(tensors) else _norm_backward
    dx, dweight, dbias = run(*tensors, centred, from_output, *needs)
    return dx, dweight if needs[0] else None, dbias if needs[1] else None


def _remember_norm(ctx: Any, inputs: Flat, output: Flat) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.centred, ctx.eps = inputs[3:]


def _differentiate_norm(ctx: Any, dy: Tensor, *_: Any) -> Flat:
    x, weight, bias, statistics = ctx.saved_tensors
    needs = ctx.needs_input_grad[:3]
    if needs_formula():
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh views keep the derivatives partial where x itself depends on a parameter.
            x = x.view_as(x)
            weight, bias = (t if t is None else t.view_as(t) for t in (weight, bias))
            y = _norm_formula(x, weight, bias, ctx.centred, ctx.eps)
        wanted: list[Any] = [
            t for t, needed in zip((x, weight, bias), needs, strict=True) if needed
        ]
        found = iter(torch.autograd.grad(y, wanted, dy, create_graph=differentiable))
        return (*(next(found) if needed else None for needed in needs), None, None)
    tensors = (x, weight, bias, statistics, dy)
    return (*norm_backward(tensors, ctx.centred, False, needs[1:]), None, None)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        results = _run_norm_forward(*inputs)
        _remember_norm(ctx, inputs, results)
        return results[0]

    backward = staticmethod(_differentiate_norm)


def _fake_norm_forward(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    statistics = x.new_empty(_STATISTICS_BYTES * math.prod(x.shape[:-1]), dtype=torch.uint8)
    return x.new_empty(x.shape), statistics


def _run_norm_backward(x: Tensor, *rest: Any) -> Flat:
    return tuple(x.new_empty(0) if t is None else t for t in _core.norm_backward(x, *rest))


def _fake_norm_backward(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Flat:
    pairs = zip((x, weight, bias), (True, *rest[-2:]), strict=True)
    return tuple(t.new_empty(t.shape) if needed else x.new_empty(0) for t, needed in pairs)


_norm_forward = _ops.define(
    "norm_forward",
    "(Tensor x, Tensor? weight, Tensor? bias, bool centred, float eps) -> (Tensor, Tensor)",
    _run_norm_forward,
    _fake_norm_forward,
)
_norm_backward = _ops.define(
    "norm_backward",
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor statistics, Tensor dy, bool centred, "
    "bool from_output, bool weight_gradient, bool bias_gradient) -> (Tensor, Tensor, Tensor)",
    _run_norm_backward,
    _fake_norm_backward,
)
torch.library.register_autograd(
    _norm_forward, _differentiate_norm, setup_context=_remember_norm, lib=_ops.library
)
