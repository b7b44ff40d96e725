"""Backward for heads over 256, on Hopper through stored P and dS or with resident operands."""

import math

import torch
from cases import FP16, Case, check, check_case, over, plan_of, random_dout, require_same, run
from test_options import EVERY_OPTION, PACKED

LATENT = Case(d=576, dv=512, h=16, hk=1, causal=True)
STORED = "stored P and dS"


@over(
    [Case(d=264, outer=2, b=2, h=4, hk=2, sq=270, sk=400)],
    [
        {},
        dict(window=(130, 20), layout="bhsd", dlse=True),
        dict(causal=True, q_offset=-140),  # The first queries and the last keys are idle.
        dict(window=(70, 0), q_offset=340),  # The last queries and the first keys are.
        dict(causal=True, q_offset=-300),  # No query sees anything.
        dict(mask="obhqk", pattern="blocks"),
    ],
)
def test_tiles_that_are_hidden(case, gpu):
    check_case(case, gpu)


@over([LATENT.but(h=4, sq=200, sk=330)], [{}, PACKED | dict(hk=1), dict(sq=40)])
def test_latent_heads(case, gpu):
    """The values are a view of the keys."""
    arguments = case.arguments(gpu)
    arguments["v"] = arguments["k"].detach()[..., :512].requires_grad_()
    check(arguments)


@over([EVERY_OPTION.but(d=576, dv=512, **PACKED)])
def test_latent_heads_with_every_option(case, gpu):
    check_case(case, gpu)


@over(
    [
        Case(d=512, h=1, sq=150, sk=8400),  # dQ is summed over chunks.
        Case(d=512, hk=1, sq=4200, sk=8100),  # So are dK and dV.
        Case(d=264, b=35, h=32, hk=16, sq=130, sk=140),  # Whole heads.
        LATENT.but(sq=600),  # Split queries.
        LATENT.but(h=128, sq=800, sk=900),  # And several chunks.
        LATENT.but(h=64, sq=700, sk=1200, window=(200, 0)),  # And keys that no query sees.
    ]
)
def test_chunks_and_splits(case, gpu):
    arguments = case.arguments(gpu)
    plan = plan_of(arguments)
    assert STORED in plan
    assert ("queries split" in plan) == (case.d == LATENT.d)
    dout = random_dout(arguments)
    require_same(check(arguments, dout), run(arguments, dout))


@over([Case(d=512, dtype=FP16, causal=True, sq=130, sk=200)])
def test_what_lies_past_the_last_row_does_not_count(case, device):
    """There q . k is 0, far above these scores, and the neighbouring rows hold NaN."""
    arguments = case.arguments(device)
    for name, mean in dict(q=1, k=-1, v=0).items():
        x = arguments[name].detach() + mean
        padded = torch.cat([x, torch.full_like(x, math.nan)], 1)
        arguments[name] = padded[:, : x.shape[1]].requires_grad_()
    check(arguments)
