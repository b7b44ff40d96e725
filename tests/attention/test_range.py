"""Inputs near the ends of their type's range, in each family of kernels.

Multiplying by a power of two rounds nothing. So these tests scale ordinary inputs, scale the
results back, and hold them to the ordinary call's tolerance, which no overflow of plain's widens.
"""

import math

import pytest
import torch
from cases import (
    FP8,
    FP32,
    Case,
    check,
    for_reference,
    over,
    random_dout,
    require,
    require_values,
    run,
)

from rapt import accuracy

# The comments name the forward kernels that a Hopper GPU takes.
FAMILIES = [
    Case(b=3, sq=120),  # short
    Case(sq=300, sk=450),  # hopper/forward
    Case(h=1, sq=70, sk=4200),  # the same, and combine_splits
    Case(b=3, h=8, hk=2, sq=1, sk=1500, inference=True),  # decode
    Case(d=512, h=1, sq=70, sk=300),  # wide
    Case(d=520, h=1, sq=70, sk=300),  # portable in forward
    Case(FP32, sq=130, sk=450),  # float32
    Case(FP32, d=72, sq=130, sk=450),  # portable, in two planes
    Case(FP32, sq=130, sk=450, deterministic=True),  # portable, in three
    Case(FP32, b=3, h=8, hk=2, d=128, sq=1, sk=1500, inference=True),  # decode, by FMAs
]
in_each_family = over(FAMILIES)


def check_scaled(arguments, *, q=0, v=0, dout=0, seed=None):
    """Checks a call with v and dout times 2 to these powers, and q and 1 / k times 2 to `q`."""
    if seed is None and accuracy.learned(arguments):
        seed = random_dout(arguments)
    expected = accuracy.expect(for_reference(arguments), seed)
    scaled = {
        name: (arguments[name].detach() * 2.0**power).requires_grad_(seed is not None)
        for name, power in dict(q=q, k=-q, v=v).items()
    }
    results = run(arguments | scaled, None if seed is None else seed * 2.0**dout)
    powers = dict(out=v, lse=0, dq=v + dout - q, dk=v + dout + q, dv=dout)
    require({name: x.double() / 2.0 ** powers[name] for name, x in results.items()}, expected)


def add_to_scores(arguments, scores):
    """Uses the first channel to add about this much to the scores of each key."""
    q, k = (arguments[name].detach().float() for name in "qk")
    q[..., 0] = 8
    k[..., 0] = scores[:, None] * math.sqrt(q.shape[-1]) / 8
    arguments["q"].detach().copy_(q)
    arguments["k"].detach().copy_(k)
    return arguments


@pytest.mark.parametrize("height", [5, 12, 30])
@in_each_family
def test_huge_values_and_a_late_key_above_the_rest(height, case, device):
    arguments = case.arguments(device)
    keys = torch.arange(arguments["k"].shape[1])
    check_scaled(add_to_scores(arguments, height * (keys == keys[-2])), v=118, dout=-20)


@pytest.mark.parametrize(
    "powers",
    [
        dict(v=-113, dout=8),
        dict(v=-113, dout=110),
        dict(dout=110),
        dict(dout=-110),
        dict(q=-110),
        dict(q=110),
    ],
    ids=lambda powers: ",".join(f"{name}=2^{power}" for name, power in powers.items()),
)
@in_each_family
def test_inputs_far_from_one(powers, case, device):
    check_scaled(case.arguments(device), **powers)


@over(FAMILIES[:6])
def test_bfloat16_values_near_the_smallest(case, device):
    arguments = case.but(inference=True).arguments(device)
    arguments["v"] = (arguments["v"] * 2.0**-119).double().mul(2.0**119).bfloat16()
    check_scaled(arguments, v=-119)


