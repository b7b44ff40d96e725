"""Paths of Hopper's backward pass that only large or wide problems take."""

import torch
from cases import FP16, FP32, Case, check, over, plan_of, random_dout, require_same, run

MANY = dict(b=40, h=8, hk=4, sq=410, sk=570)


@over(
    [Case(**MANY), Case(d=128, **MANY)],
    [{}, dict(window=(100, 30), layout="bhsd"), dict(q_side="gaps", k_side="gaps", causal=True)],
)
def test_rows_prepared_beside_the_main_kernel(case, gpu):
    arguments = case.arguments(gpu)
    assert "overlaps its preprocessing" in plan_of(arguments)
    check(arguments)


@over([Case(deterministic=True, causal=True, **MANY)])
def test_the_bits_do_not_depend_on_when_rows_are_prepared(case, gpu):
    arguments = case.arguments(gpu)
    alone = arguments | {name: arguments[name][-1:].detach().requires_grad_() for name in "qkv"}
    assert "overlaps its preprocessing" in plan_of(arguments)
    assert "overlaps its preprocessing" not in plan_of(alone)
    dout = random_dout(arguments)
    last = {name: x[-1:] for name, x in run(arguments, dout).items()}
    require_same(run(alone, dout[-1:]), last)


@over([Case(d=160, dtype=FP16), Case(d=192, dv=128, causal=True)], [dict(b=3, sq=500, sk=450)])
def test_wide_heads_in_one_launch(case, gpu):
    arguments = case.arguments(gpu)
    assert "launch of its own" not in plan_of(arguments)
    check(arguments)


@over([Case(b=2, sq=300, sk=450), Case(b=2, sq=300, sk=450, d=128)])
def test_huge_scores_in_some_tiles_of_queries(case, gpu):
    """Their offsets cannot ride in the products, as those of the other tiles do."""
    arguments = case.arguments(gpu)
    arguments["q"].detach()[:, [70, -1]] *= 100
    check(arguments)


SHARED = Case(b=96, sq=300, sk=380, d=32, bias="hqk", bias_dtype=FP32, mask="bk")
SUMS_BIAS = "also sums a bias's gradient"


@over(
    [
        SHARED,
        SHARED.but(sq=333, sk=571, causal=True, layout="bhsd"),
        SHARED.but(outer=2, b=25, h=4, hk=2, bias="oqk", mask="qk", dtype=FP16),
        SHARED.but(b=3, h=32, hk=1, bias="bqk"),  # The queries are split.
        SHARED.but(bias="bk", bias2="hqk", bias_dtype=None, mask=None, dropout_p=0.1),
    ]
)
def test_a_shared_bias_is_summed_in_the_main_kernel(case, gpu):
    arguments = case.arguments(gpu)
    assert SUMS_BIAS in plan_of(arguments)
    assert SUMS_BIAS not in plan_of(arguments | dict(deterministic=True))
    check(arguments)


def test_a_summed_bias_gradient_keeps_subnormal_terms(gpu):
    """Every other sequence adds only zeros, which must not flush the sums either."""
    arguments = SHARED.arguments(gpu)
    assert SUMS_BIAS in plan_of(arguments)
    dout = (random_dout(arguments) * 8).round() / 8
    dout[::2] = 0
    usual = run(arguments, dout)["dbias"].double()
    tiny = run(arguments, dout * 2.0**-122)["dbias"].double() * 2.0**122
    torch.testing.assert_close(tiny, usual, rtol=0, atol=2**-9 * float(usual.abs().max()))


@over(
    [Case(d=32), Case(d=64, dtype=FP16, dropout_p=0.1), Case(d=64, b=48), Case(d=128, hk=1)],
    [dict(sq=301, sk=376, bias="bhqk")],
)
def test_an_unshared_bias_gradient_is_stored_by_the_main_kernel(case, gpu):
    arguments = case.arguments(gpu)
    assert "also stores a bias's gradient" in plan_of(arguments)
    check(arguments)
    bias = arguments["bias"].detach().mT.contiguous().mT.requires_grad_()
    check(arguments | dict(bias=bias))
