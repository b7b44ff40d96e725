"""Rapt's accuracy rule, as the tests and `rapt bench` apply it.

Against the float64 reference, each element of a result may be off by
  - twice the largest error of the same formula in the input's type (gradients: three times),
  - plus one rounding of the largest reference value,
  - plus 16 float32 roundings of that element's sum taken over absolute values, which is what is
    left to a result that cancels to zero.
For a gradient of fewer than 64 elements, that largest error is taken over eight draws of the
incoming gradient, since one draw can be near 0 by chance. Tangents count as gradients.
The LSE is within 1e-4, absolute or relative. For fp8 queries, that formula works in bfloat16 and
rounds its probabilities to fp8; an fp8 cache under 16-bit queries earns no such allowance.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rapt import reference
from rapt._private import tree_flatten, tree_map, tree_unflatten

Arguments = Mapping[str, Any]
Attention = Callable[..., tuple[Tensor, ...]]
Results = Mapping[str, Tensor]

_FEW_ELEMENTS = 64
_DRAWS = 8

_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", "alibi_slopes")


def _runs(indices: list[int], most: int = 6) -> str:
    """'0-3,7' for [0, 1, 2, 3, 7]."""
    members = set(indices)
    starts = [i for i in indices if i - 1 not in members]
    ends = [i for i in indices if i + 1 not in members]
    runs = [f"{a}-{b}" if b > a else str(a) for a, b in zip(starts, ends, strict=True)]
    return ",".join(runs if len(runs) <= most else [*runs[: most - 1], "...", runs[-1]])


@dataclass(frozen=True)
class Expected:
    """A result in float64, and how far each element may stray from it.

    `over_all_draws` gives the tolerance of a small gradient. That is costly and never less than
    `tolerance`, so it is only called for a result that strays further.
    """

    value: Tensor
    tolerance: Tensor | float
    over_all_draws: Callable[[], Tensor] | None = None

    def mismatch(self, actual: Tensor) -> str | None:
        """Where `actual` is wrong and by how much, or None if it is right."""
        if actual.shape != self.value.shape:
            return f"has shape {tuple(actual.shape)}, not {tuple(self.value.shape)}"
        actual = actual.detach().double()
        error = (actual - self.value).abs()
        wrong = ~((error <= self.tolerance) | (actual == self.value))
        if not wrong.any():
            return None
        if self.over_all_draws is not None:
            return Expected(self.value, self.over_all_draws()).mismatch(actual)

        tolerance = torch.as_tensor(self.tolerance).cpu().expand(wrong.shape)
        actual, value, error, wrong = (x.cpu() for x in (actual, self.value, error, wrong))
        finite = actual.isfinite()
        excess = torch.where(wrong & finite, error / tolerance, wrong.double())
        where = wrong.nonzero()

        def show(index: list[int]) -> str:
            got, want, allowed = (float(x[tuple(index)]) for x in (actual, value, tolerance))
            return f"{index} is {got:.6g}, not {want:.6g} +- {allowed:.2g}"

        worst = [int(i) for i in torch.unravel_index(excess.argmax(), excess.shape)]
        return (
            f"{len(where)} of {list(wrong.shape)} wrong "
            f"({int((wrong & ~finite).sum())} not finite, {int((actual[wrong] == 0).sum())} zero) "
            f"at [{' | '.join(_runs(axis.unique().tolist()) for axis in where.T)}]; "
            f"first {show(where[0].tolist())}; worst {show(worst)}"
        )


def mismatches(actual: Mapping[str, Tensor], expected: Mapping[str, Expected]) -> list[str]:
    """One line for each result in `actual` that breaks the rule."""
    found = {name: expected[name].mismatch(result) for name, result in actual.items()}
    return [f"{name}: {text}" for name, text in found.items() if text]


def _largest_error(exact: Tensor, plain: Tensor) -> Tensor:
    """Where `plain` overflows, its error earns no allowance."""
    return (plain.double() - exact).abs().nan_to_num(0, 0, 0).max()


def _bounds(
    exact: Results,
    plain: Results,
    magnitudes: Results,
    exact_and_plain: Callable[..., tuple[Results, Results]],
    seeds: Sequence[Tensor | None],
    least_eps: float = 0.0,
) -> dict[str, Expected]:
    """The rule for each result in `exact`. The first is the output, and the rest are gradients.

    `exact_and_plain` computes both again for other incoming gradients than `seeds`. A draw gives
    each element of those a random sign, which keeps their sizes and their zeros.
    """

    @cache
    def further_errors() -> list[Results]:
        generator = torch.Generator().manual_seed(0)

        def redrawn(seed: Tensor | None) -> Tensor | None:
            if seed is None:
                return None
            keeps_sign = torch.rand(seed.shape, generator=generator, device="cpu") < 0.5
            return seed.where(keeps_sign.to(seed.device), -seed)

        draws = (exact_and_plain(*map(redrawn, seeds)) for _ in range(_DRAWS - 1))
        return [{name: _largest_error(a[name], b[name]) for name in small} for a, b in draws]

    def tolerance(name: str, over_all_draws: bool = False) -> Tensor:
        error = _largest_error(exact[name], plain[name])
        if over_all_draws:
            error = torch.stack([error, *(draw[name] for draw in further_errors())]).max()
        rounding = max(least_eps, torch.finfo(plain[name].dtype).eps) * exact[name].abs().max()
        return (3 if name in gradients else 2) * error + rounding + 16 * 2**-24 * magnitudes[name]

    _, *gradients = exact
    small = [name for name in gradients if 0 < exact[name].numel() < _FEW_ELEMENTS]
    wider = {name: partial(tolerance, name, over_all_draws=True) for name in small}
    return {
        name: Expected(value, tolerance(name) if value.numel() else 0.0, wider.get(name))
        for name, value in exact.items()
    }


def _map_inputs(function: Callable[[Tensor], Tensor], arguments: Arguments) -> dict[str, Any]:
    mapped = dict(arguments)
    for name in _DIFFERENTIABLE:
        if (value := arguments.get(name)) is not None:
            mapped[name] = (
                function(value) if isinstance(value, Tensor) else tuple(map(function, value))
            )
    return mapped


def learned(arguments: Arguments) -> dict[str, Tensor]:
    """The arguments that require a gradient, under the names of their gradients."""
    named = {f"d{name}": arguments.get(name) for name in _DIFFERENTIABLE}
    if isinstance(pair := named["dbias"], tuple):
        named["dbias"], named["dbias2"] = pair
    return {name: x for name, x in named.items() if x is not None and x.requires_grad}


def evaluate(
    attention: Attention, arguments: Arguments, dout: Tensor | None, dlse: Tensor | None = None
) -> dict[str, Tensor]:
    """`out`, `lse` and, given a gradient of either, those of the `learned` arguments."""
    out, lse = attention(**arguments)
    results = {"out": out.detach(), "lse": lse.detach()}
    seeds = [(y, dy.to(y.dtype)) for y, dy in ((out, dout), (lse, dlse)) if dy is not None]
    seeds = [(y, dy) for y, dy in seeds if y.requires_grad]
    if seeds:
        inputs = learned(arguments)
        outputs, gradients = zip(*seeds, strict=True)
        found = torch.autograd.grad(outputs, [*inputs.values()], gradients, materialize_grads=True)
        results.update(zip(inputs, found, strict=True))
    return results


def _softmax_pair() -> tuple[reference.Softmax, reference.Softmax]:
    """One for the exact formula, and one for the sums over absolute values that follow it."""
    recorded = []

    def recording(scores: Tensor) -> tuple[Tensor, Tensor]:
        probabilities, lse = reference.softmax_with_lse(scores)
        recorded.append(probabilities.detach())
        return probabilities, lse

    def without_cancellation(scores: Tensor) -> tuple[Tensor, Tensor]:
        """The recorded softmax, with the one subtraction in its derivative made an addition."""
        probabilities = recorded.pop()
        change = torch.where(probabilities > 0, scores - scores.detach(), 0)
        mean_change = (probabilities * change).sum(-1, keepdim=True)
        return probabilities * (1 + change + mean_change), mean_change

    return recording, without_cancellation


def _in_float64(x: Tensor) -> Tensor:
    return x.detach().double().requires_grad_(x.requires_grad)


def _absolute(arguments: Arguments, softmax: reference.Softmax) -> dict[str, Any]:
    absolute = _map_inputs(torch.abs, arguments) | {"softcap": None, "softmax": softmax}
    if (scale := arguments.get("scale")) is not None:
        absolute["scale"] = abs(scale)
    if (descale := arguments.get("descale")) is not None:
        absolute["descale"] = [x if x is None else x.abs() for x in descale]
    return absolute


def expect(
    arguments: Arguments, dout: Tensor | None, dlse: Tensor | None = None
) -> dict[str, Expected]:
    """What `evaluate` must give for these arguments of `reference.attention`."""
    recording, without_cancellation = _softmax_pair()
    wide = _map_inputs(_in_float64, arguments)
    exact = evaluate(partial(reference.attention, softmax=recording), wide, dout, dlse)

    absolute = _absolute(wide, without_cancellation)
    seeds = (None if seed is None else seed.abs() for seed in (dout, dlse))
    # ALiBi subtracts, so all the terms of its slopes' gradient are negative here.
    magnitude = {n: x.abs() for n, x in evaluate(reference.attention, absolute, *seeds).items()}
    plain = evaluate(reference.attention, arguments, dout, dlse)

    def exact_and_plain(*drawn: Tensor | None) -> tuple[Results, Results]:
        formula = partial(evaluate, reference.attention)
        return formula(wide, *drawn), formula(arguments, *drawn)

    lse, out_eps = exact.pop("lse"), torch.finfo(plain["out"].dtype).eps
    expected = {"lse": Expected(lse, 1e-4 * lse.masked_fill(lse == -math.inf, 0).abs().clamp(1))}
    return expected | _bounds(exact, plain, magnitude, exact_and_plain, (dout, dlse), out_eps)


def evaluate_tangents(
    attention: Attention, arguments: Arguments, tangents: Arguments
) -> dict[str, Tensor]:
    """`out`, `out_tangent` and `lse_tangent`. `tangents` are those of some arguments, by name."""
    primals = {name: arguments[name] for name in tangents}
    (out, _), moved = torch.func.jvp(
        lambda varied: attention(**{**arguments, **varied}), (primals,), (dict(tangents),)
    )[:2]
    results = {"out": out, "out_tangent": moved[0], "lse_tangent": moved[1]}
    return {name: x.detach() for name, x in results.items()}


@torch.no_grad()
def expect_tangents(
    arguments: Arguments, tangents: Arguments, formula: Attention = reference.attention
) -> dict[str, Expected]:
    """What `evaluate_tangents` must give. A `formula` may take the tensors of a score function."""
    recording, without_cancellation = _softmax_pair()
    varied = {name: arguments[name] for name in tangents}
    wide = _map_inputs(_in_float64, arguments) | tree_map(_in_float64, varied)
    wide_tangents = tree_map(_in_float64, dict(tangents))
    exact = evaluate_tangents(partial(formula, softmax=recording), wide, wide_tangents)

    sizes = tree_map(torch.abs, wide_tangents)
    if "alibi_slopes" in sizes:  # ALiBi subtracts.
        sizes["alibi_slopes"] = -sizes["alibi_slopes"]
    found = evaluate_tangents(formula, _absolute(wide, without_cancellation), sizes)
    magnitudes = {name: x.abs() for name, x in found.items()}
    plain = evaluate_tangents(formula, arguments, tangents)
    seeds, structure = tree_flatten(dict(tangents))

    def exact_and_plain(*drawn: Tensor) -> tuple[Results, Results]:
        narrow = tree_unflatten(drawn, structure)
        again = evaluate_tangents(formula, wide, tree_map(_in_float64, narrow))
        return again, evaluate_tangents(formula, arguments, narrow)

    return _bounds(exact, plain, magnitudes, exact_and_plain, seeds)


# Softmax and the norms.


def evaluate_rows(
    function: Callable[..., Any], inputs: Arguments, dy: Tensor, dsum: Tensor | None = None
) -> dict[str, Tensor]:
    """`y`, `sum` if `function` gives two results, and `dx` and so on for each given input."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if x is not None}
    found = function(**leaves)
    results = [found] if isinstance(found, Tensor) else list(found)
    seeds = [g.to(y.dtype) for y, g in zip(results, (dy, dsum), strict=False) if g is not None]
    gradients = torch.autograd.grad(results[: len(seeds)], [*leaves.values()], seeds)
    named = {name: y.detach() for name, y in zip(("y", "sum"), results, strict=False)}
    return named | {f"d{name}": g for name, g in zip(leaves, gradients, strict=True)}


