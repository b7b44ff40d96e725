"""The rule of `rapt.accuracy`, for softmax and the norms."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from rapt import reference
from rapt.accuracy import Expected, Results, bound, further_draws

Inputs = Mapping[str, Tensor | None]


def evaluate(function: Callable[..., Tensor], inputs: Inputs, dy: Tensor) -> dict[str, Tensor]:
    """`y`, and `dx`, `dweight` and `dbias` for those of `inputs` that are given."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if x is not None}
    y = function(**leaves)
    gradients = torch.autograd.grad(y, [*leaves.values()], dy.to(y.dtype))
    return {"y": y.detach()} | {f"d{name}": g for name, g in zip(leaves, gradients, strict=True)}


def _widened(inputs: Inputs) -> dict[str, Tensor]:
    return {name: x.detach().double() for name, x in inputs.items() if x is not None}


def _bounds(
    function: Callable[..., Tensor], inputs: Inputs, dy: Tensor, magnitudes: Results
) -> dict[str, Expected]:
    def exact_and_plain(seed: Tensor) -> tuple[Results, Results]:
        return evaluate(function, _widened(inputs), seed), evaluate(function, inputs, seed)

    exact, plain = exact_and_plain(dy)
    further = further_draws(exact_and_plain, (dy,))
    return {
        name: bound(
            value,
            plain[name],
            magnitudes[name],
            factor=2 if name == "y" else 3,
            eps=torch.finfo(plain[name].dtype).eps,
            further_error=None if name == "y" else partial(further, name),
        )
        for name, value in exact.items()
    }


def expect_softmax(
    x: Tensor, dy: Tensor, mask: Tensor | None = None, *, scale: float = 1.0, causal: bool = False
) -> dict[str, Expected]:
    """What `evaluate` must give for `rapt.softmax`."""
    function = partial(reference.softmax, mask=mask, scale=scale, causal=causal)
    y = function(x.detach().double())
    weighted = y * dy.abs()
    magnitudes = {"y": y, "dx": abs(scale) * (weighted + y * weighted.sum(-1, keepdim=True))}
    return _bounds(function, {"x": x}, dy, magnitudes)


def expect_norm(inputs: Inputs, dy: Tensor, *, eps: float, centred: bool) -> dict[str, Expected]:
    """What `evaluate` must give for a norm over the last axis, of `x`, `weight` and `bias`."""
    function = partial(reference.norm, eps=eps, centred=centred)
    wide = _widened(inputs)
    x = wide["x"]
    weight, bias = (
        wide.get(name, x.new_tensor(i)).abs() for name, i in (("weight", 1), ("bias", 0))
    )

    mean = x.mean(-1, keepdim=True) * centred
    inverse_deviation = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    normalised = (x.abs() + mean.abs()) * inverse_deviation
    seed = dy.double().abs()
    g = seed * weight
    projections = g.mean(-1, keepdim=True) + normalised * (g * normalised).mean(-1, keepdim=True)
    magnitudes = {
        "y": normalised * weight + bias,
        "dx": (g + projections) * inverse_deviation,
        "dweight": (seed * normalised).sum_to_size(x.shape[-1]),
        "dbias": seed.sum_to_size(x.shape[-1]),
    }
    return _bounds(function, inputs, dy, magnitudes)
