"""Rapt's accuracy rule, as the tests and `rapt bench` apply it.

Against the float64 reference, each element of a result may be off by
  - twice the largest error of the same formula in the input's type (gradients: three times),
  - plus one rounding of the largest reference value,
  - plus 16 float32 roundings of that element's sum taken over absolute values, which is what is
    left to a result that cancels to zero.
The LSE is within 1e-4, absolute or relative. For fp8 queries, that formula works in bfloat16 and
rounds its probabilities to fp8; an fp8 cache under 16-bit queries earns no such allowance.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rapt import reference

Arguments = Mapping[str, Any]
Attention = Callable[..., tuple[Tensor, Tensor]]

_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


def _runs(indices: list[int], most: int = 6) -> str:
    """'0-3,7' for [0, 1, 2, 3, 7]."""
    members = set(indices)
    starts = [i for i in indices if i - 1 not in members]
    ends = [i for i in indices if i + 1 not in members]
    runs = [f"{a}-{b}" if b > a else str(a) for a, b in zip(starts, ends, strict=True)]
    return ",".join(runs if len(runs) <= most else [*runs[: most - 1], "...", runs[-1]])


@dataclass(frozen=True)
class Expected:
    """A result in float64, and how far each element may stray from it."""

    value: Tensor
    tolerance: Tensor | float

    def mismatch(self, actual: Tensor) -> str | None:
        """Where `actual` is wrong and by how much, or None if it is right."""
        if actual.shape != self.value.shape:
            return f"has shape {tuple(actual.shape)}, not {tuple(self.value.shape)}"
        actual = actual.detach().double()
        error = (actual - self.value).abs()
        wrong = ~((error <= self.tolerance) | (actual == self.value))
        if not wrong.any():
            return None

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


def bound(exact: Tensor, plain: Tensor, magnitude: Tensor, *, factor: int, eps: float) -> Expected:
    """The rule for one result. Where `plain` overflows, its error earns no allowance."""
    if exact.numel() == 0:
        return Expected(exact, 0.0)
    plain_error = (plain.double() - exact).abs().nan_to_num(0, 0, 0).max()
    return Expected(exact, factor * plain_error + eps * exact.abs().max() + 16 * 2**-24 * magnitude)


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
    """`out`, `lse` and, given a gradient of either, `dq`, `dk`, `dv`, `dbias`, `dbias2`, `dsinks`.

    Only the arguments that require a gradient get one.
    """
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


def expect(
    arguments: Arguments, dout: Tensor | None, dlse: Tensor | None = None
) -> dict[str, Expected]:
    """What `evaluate` must give for these arguments of `reference.attention`."""
    probabilities = []

    def recording(scores: Tensor) -> tuple[Tensor, Tensor]:
        weights, lse = reference.softmax_with_lse(scores)
        probabilities.append(weights.detach())
        return weights, lse

    def without_cancellation(scores: Tensor) -> tuple[Tensor, Tensor]:
        """The recorded softmax, with the one subtraction in its derivative made an addition."""
        weights = probabilities.pop()
        change = torch.where(weights > 0, scores - scores.detach(), 0)
        mean_change = (weights * change).sum(-1, keepdim=True)
        return weights * (1 + change + mean_change), mean_change

    def widened(x: Tensor) -> Tensor:
        return x.detach().double().requires_grad_(x.requires_grad)

    wide = _map_inputs(widened, arguments)
    exact = evaluate(partial(reference.attention, softmax=recording), wide, dout, dlse)

    absolute = _map_inputs(torch.abs, wide) | {"softcap": None, "softmax": without_cancellation}
    if (scale := arguments.get("scale")) is not None:
        absolute["scale"] = abs(scale)
    if (descale := arguments.get("descale")) is not None:
        absolute["descale"] = [x if x is None else x.abs() for x in descale]
    seeds = (None if seed is None else seed.abs() for seed in (dout, dlse))
    magnitude = evaluate(reference.attention, absolute, *seeds)
    plain = evaluate(reference.attention, arguments, dout, dlse)

    lse = exact.pop("lse")
    expected = {"lse": Expected(lse, 1e-4 * lse.masked_fill(lse == -math.inf, 0).abs().clamp(1))}
    for name, value in exact.items():
        eps = max(torch.finfo(x.dtype).eps for x in (plain["out"], plain[name]))
        factor = 2 if name == "out" else 3
        expected[name] = bound(value, plain[name], magnitude[name], factor=factor, eps=eps)
    return expected
