"""Float32 accuracy on inputs that strain a split into 16-bit parts."""

import pytest
import torch
from cases import FP32, Case, attention, check, for_reference, over, random_dout, require, run

from rapt import accuracy

CASE = Case(dtype=FP32)


def alternating(size, exponent, device):
    """2^exponent, 2^-exponent and so on. Scaling by these rounds nothing."""
    return torch.tensor([2.0**exponent, 2.0**-exponent], device=device).repeat(size)[:size]


@over([CASE], [dict(h=1, sq=130, sk=16384), dict(h=1, sq=16384, sk=130)])
def test_long_sums_of_one_sign(case, device):
    arguments = case.arguments(device)
    arguments["v"].detach().add_(4)
    check(arguments, random_dout(arguments) + 4)


@pytest.mark.parametrize("exponent", [4, 10, 40])
@pytest.mark.parametrize("shape", [(64,), (2, 1)], ids=["channels", "heads"])
def test_scales_that_cancel_between_queries_and_keys(shape, exponent, device):
    """Autograd undoes the scales, so that the small gradients are checked as well as the large."""
    scales = alternating(shape[0], exponent, device).view(shape)

    def rescaled(q, k, **arguments):
        return attention(q=q * scales, k=k / scales, **arguments)

    check(CASE.arguments(device), function=rescaled)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_every_other_row_is_tiny(name, device):
    arguments = CASE.arguments(device)
    arguments[name].detach()[:, ::2] *= 1e-15
    check(arguments)


def test_tiny_values_keep_their_digits_in_rows_that_see_no_others(device):
    arguments = CASE.but(causal=True).arguments(device)
    arguments["v"].detach()[:, :40] *= 1e-15
    arguments["v"].detach()[:, 40:] *= 1e15
    results = check(arguments)
    early = for_reference(arguments) | {name: arguments[name][:, :40] for name in "qkv"}
    expected = accuracy.expect(early, random_dout(arguments)[:, :40])
    require({name: results[name][:, :40] for name in ("out", "dq")}, expected)


def test_each_row_of_the_gradient_has_its_own_scale(device):
    arguments = CASE.arguments(device)
    dout, scales = random_dout(arguments), alternating(CASE.sq, 50, device)[:, None, None]
    dq = check(arguments, dout * scales)["dq"] / scales
    require(dict(dq=dq), accuracy.expect(for_reference(arguments), dout))


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**-20, 2.0**-60])
def test_a_tiny_channel_of_values_keeps_its_digits(scale, device):
    arguments = CASE.arguments(device)
    expected = accuracy.expect(for_reference(arguments), None)
    arguments["v"].detach()[..., 5] *= scale
    results = run(arguments)
    results["out"][..., 5] /= scale
    require(results, expected)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_a_gradient_far_from_one(scale, device):
    arguments = CASE.arguments(device)
    check(arguments, random_dout(arguments) * scale)


def test_large_scores_of_wide_heads_on_the_cpu():
    for seed in range(12):
        case = CASE.but(d=224, h=4, sq=70, scale=3.0, seed=seed)
        check(case.arguments(torch.device("cpu")))


@pytest.mark.parametrize(
    "case",
    [
        CASE.but(d=224, scale=3.0).but(**options)
        for options in (
            dict(sq=2, sk=60),
            dict(sq=1, sk=1500, h=4, hk=2),
            dict(sq=5, sk=70, causal=True, bias="hqk", dropout_p=0.1),
            dict(sq=3, sk=5, d=100, scale=1.0, sinks=True),
            dict(sq=1, sk=200, chosen=40, bias="hqk"),
            dict(sq=130, sk=8, h=1),
        )
    ],
    ids=str,
)
def test_few_large_scores_on_the_cpu(case):
    """Plain's error is often small by chance here, and a large score's rounding would show."""
    for seed in range(30):
        check(case.but(seed=seed).arguments(torch.device("cpu")))