def on_a_grid(x):
    """Multiples of 1/8, which stay exact as subnormals."""
    return x.mul_(8).round_().div_(8)


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
@over([*FAMILIES[:2], Case(sq=70, sk=90, d=40, hk=1)])
def test_a_subnormal_column_with_a_huge_partner(name, case, device):
    """The first column of `name` is scaled by 2^-126, and that of its partner by 2^126."""
    arguments = case.arguments(device)
    tensors = {n: arguments[n].detach() for n in "qkv"} | dict(dout=random_dout(arguments))
    partner = dict(q="k", k="q", v="dout", dout="v")[name]
    small = on_a_grid(tensors[name][..., 0].clamp_(-0.875, 0.875))
    large = tensors[partner][..., 0].clamp_(-2, 2)
    expected = accuracy.expect(for_reference(arguments), tensors["dout"])
    small.mul_(2.0**-126)
    large.mul_(2.0**126)
    results = run(arguments, tensors["dout"])
    # The results' own first columns may be out of range.
    for result in ("out", "dq", "dk", "dv"):
        results[result][..., 0] = expected[result].value[..., 0]
    require(results, expected)


@pytest.mark.parametrize("powers", [(-126, 0), (0, -126), (-63, -63)], ids=str)
@over([case.but(inference=True) for case in FAMILIES[:4]])
def test_subnormal_products_under_a_huge_scale(powers, case, device):
    arguments = case.arguments(device)
    q, k = (on_a_grid(arguments[name]) for name in "qk")
    expected = accuracy.expect(for_reference(arguments), None)
    scaled = dict(q=q * 2.0 ** powers[0], k=k * 2.0 ** powers[1], scale=2.0**123)
    require(run(arguments | scaled), expected)


@pytest.mark.parametrize("powers", [dict(dout=-126, v=100), dict(q=-60, dout=-64)], ids=str)
@over([Case(sq=70, sk=4), Case(h=1, sq=1600, sk=250)])
def test_gradients_whose_terms_are_subnormal(powers, case, device):
    arguments = case.arguments(device)
    check_scaled(arguments, seed=on_a_grid(random_dout(arguments)), **powers)


@pytest.mark.sanitize
@over(
    [Case(), Case(d=256), Case(FP32), Case(deterministic=True)],
    [dict(h=1, sq=70, sk=2100)],
)
def test_dq_is_summed_over_tiles_of_keys_that_add_subnormals(case, device):
    """dq is about 2^-124, and a tile of keys adds far less than that."""
    arguments = case.arguments(device)
    on_a_grid(arguments["k"].detach())
    arguments["v"].detach().mul_(16)
    check_scaled(arguments, q=120, v=-4)


@in_each_family
def test_long_sums_of_values_near_the_largest(case, device):
    arguments = case.arguments(device)
    arguments["v"].detach().add_(8)
    check_scaled(arguments, v=124, dout=-30)