def _widened(inputs: Arguments) -> dict[str, Tensor]:
    return {name: x.detach().double() for name, x in inputs.items() if x is not None}


def _row_bounds(
    function: Callable[..., Any],
    inputs: Arguments,
    dy: Tensor,
    magnitudes: Results,
    dsum: Tensor | None = None,
) -> dict[str, Expected]:
    def exact_and_plain(*seeds: Any) -> tuple[Results, Results]:
        exact = evaluate_rows(function, _widened(inputs), *seeds)
        return exact, evaluate_rows(function, inputs, *seeds)

    return _bounds(*exact_and_plain(dy, dsum), magnitudes, exact_and_plain, (dy, dsum))


def expect_softmax(
    x: Tensor, dy: Tensor, mask: Tensor | None = None, *, scale: float = 1.0, causal: bool = False
) -> dict[str, Expected]:
    """What `evaluate_rows` must give for `rapt.softmax`."""
    function = partial(reference.softmax, mask=mask, scale=scale, causal=causal)
    y = function(x.detach().double())
    weighted = y * dy.abs()
    magnitudes = {"y": y, "dx": abs(scale) * (weighted + y * weighted.sum(-1, keepdim=True))}
    return _row_bounds(function, {"x": x}, dy, magnitudes)


def expect_rotary(
    inputs: Arguments, cos: Tensor, sin: Tensor, dy: Tensor, **options: Any
) -> dict[str, Expected]:
    """What `evaluate_rows` must give for `rapt.rotary`, of `x` and `norm_weight`."""
    function = partial(reference.rotary, cos=cos, sin=sin, **options)
    wide = _widened(inputs)
    # A rotation mixes two channels, and a norm all of them, so each is held to its head's largest.
    found = evaluate_rows(function, wide, dy)
    magnitudes = {name: 2 * found[name].abs().amax(-1, keepdim=True) for name in ("y", "dx")}
    if (weight := wide.get("norm_weight")) is not None or options.get("eps") is not None:
        eps = 2**-23 if options.get("eps") is None else options["eps"]
        inverse_deviation = (wide["x"].square().mean(-1, keepdim=True) + eps).rsqrt()
        seed = dy.double().abs().amax(-1, keepdim=True) * inverse_deviation
        magnitudes["dx"] = 2 * seed * (1 if weight is None else weight.abs().max())
        magnitudes["dnorm_weight"] = (seed * wide["x"].abs()).sum_to_size(dy.shape[-1])
    return _row_bounds(function, inputs, dy, magnitudes)


