"""Paths of Hopper's backward pass that only large or wide problems take."""

from cases import FP16, Case, check, over, plan_of, random_dout, require_same, run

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
