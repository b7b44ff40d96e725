"""Latent attention without lists: many heads on one wide key head, which may hold the values."""

import math

import pytest
import torch
from cases import FP8, FP16, Case, check, check_case, fitted, over, random_dout, run, with_lengths

import rapt

LATENT = Case(h=16, hk=1, d=576, dv=512, latent="value_dim")
DECODE = LATENT.but(sq=1, sk=2500, page=64, inference=True)
PREFILL = LATENT.but(sq=150, sk=333, causal=True)


@over(
    [
        DECODE.but(h=8),
        DECODE.but(h=16, sq=2, causal=True, page=16, latent="view"),
        DECODE.but(h=32, sk=1300, d=512, sinks=True, page=None),
        DECODE.but(h=128, sk=300),
        DECODE.but(h=128, sk=300, sq=2, causal=True, d=512, latent=None, dtype=FP16),
        DECODE.but(h=16, cache_dtype=FP8, descale="b"),
        DECODE.but(h=16, deterministic=True, latent=None, page=None),
        DECODE.but(h=16, deterministic=True),
        DECODE.but(h=32, mask="bk", pattern="blocks"),
        DECODE.but(h=24, d=320, dv=256, cache_dtype=FP8, descale="b"),
    ]
)
def test_decoding_on_uneven_caches(case, device):
    """Every slot past a sequence's end holds NaN."""
    case = fitted(case.but(b=5), device)
    lengths = [case.sk, 0, case.sk // 3, 1, min(65, case.sk - 1)]
    arguments = with_lengths(case, lengths, device)
    for x in filter(torch.is_tensor, (arguments["k"], arguments["v"])):
        for sequence, length in enumerate(() if case.page else lengths):
            x[sequence, length:] = math.nan
    check(arguments)
    rapt.check_errors()


def test_decoding_on_one_long_cache(device):
    check_case(fitted(DECODE.but(h=8, sk=17000), device), device)


@over(
    [
        PREFILL.but(h=8, b=2, inference=True),
        PREFILL.but(h=128, sq=21, inference=True, latent="view"),
        PREFILL.but(h=32, d=512, window=(128, 0), sinks=True, inference=True, layout="bhsd"),
        PREFILL.but(b=4, q_side="packed", k_side="used", page=64),
        PREFILL.but(b=4, q_side="packed", k_side="used", page=16, cache_dtype=FP8, descale="1"),
    ]
)
def test_prefill(case, device):
    check_case(fitted(case, device), device)


@over(
    [
        PREFILL,
        PREFILL.but(h=8, causal=False, latent=None, dlse=True),
        PREFILL.but(h=128, sq=21, sk=130, d=512, sinks=True, latent="view"),
        PREFILL.but(h=32, b=3, sq=70, sk=130, d=512, q_side="gaps", k_side="gaps"),
    ]
)
def test_training(case, device):
    check_case(fitted(case, device), device)


@pytest.mark.sanitize
@over(
    [
        DECODE.but(b=3, sk=200, k_side="used"),
        DECODE.but(b=3, h=32, sk=200, k_side="used"),
        PREFILL.but(b=3, sq=9, sk=70, q_side="gaps", k_side="gaps"),
        PREFILL.but(b=2, sq=3, sk=130, k_side="used", page=64),
        PREFILL.but(sq=3, sk=2100, inference=True),  # The keys are split on the host,
        PREFILL.but(sq=3, sk=2100, page=16, latent=None),  # and on the device.
    ]
)
def test_a_few_small_calls(case, device):
    check_case(fitted(case, device), device)


@over([PREFILL.but(sq=3)], [dict(sk=0), dict(sq=0, sk=5), dict(b=0), dict(sk=5, chosen=0)])
def test_empty_tensors(case, device):
    check_case(case, device)


@over([PREFILL.but(h=4, causal=False), PREFILL.but(h=16, sq=5)])
def test_values_with_a_large_mean(case, device):
    """dP and delta then nearly cancel, which takes the rounding residual of every column of O."""
    arguments = fitted(case, device).but(latent=None, sk=1).arguments(device)
    arguments["v"] = (arguments["v"].detach() + 8).requires_grad_()
    results = run(arguments, random_dout(arguments))
    assert results["dq"].abs().max() < 1e-3  # With one key it is 0.


@over(
    [
        PREFILL.but(h=64, sq=450, sk=200, inference=True),  # Each CTA takes several work tiles.
        PREFILL.but(h=24, sq=3, sk=5000, sinks=True),  # The keys are split on the host,
        PREFILL.but(h=40, b=3, sq=2, sk=5000, sinks=True, k_side="used"),  # and on the device.
        LATENT.but(sq=300, sk=9000, chosen=200, causal=True),  # Backward takes lists in windows.
        LATENT.but(h=64, sq=2, sk=2500, chosen=2048, sinks=True),  # Lists are split.
    ]
)
def test_how_the_work_is_divided(case, gpu):
    check_case(case, gpu)
