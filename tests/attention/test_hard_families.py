"""The hard cases again, at the sizes that reach each family of kernels.

test_hard_values.py and test_hard_memory.py state each case at its smallest, which only the kernels
for short sequences would meet.
"""

import math

import pytest
import torch
from cases import (
    BF16,
    FP32,
    Case,
    check,
    filled,
    for_reference,
    mean_value,
    misaligned,
    over,
    random_dout,
    require,
    require_finite,
    require_same,
    require_values,
    run,
)

from rapt import accuracy

DECODE = dict(b=3, h=8, hk=2, sk=1500, inference=True)
FAMILIES = [
    Case(b=140, sq=24, sk=24),  # With lengths, it takes this many to reach the short kernels.
    Case(b=3, sq=120, sk=120),
    Case(b=3, sq=300, sk=78),
    Case(b=3, sq=300, sk=450),
    Case(b=3, sq=300, sk=450, d=128),
    Case(sq=1, **DECODE),
    Case(sq=3, d=128, **DECODE),
]
in_each_family = over(FAMILIES)


def dout_of(case, arguments):
    return None if case.inference else random_dout(arguments)


def for_each_query_head(case, x):
    return x.repeat_interleave(case.h // (case.hk or case.h), 2)


@in_each_family
def test_rows_that_see_no_key_or_only_the_last(case, device):
    arguments = case.but(mask="bhqk").arguments(device)
    arguments["mask"][0, :, [0, -1]] = False
    arguments["mask"][1] = torch.arange(case.sk) == case.sk - 1
    results = check(arguments)
    empty = dict(out=results["out"][0, [0, -1]], lse=results["lse"][0, :, [0, -1]])
    require_same(empty, dict(out=0, lse=-math.inf))
    last = for_each_query_head(case, arguments["v"])[1, -1]
    require_same(dict(out=results["out"][1]), dict(out=last))


@in_each_family
def test_the_most_negative_bias_is_a_number(case, device):
    value = torch.finfo(FP32).min
    arguments = filled(case.but(bias="hqk", bias_dtype=FP32).arguments(device), q=0, bias=value)
    dout = dout_of(case, arguments)
    results = run(arguments, dout)
    require_values(results, out=for_each_query_head(case, mean_value(arguments)), lse=value)
    require_finite(results)
    if dout is not None:
        require_values(results, dv=dout.double().sum(1, keepdim=True) / case.sk)


@pytest.mark.parametrize(("q", "k"), [(98304, 98304), (32, -32)])
@in_each_family
def test_huge_equal_scores(q, k, case, device):
    arguments = filled(case.arguments(device), q=q, k=k)
    results = run(arguments, dout_of(case, arguments))
    lse = math.sqrt(case.d) * q * k + math.log(case.sk)
    require_values(results, out=for_each_query_head(case, mean_value(arguments)), lse=lse)
    require_finite(results)


@in_each_family
def test_scores_that_climb_fall_or_jump(case, device):
    arguments = case.arguments(device)
    ramp = torch.linspace(-300, 300, case.sk)
    scores = torch.stack([ramp, -ramp, 200.0 * (torch.arange(case.sk) == case.sk - 2)])
    arguments["q"].detach()[..., 0] = math.sqrt(case.d)
    arguments["k"].detach()[:3, ..., 0] = scores[..., None]
    check(arguments)


@pytest.mark.parametrize("scale", [0.0, -0.5])
@in_each_family
def test_odd_scales(scale, case, device):
    check(case.but(scale=scale, causal=True).arguments(device))


@over([case for case in FAMILIES if not case.inference])
def test_backward_does_not_build_on_the_rounded_output(case, device):
    """The exact output is 257, which rounds to 256; a row term taken from that gives dq = 8."""
    channel = torch.eye(case.d)[0]
    values = torch.tensor([256, 258] * (case.sk // 2))[:, None, None] * channel
    arguments = filled(case.but(scale=1.0).arguments(device), q=0, k=8 * channel, v=values)
    dq = run(arguments, channel.to(arguments["q"]).expand_as(arguments["q"]))["dq"]
    # Unless the keys number a power of two, their weights are rounded, and do not cancel exactly.
    assert dq.abs().max() < 1 / 16


@pytest.mark.parametrize("sq", [8, 120, 4096])
def test_sums_over_queries_stay_in_float32(sq, device):
    arguments = Case(h=1, sq=sq, sk=1).arguments(device)
    dout = torch.zeros_like(arguments["q"])
    dout[0, :: sq // 8] = torch.tensor([256, 1, 1, 1, 1, 1, 1, 0])[:, None, None]
    require_same(run(arguments, dout), dict(dv=262))


@in_each_family
def test_unused_slots_are_never_read(case, device):
    arguments = case.arguments(device)
    lengths = torch.tensor([1, case.sk // 2 + 1, case.sk - 3, 0, 9], device=device)
    lengths = arguments["seqlens_k"] = lengths.repeat(case.b)[: case.b]
    dout = dout_of(case, arguments)
    expected = accuracy.expect(for_reference(arguments), dout)
    for name in "kv":
        unused = torch.arange(case.sk, device=device) >= lengths[:, None]
        arguments[name].detach()[unused] = math.nan
    require(run(arguments, dout), expected)


@pytest.mark.parametrize("axis", [0, 2], ids=["sequence", "head"])
@in_each_family
def test_nan_stays_in_its_own_sequence_or_head(axis, case, device):
    arguments = case.arguments(device)
    dout = dout_of(case, arguments)
    expected = accuracy.expect(for_reference(arguments), dout)

    def spoiled(x, axis=axis):
        return x.detach().chunk(case.b if axis == 0 else 2, axis)[1]

    for x in (dout, *(arguments[name] for name in "qkv")):
        if x is not None:
            spoiled(x).fill_(math.nan)
    results = run(arguments, dout)
    for name, x in results.items():
        along = min(axis, 1) if name == "lse" else axis
        spoiled(x, along).copy_(spoiled(expected[name].value, along))
    require(results, expected)


@in_each_family
def test_a_masked_key_may_hold_nan(case, device):
    arguments = case.but(mask="bhqk").arguments(device)
    arguments["mask"][..., [3, -1]] = False
    clean = run(arguments)
    arguments["k"].detach()[:, [3, -1]] = math.nan
    require_same(run(arguments), clean)


@in_each_family
@pytest.mark.usefixtures("much_memory")
def test_offsets_beyond_32_bits(case, device):
    arguments = case.but(b=3).arguments(device)
    arguments["dout"] = dout_of(case, arguments)
    stride = 2**30 + 2**10
    storage = torch.empty(2 * stride + 2**21, dtype=BF16, device=device)
    for slot, name in enumerate(["q", "k", "v", "dout"]):
        if (x := arguments[name]) is not None:
            spread = storage.as_strided(x.shape, (stride, *x.stride()[1:]), slot * 2**19).detach()
            arguments[name] = spread.copy_(x.detach()).requires_grad_(x.requires_grad)
    dout = arguments.pop("dout")
    check(arguments, dout)


@in_each_family
def test_a_call_that_differs_only_in_alignment(case, device):
    arguments = case.arguments(device)
    aligned = check(arguments)
    for name in "qkv":
        x = arguments[name]
        results = run(arguments | {name: misaligned(x.detach()).requires_grad_(x.requires_grad)})
        require_same(results, dict(out=aligned["out"]))
