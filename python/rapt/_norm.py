"""Layer norm and RMS norm: the public functions and their operations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rapt import _composite, _core
from rapt._call import Flat, check_tensors
from rapt._dtensor import by_rows
from rapt._operation import Operation, direct_route, formula_gradients, is_direct, needs_formula

RMS_EPS = torch.finfo(torch.float32).eps
_STATISTICS_BYTES = 8  # For each row: its mean and inverse deviation, in float32.
_NAMES = ("input", "weight", "bias", "residual", "scale", "shift")
_TUPLES = (tuple, torch.Size)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """As `torch.nn.functional.layer_norm`. The parameters may have a float type of their own.

    With the keywords it is (norm(input + residual) * weight + bias) * (1 + scale) + shift.

    Args:
        residual: Has the shape of input. The result is then (y, input + residual). That sum is
            float32 if either of the two is.
        scale, shift: A row for each sample: (B, 1, width) for an input of (B, S, width).
        out_dtype: The type of y. By default, that of input.
    """
    tensors = (input, weight, bias, residual, scale, shift)
    return _norm(tensors, normalized_shape, (True, eps, out_dtype))


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """As `torch.nn.functional.rms_norm`. By default `eps` is that of float32, as it is there.

    The keywords are those of `layer_norm`.
    """
    tensors = (input, weight, None, residual, scale, shift)
    return _norm(tensors, normalized_shape, (False, RMS_EPS if eps is None else eps, out_dtype))


def _check_shapes(tensors: Flat, shape: tuple[int, ...]) -> None:
    """What the extension cannot check: it sees merged axes, and no call that is transformed."""
    x, weight, bias, residual, scale, shift = tensors
    if any(isinstance(size, Tensor) and size.dim() > 0 for size in shape):
        raise TypeError(
            "normalized_shape is a tensor, but must be sizes. The weight comes after it"
        )
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"normalized_shape is {shape}, but must be the last one or more axes of input, "
            f"whose shape is {tuple(x.shape)}"
        )
    for name, t in (("weight", weight), ("bias", bias)):
        if t is not None and t.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(t.shape)}, but must be normalized_shape, {shape}"
            )
    for name, t in (("residual", residual), ("scale", scale), ("shift", shift)):
        if t is not None and (t.dim() != x.dim() or t.shape[-len(shape) :] != shape):
            raise ValueError(
                f"{name} has shape {tuple(t.shape)}, but must have as many axes as input, whose "
                f"shape is {tuple(x.shape)}, and end with normalized_shape"
            )


def _norm(tensors: Flat, normalized_shape: int | Sequence[int], options: Flat) -> Any:
    x, _, _, residual, scale, shift = tensors
    recorded = direct_route(tensors)
    shape: Any = (normalized_shape,) if type(normalized_shape) is int else normalized_shape
    if recorded is None or x is None or type(shape) not in _TUPLES or x.shape[-1:] != shape:
        check_tensors(tensors, _NAMES, required=1)
        shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        _check_shapes(tensors, shape)
        if len(shape) > 1:
            merged = tuple(t if t is None else t.flatten(-len(shape)) for t in tensors)
            flat = _norm(merged, math.prod(shape), options)
            return flat.view(x.shape) if residual is None else tuple(t.view(x.shape) for t in flat)

    if recorded is False:
        results = _core.norm_forward(tensors, options, False)
    elif residual is None and scale is None and shift is None and options[2] is None:
        results = (_PLAIN.record if recorded else _PLAIN.dispatch)(tensors[:3], options[:2])
    else:
        results = (FUSED.record if recorded else FUSED.dispatch)(tensors, options)
    return results[0] if residual is None else (results[0], results[2])


def norm_with_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, centred: bool, eps: float
) -> Flat:
    """The output, and the bytes that `norm_backward` needs, for callers outside autograd."""
    run = _PLAIN.run_operator if is_direct((x, weight, bias)) else _PLAIN.call_operator
    return run((x, weight, bias), (centred, eps))


def norm_backward(tensors: Flat, centred: bool, from_output: bool, needs: Sequence[bool]) -> Flat:
    """(dx, dweight, dbias), the last two if `needs` asks for them.

    `tensors` are (x, weight, bias, statistics, dy), or with `from_output`, y in place of x.
    """
    dx, dweight, dbias = _PLAIN_BACKWARD.call(tensors, (centred, from_output, *needs))[:3]
    return dx, dweight if needs[0] else None, dbias if needs[1] else None


def _padded(items: Flat, count: int) -> Flat:
    return (*items, *(None,) * (count - len(items)))


class _Forward(Operation):
    """Its results are y, the statistics of each row where backward may follow, and the sum."""

    name = "fused_norm_forward"
    table: tuple[str, ...] = (
        *("Tensor x", "Tensor? weight", "Tensor? bias"),
        *("Tensor? residual", "Tensor? scale", "Tensor? shift"),
        *("bool centred", "float eps", "ScalarType? out_dtype"),
    )
    results = "(Tensor, Tensor, Tensor)"
    differentiable: tuple[str, ...] = ("x", "weight", "bias", "residual", "scale", "shift")

    def run(self, tensors: Flat, options: Flat) -> Flat:
        return _core.norm_forward(tensors, options, False)

    def run_operator(self, tensors: Flat, options: Flat) -> Flat:
        y, statistics, total = _core.norm_forward(tensors, options, True)
        return y, statistics, y.new_empty(0) if total is None else total

    def run_and_save(self, ctx: Any, tensors: Flat, options: Flat) -> Flat:
        y, _, total = results = _core.norm_forward(tensors, options, True)
        self.save(ctx, tensors, options, results)
        return (y,) if total is None else (y, None, total)

    def run_transformed(self, tensors: Flat, options: Flat, **keywords: bool) -> Flat:
        x, weight, bias, residual, scale, shift = _padded(tensors, 6)
        centred, eps, out_dtype = _padded(options, 3)
        total = x if residual is None else x + residual
        y = _composite.norm(total, weight, bias, centred, eps, scale, shift, out_dtype or x.dtype)
        return y, None, total

    def run_sharded(self, tensors: Flat, options: Flat, **keywords: bool) -> Flat:
        has_sum = _padded(tensors, 6)[3] is not None

        def run(local: Flat) -> Flat:
            results = self.call(local, options)
            return (results[0], results[2]) if has_sum else results[:1]

        y, *total = by_rows(run, _NAMES, tensors)
        return y, None, *total

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        x, residual = tensors[0], _padded(tensors, 6)[3]
        y = x.new_empty(x.shape, dtype=_padded(options, 3)[2])
        statistics = x.new_empty(_STATISTICS_BYTES * math.prod(x.shape[:-1]), dtype=torch.uint8)
        if residual is None:
            return y, statistics, y.new_empty(0)
        return y, statistics, x.new_empty(x.shape, dtype=torch.result_type(x, residual))

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Flat) -> None:
        x, weight, bias, residual, scale, shift = _padded(tensors, 6)
        ctx.types = None
        if residual is not None:
            ctx.set_materialize_grads(False)  # After a block of BERT's kind, nothing uses the sum.
            ctx.types, x = (x.dtype, residual.dtype), results[2]
        ctx.save_for_backward(x, weight, bias, results[1], scale, shift)

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        saved, dy = ctx.saved_tensors, cotangents[0]
        centred, eps, out_dtype = _padded(ctx.options, 3)
        x_type, residual_type = ctx.types or (saved[0].dtype, None)
        dsum = cotangents[2] if ctx.types else None
        wanted = _padded(needs, 6)
        if dy is None:
            found: Flat = (dsum, None, None, dsum, None, None)
        elif needs_formula():
            found = self._formula(saved, (centred, eps, out_dtype or x_type), wanted, dy, dsum)
        elif self is _PLAIN:
            return norm_backward((*saved[:4], dy), centred, False, needs[1:])
        else:
            is_apart = bool(wanted[3]) and residual_type != x_type
            asked = (*wanted[1:3], is_apart, *wanted[4:])
            tensors = (*saved[:4], dy, dsum, *saved[4:])
            found = _BACKWARD.call(tensors, (centred, False, *asked, x_type, residual_type))
            found = found if is_apart else (*found[:3], found[0], *found[4:])
        return tuple([g if needed else None for g, needed in zip(found, needs, strict=False)])

    def _formula(self, saved: Flat, options: Flat, needs: Flat, dy: Tensor, dsum: Any) -> Flat:
        """The gradients, by operations that can be differentiated again."""
        needs = (needs[0] or needs[3], *needs[1:3], False, *needs[4:])
        dx, dweight, dbias, _, dscale, dshift = formula_gradients(
            lambda *inputs: self.run_transformed(inputs, options)[0],
            (*saved[:3], None, *saved[4:]),
            needs,
            dy,
        )
        if dx is not None and dsum is not None:
            dx = dx + dsum
        return dx, dweight, dbias, dx, dscale, dshift


class _Backward(Operation):
    """x is the sum if there was a residual. The results follow the order of forward's tensors."""

    name = "fused_norm_backward"
    table: tuple[str, ...] = (
        *("Tensor x", "Tensor? weight", "Tensor? bias", "Tensor statistics", "Tensor dy"),
        *("Tensor? dsum", "Tensor? scale", "Tensor? shift"),
        *("bool centred", "bool from_output", "bool weight_gradient", "bool bias_gradient"),
        *("bool residual_gradient", "bool scale_gradient", "bool shift_gradient"),
        *("ScalarType x_dtype", "ScalarType? residual_dtype"),
    )
    results = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    run = staticmethod(_core.norm_backward)

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        x, weight, bias, _, _, _, scale, shift = _padded(tensors, 8)
        _, _, *needs, x_type, residual_type = _padded(options, 9)
        dx = x.new_empty(x.shape, dtype=x_type)
        likes = (weight, bias, x.new_empty(x.shape, dtype=residual_type), scale, shift)
        pairs = zip(likes, needs, strict=True)
        return dx, *(t.new_empty(t.shape) if need else dx.new_empty(0) for t, need in pairs)


# The same two without the keywords. Stored programs call these.


class _PlainForward(_Forward):
    name = "norm_forward"
    table = (*_Forward.table[:3], *_Forward.table[6:8])
    results = "(Tensor, Tensor)"
    differentiable = _Forward.differentiable[:3]

    def run_operator(self, tensors: Flat, options: Flat) -> Flat:
        return _core.norm_forward(tensors, options, True)[:2]

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        return super().fake(tensors, options)[:2]


class _PlainBackward(_Backward):
    name = "norm_backward"
    table = (*_Backward.table[:5], *_Backward.table[8:12])
    results = "(Tensor, Tensor, Tensor)"

    def run_operator(self, tensors: Flat, options: Flat) -> Flat:
        return super().run_operator(tensors, options)[:3]

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        return super().fake(tensors, options)[:3]


FUSED, _BACKWARD = _Forward(), _Backward()
_PLAIN, _PLAIN_BACKWARD = _PlainForward(), _PlainBackward()