def expect_cross_entropy(
    x: Tensor, target: Tensor, dy: Tensor, **options: Any
) -> dict[str, Expected]:
    """What `evaluate_rows` must give for `rapt.cross_entropy` of the (N, C) logits `x`."""

    def function(x: Tensor) -> Tensor:
        return reference.cross_entropy(x, target, **options)

    # The logarithm of a sum near 1, and a probability near 1 less that 1, both cancel.
    weight = options.get("weight")
    largest = 1.0 if weight is None else float(weight.abs().max())
    rows, reduction = len(target), options.get("reduction", "mean")
    magnitudes = {
        "y": function(x.detach().double()).abs() + largest * (rows if reduction == "sum" else 1),
        "dx": dy.double().abs()[..., None] * largest / (rows if reduction == "mean" else 1),
    }
    return _row_bounds(function, {"x": x}, dy, magnitudes)


def expect_norm(
    inputs: Arguments, dy: Tensor, dsum: Tensor | None = None, *, eps: float, centred: bool
) -> dict[str, Expected]:
    """What `evaluate_rows` must give for a norm over the last axis, whose y has the type of `dy`.

    `inputs` are `x` and any of `weight`, `bias`, `residual`, `scale` and `shift`.
    """
    function = partial(reference.fused_norm, eps=eps, centred=centred, out_dtype=dy.dtype)
    wide = _widened(inputs)
    x = wide["x"] + wide.get("residual", 0)
    weight, bias, scale, shift = (
        wide.get(name, x.new_tensor(name == "weight")).abs()
        for name in ("weight", "bias", "scale", "shift")
    )

    mean = x.mean(-1, keepdim=True) * centred
    inverse_deviation = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    normalised = (x.abs() + mean.abs()) * inverse_deviation
    affine = normalised * weight + bias
    seed = dy.double().abs()
    scaled_seed = seed * (1 + scale)
    g = scaled_seed * weight
    projections = g.mean(-1, keepdim=True) + normalised * (g * normalised).mean(-1, keepdim=True)
    dx = (g + projections) * inverse_deviation + (0 if dsum is None else dsum.abs())
    magnitudes = {
        "y": affine * (1 + scale) + shift,
        "sum": torch.zeros_like(x),
        "dx": dx,
        "dresidual": dx,
        "dweight": (scaled_seed * normalised).sum_to_size(x.shape[-1]),
        "dbias": scaled_seed.sum_to_size(x.shape[-1]),
        "dscale": (seed * affine).sum_to_size(scale.shape),
        "dshift": seed.sum_to_size(shift.shape),
    }
    return _row_bounds(function, inputs, dy, magnitudes, dsum)
