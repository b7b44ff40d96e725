"""The package's own formulas, for float64 and higher derivatives, against the reference."""

import random

import pytest
import torch
from cases import FP32, Case, attention, for_reference, over, random_dlse, random_dout, run
from draws import draw_shape, draw_variant
from torch.func import jacfwd, jacrev

import rapt
from rapt import _composite, accuracy, reference


def draw(seed, count):
    rng = random.Random(seed)
    variants = (draw_variant(rng, [FP32]).but(d=8, dv=rng.choice([8, 3])) for _ in range(count))
    drawn = [draw_shape(rng, x, rng.randint(1, 40), rng.randint(1, 40)) for x in variants]
    # Offsets and windows at the scale of these lengths.
    return [
        x.but(
            q_offset=x.q_offset // 10 if isinstance(x.q_offset, int) else x.q_offset,
            block_mask=None,  # The composite gets one as booleans: see test_block_mask.py.
            window=x.window and tuple(side and side // 10 for side in x.window),
        )
        for x in drawn
    ]


def widened(arguments):
    def widen(x):
        if isinstance(x, tuple):
            return tuple(map(widen, x))
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return x.detach().double().requires_grad_(x.requires_grad) if is_float else x

    return {name: widen(x) for name, x in arguments.items()}


def composite(window, q_offset, deterministic, bias=None, **options):
    options["window_left"], options["window_right"] = window or (None, None)
    options["bias"], options["second_bias"] = bias if isinstance(bias, tuple) else (bias, None)
    options["q_offsets" if isinstance(q_offset, torch.Tensor) else "q_offset"] = q_offset
    return _composite.attention(**options)


EDGES = [Case(dtype=FP32, d=8, sq=5, sk=0, sinks=x, dropout_p=0.5) for x in (False, True)]
EDGES += [Case(dtype=FP32, d=8, sq=5, dropout_p=p) for p in (1e-3, 0.99, 1.0)]


@over(draw(1, 60) + EDGES)
def test_float64_attention(case):
    arguments = widened(case.arguments(torch.device("cpu")))
    seeds = random_dout(arguments), random_dlse(arguments)
    expected = run(for_reference(arguments), *seeds, reference.attention)
    torch.testing.assert_close(run(arguments, *seeds, composite), expected, rtol=1e-10, atol=1e-10)


def test_unused_rows_may_hold_anything():
    case = Case(dtype=FP32, d=8, b=4, sq=9, q_side="used", k_side="used", sinks=True)
    arguments = widened(case.arguments(torch.device("cpu")))
    dout = random_dout(arguments)
    expected = run(arguments, dout, None, composite)
    for x, side in zip((*(arguments[name] for name in "qkv"), dout), "qkkq", strict=True):
        x.detach()[torch.arange(9) >= arguments[f"seqlens_{side}"][:, None]] = torch.nan
    torch.testing.assert_close(run(arguments, dout, None, composite), expected)


def check_second_derivatives(case, device):
    def second(function, arguments):
        out, lse = function(**arguments)
        inputs = accuracy.learned(arguments)
        loss = (out * random_dout(arguments)).square().sum() + lse.clamp(min=-9).sin().sum()
        first = torch.autograd.grad(loss, [*inputs.values()], create_graph=True)
        penalty = sum(x.square().sum() for x in first)
        return dict(zip(inputs, torch.autograd.grad(penalty, [*inputs.values()]), strict=True))

    arguments = case.arguments(device)
    expected = second(reference.attention, for_reference(widened(arguments)))
    if "mask" in arguments and case.seed % 2:
        arguments["mask"] = rapt.pack_mask(arguments["mask"])
    # Two passes in float32, whose terms cancel: the scale of an error is the largest result.
    largest = max(float(x.abs().max()) for x in expected.values() if x.numel())
    actual = {name: x.double() for name, x in second(attention, arguments).items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * max(largest, 1))


@over(draw(2, 40))
def test_second_derivatives_of_attention(case):
    check_second_derivatives(case, torch.device("cpu"))


@over([Case(dtype=FP32, d=8, b=3, sq=70, sk=150, q_side="gaps", k_side="gaps", dropout_p=0.3)])
def test_second_derivatives_drop_what_the_kernels_dropped(case, device):
    check_second_derivatives(case, device)


def assert_same_derivatives(actual, expected, x):
    for transform in (lambda f: f, jacrev, jacfwd, lambda f: jacrev(jacfwd(f))):
        wanted = transform(expected)(x.double())
        torch.testing.assert_close(transform(actual)(x), wanted.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_softmax(shape, causal, masked, device):
    x = torch.randn(shape, device=device)
    mask = (torch.randn_like(x) > -0.5) & (x[:, :1] < x[:, 0].max()) if masked else None
    assert_same_derivatives(
        lambda x: _composite.softmax(x, mask, -0.7, causal),
        lambda x: reference.softmax(x, mask, scale=-0.7, causal=causal),
        x,
    )


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("parameters", [0, 1, 2])
def test_norms(centred, parameters, device):
    weight, bias, *_ = *torch.randn(parameters, 5, device=device), None, None
    assert_same_derivatives(
        lambda x: _composite.norm(x, weight, bias, centred, 0.1),
        lambda x: reference.norm(x, weight, bias, eps=0.1, centred=centred),
        torch.randn(2, 5, device=device),
    )


def test_a_huge_constant_row_is_centred_exactly(device):
    x = torch.full((2, 77), 3e38, device=device)
    assert not _composite.norm(x, None, None, True, 1e-5).any()