@pytest.mark.parametrize("v", [-119, 0, 124])
@over([Case(b=1, sq=200, sk=3000, deterministic=True)], [{}, dict(dropout_p=0.1), dict(mask="qk")])
def test_scores_that_keep_jumping(v, case, gpu):
    """Each jump makes a warp rescale, and take spare room unless its values are tiny."""
    arguments = case.but(inference=v != 0).arguments(gpu)
    arguments["v"].detach().copy_((arguments["v"].detach() * 2.0**-119).double() * 2.0**119)
    keys = torch.arange(case.sk, device=gpu)
    check_scaled(add_to_scores(arguments, 12.0 * (keys // 400) * (keys % 400 == 7)), v=v)


@pytest.mark.parametrize(
    ("scores", "v"),
    [("flat", 124), ("flat", -119), ("masked", 124), ("plateau", 124), ("stairs", 124)],
)
@over(
    [
        Case(b=1, h=1, hk=1, sq=70, sk=150_000),  # hopper/forward, split
        Case(b=1, h=1, hk=1, sq=70, sk=150_000, deterministic=True),
        Case(b=1, h=1, hk=1, sq=1, sk=150_000),  # decode
        Case(b=1, h=1, hk=1, sq=20, sk=70_000, d=264, deterministic=True),  # wide
    ]
)
def test_rows_whose_probabilities_add_up_to_more_than_the_headroom(scores, v, case, gpu):
    arguments = case.but(inference=True).arguments(gpu)
    keys = torch.arange(case.sk, device=gpu)
    arguments["q"].zero_()
    arguments["v"].mul_(0.25).add_(14).clamp_(max=15)
    if scores == "masked":
        arguments["bias"] = torch.full((1, 1, 1, case.sk), -(2.0**30), device=gpu)
    elif scores == "plateau":  # Too low to move the row maximum, and most of the row.
        add_to_scores(arguments, 9.0 * (keys >= 1000))
    elif scores == "stairs":  # Likewise, again and again.
        add_to_scores(arguments, 8.0 * (keys // 1024 % 16) * (keys % 1024 < 8))
    check_scaled(arguments, v=v)


@over([Case(sq=300, causal=True), Case(FP32, sq=300, causal=True)])
def test_huge_values_leave_the_rows_that_see_only_tiny_ones_alone(case, device):
    arguments = case.arguments(device)
    arguments["v"].detach().add_(8)
    expected = accuracy.expect(for_reference(arguments), None)["out"]
    arguments["v"].detach()[:, :40] *= 2.0**-110
    arguments["v"].detach()[:, 40:] *= 2.0**124
    out = run(arguments)["out"]
    assert out.isfinite().all(), f"rows {(~out.isfinite()).nonzero()[:, 1].unique()} are not finite"
    early = accuracy.Expected(expected.value[:, :40], expected.tolerance[:, :40])
    require(dict(out=out[:, :40] * 2.0**110), dict(out=early))


@in_each_family
def test_infinite_and_nan_sinks(case, device):
    """A softmax over +inf or NaN is NaN, in that head alone. A sink of -inf is no sink."""
    arguments = case.but(h=4, hk=4, sinks=True).arguments(device)
    sinks = arguments["sinks"].detach()
    sinks[2] = -math.inf
    dout = None if case.inference else random_dout(arguments)
    expected = accuracy.expect(for_reference(arguments), dout)
    sinks[0], sinks[1] = math.inf, math.nan
    results = run(arguments, dout)

    numbers = {}
    for name, x in results.items():
        axis = dict(lse=1, dsinks=0).get(name, 2)
        for head, sink in enumerate(["+inf", "NaN"]):
            if count := int((~x.select(axis, head).isnan()).sum()):
                numbers[f"{name} under a sink of {sink}"] = count
        x.narrow(axis, 0, 2).copy_(expected[name].value.narrow(axis, 0, 2))
    assert not numbers, f"so many elements are not NaN: {numbers}"
    require(results, expected)


@pytest.mark.parametrize(("first", "last"), [(-300, 300), (300, -300)])
@over([Case(FP8, d=128, sq=200, sk=2048)], [dict(deterministic=True), dict(sq=1)])
def test_fp8_scores_that_climb_or_fall(first, last, case, device):
    check(add_to_scores(case.arguments(device), torch.linspace(first, last, case.sk)))


GRADIENT_CASES = [
    Case(FP32),
    Case(FP32, d=72, b=4, h=4, hk=2, sq=130, q_side="packed", k_side="packed", causal=True),
    Case(FP32, d=7, sq=130, mask="qk", bias="hqk", sinks=True, dropout_p=0.2),
]


@over(GRADIENT_CASES)
def test_each_column_of_the_gradient_has_its_own_scale(case, device):
    arguments = case.arguments(device)
    dout = random_dout(arguments)
    scales = torch.linspace(0, -40, case.d, device=device).round().exp2()
    dv = check(arguments, dout * scales)["dv"] / scales
    require(dict(dv=dv), accuracy.expect(for_reference(arguments), dout))


def test_a_huge_column_of_the_gradient_that_meets_only_zeros(device):
    arguments = Case(FP32).arguments(device)
    arguments["v"].detach()[..., 0] = 0
    dout = random_dout(arguments)
    dout[..., 0] *= 2.0**40
    check(arguments, dout)


def test_a_wide_gradient_meets_the_probabilities_that_forward_had(device):
    """Each query sees one key, whose probability is 1 however its large score is rounded."""
    arguments = Case(FP32, window=(0, 0), scale=100.0).arguments(device)
    dout = random_dout(arguments)
    dout[..., 5] *= 2.0**-40
    require_values(run(arguments, dout), roundings=4, dv=dout)
