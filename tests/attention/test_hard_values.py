"""Empty rows, extreme scores and rounding: inputs on which fused kernels tend to go wrong."""

import math

import pytest
import torch
from cases import (
    BF16,
    FP16,
    FP32,
    Case,
    attention,
    check,
    filled,
    for_reference,
    integers,
    mean_value,
    over,
    random_dlse,
    random_dout,
    require,
    require_finite,
    require_same,
    require_values,
    run,
)

import rapt
from rapt import accuracy, reference

# Sums are made in float32, so only a float32 result shows more than its own rounding.
SUM_ROUNDINGS = {BF16: 1, FP32: 16}


@pytest.fixture(params=[BF16, FP32], ids=str)
def dtype(request):
    return request.param


def as_bias(mask, dtype):
    return torch.where(mask, 0, -math.inf).to(dtype).requires_grad_()


@pytest.mark.parametrize("sq", [3, 70])
def test_an_empty_row_ignores_the_gradient_of_its_lse(sq, device):
    """Merging two LSEs of -inf with `logaddexp` sends NaN back."""
    arguments = Case(sq=sq, sk=70, mask="qk", bias="qk", deterministic=True).arguments(device)
    arguments["mask"][..., 1, :] = False
    dlse = random_dlse(arguments)
    clean = check(arguments, dlse=dlse)
    dlse[..., 1] = math.nan
    require_same(run(arguments, random_dout(arguments), dlse), clean)


def seen_keys(case, device):
    """The keys that each query sees, read from the output with q = 0 and V the identity."""
    arguments = filled(case.arguments(device), q=0, v=torch.eye(case.sk, case.d)[:, None])
    return [row.nonzero().flatten().tolist() for row in check(arguments)["out"][0, :, 0]]


@pytest.mark.parametrize("hidden_by", ["mask", "bias"])
def test_rows_with_no_visible_key(hidden_by, dtype, device):
    arguments = Case(dtype, sq=70, mask="hqk").arguments(device)
    arguments["mask"][:, :, [0, 69]] = False
    if hidden_by == "bias":
        arguments["bias"] = as_bias(arguments.pop("mask"), torch.bfloat16)
    results = check(arguments)
    rows = {name: results[name][:, [0, 69]] for name in ("out", "dq")}
    require_same(rows | {"lse": results["lse"][..., [0, 69]]}, dict(out=0, dq=0, lse=-math.inf))
    if hidden_by == "bias":
        assert not results["dbias"][:, :, [0, 69]].any()


@pytest.mark.parametrize("sq", [1, 200])
def test_only_the_last_key_is_visible(sq, device):
    arguments = Case(sq=sq, sk=1000, mask="k").arguments(device)
    results = check(filled(arguments, mask=torch.arange(1000) == 999))
    require_same(results, dict(out=arguments["v"][:, 999:]))


def test_merging_empty_results(device):
    real = run(Case(sq=9).arguments(device))
    out, lse = torch.zeros_like(real["out"]), torch.full_like(real["lse"], -math.inf)
    merged = rapt.merge([out, out], [lse, lse])
    require_same(dict(out=merged[0], lse=merged[1]), dict(out=0, lse=-math.inf))
    merged = rapt.merge([out, real["out"]], [lse, real["lse"]])
    require_same(dict(out=merged[0], lse=merged[1]), real)


@pytest.mark.parametrize("value", [torch.finfo(FP32).min, -1e9])
def test_the_most_negative_bias_is_a_number(value, device):
    arguments = Case(sq=1, sk=8, bias="hqk", bias_dtype=FP32).arguments(device)
    dout = random_dout(arguments)
    results = run(filled(arguments, q=0, bias=value), dout)
    require_values(results, out=mean_value(arguments), lse=value, dv=dout / 8)
    require_finite(results)


def test_a_masked_key_weighs_nothing_beside_very_negative_scores(device):
    arguments = Case(sq=4, mask="k").arguments(device)
    results = check(filled(arguments, q=32, k=-32, mask=[True, True, True, False]))
    require_values(results, out=mean_value(arguments, slice(3)))
    assert not results["dv"][:, 3].any()


@pytest.mark.parametrize("dtype", [torch.bool, FP16, FP32], ids=str)
def test_a_pattern_means_the_same_in_any_type(dtype, device):
    def retyped(mask, **arguments):
        option = dict(mask=mask) if dtype == torch.bool else dict(bias=as_bias(mask, dtype))
        return attention(**arguments, **option)

    check(Case(dtype=FP16, sq=200, mask="hqk").arguments(device), function=retyped)


def test_causal_alignment(device):
    case = Case(causal=True, sq=2, sk=6)
    assert seen_keys(case, device) == [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5]]
    assert seen_keys(case.but(q_offset=0), device) == [[0], [0, 1]]
    assert seen_keys(case.but(sq=7, sk=3), device) == [[], [], [], [], [0], [0, 1], [0, 1, 2]]


def test_window_edges(device):
    assert seen_keys(Case(sq=12, sk=12, window=(3, 0)), device)[10] == [7, 8, 9, 10]
    assert seen_keys(Case(sq=6, sk=2, window=(None, 3)), device) == [[], [0], *[[0, 1]] * 4]
    assert seen_keys(Case(sq=6, sk=2, window=(None, 2**31 - 1)), device) == [[0, 1]] * 6


@pytest.mark.parametrize(
    ("q", "k", "sk"), [(98304, 98304, 3), (98304, 98304, 300), (32, -32, 65), (32, -32, 321)]
)
def test_huge_equal_scores(q, k, sk, dtype, device):
    arguments = filled(Case(dtype, sq=sk).arguments(device), q=q, k=k)
    dout = random_dout(arguments)
    results = run(arguments, dout)
    dv = dout.double().mean(1, keepdim=True)
    expected = dict(out=mean_value(arguments), lse=8 * q * k + math.log(sk), dv=dv)
    require_values(results, roundings=SUM_ROUNDINGS[dtype], **expected)
    require_finite(results)


@pytest.mark.parametrize(
    "scores",
    [torch.linspace(-300, 300, 2048), torch.linspace(300, -300, 2048), 200 * torch.eye(2048)[2040]],
    ids=["rising", "falling", "spike"],
)
def test_scores_that_climb_or_fall(scores, dtype, device):
    arguments = Case(dtype, sq=200, sk=2048).arguments(device)
    arguments["q"].detach()[..., 0] = 8
    arguments["k"].detach()[..., 0] = scores[:, None]
    check(arguments)


def test_scale_zero_averages_the_visible_values(dtype, device):
    arguments = Case(dtype, sq=5, causal=True, scale=0.0).arguments(device)
    means = torch.cat([mean_value(arguments, slice(i + 1)) for i in range(5)], 1)
    require_values(check(arguments), roundings=SUM_ROUNDINGS[dtype], out=means, dq=0, dk=0)


@pytest.mark.parametrize("sq", [5, 333])
def test_a_negative_scale_negates_the_queries(sq, dtype, device):
    arguments = Case(dtype, sq=sq, causal=True, scale=-0.5).arguments(device)
    negated = run(dict(arguments, q=-arguments["q"], scale=0.5))
    require_values(check(arguments), roundings=SUM_ROUNDINGS[dtype], **negated)


@pytest.mark.parametrize("pairs", [1, 256])
def test_backward_does_not_build_on_the_rounded_output(pairs, device):
    """The exact output is 257, which rounds to 256; a row term taken from that gives dq = 8."""
    channel = torch.eye(64)[0]
    values = torch.tensor([256, 258] * pairs)[:, None, None] * channel
    arguments = Case(sq=1, sk=2 * pairs, scale=1.0).arguments(device)
    arguments = filled(arguments, q=0, k=8 * channel, v=values)
    dout = channel.to(arguments["q"]).expand(1, 1, 2, 64)
    require_values(check(arguments, dout), dq=0)


def nearly_one_hot(case, others, device):
    """The first key has all but `others` of each row. Keys past the eighth are masked."""
    bias = torch.full([case.sk], -math.inf)
    bias[:8] = math.log(7 / others) * torch.eye(8)[0]
    arguments = filled(case.but(h=1, d=16, bias="k").arguments(device), bias=bias)
    arguments["q"].detach().mul_(0.3)
    if case.sinks:
        arguments["sinks"].detach().zero_()
    return arguments


@pytest.mark.parametrize("others", [1e-5, 3e-5])
@over(
    [
        *(Case(sk=sk, dropout_p=p) for sk in (8, 300) for p in (0.0, 0.3)),
        Case(sk=300, deterministic=True),
        Case(sk=300, sinks=True, dlse=True),
    ]
)
def test_one_row_whose_other_keys_hold_little_weight(case, others, device):
    """Its gradient is as small as the error of a 15-bit output."""
    for seed in range(30):
        arguments = nearly_one_hot(case.but(sq=1, seed=seed), others, device)
        dout = random_dout(arguments)
        dlse = random_dlse(arguments) * others if case.dlse else None
        results = run(arguments, dout, dlse)
        expected = accuracy.expect(for_reference(arguments), dout, dlse)
        require({name: results[name] for name in ("dq", "dk")}, expected)


@pytest.mark.sanitize
def test_such_a_row_has_the_same_bits_in_any_batch(device):
    batch = nearly_one_hot(Case(b=12, sq=70, sk=300, deterministic=True), 1e-5, device)
    batch["seqlens_q"] = integers([70, 1, 9, 8, 0, 1] * 2, device)
    dout = random_dout(batch)
    together = run(batch, dout)
    for index, rows in enumerate(batch["seqlens_q"].tolist()[:4]):
        own = dict(q=(index, slice(rows)), k=index, v=index)
        alone = {name: batch[name][at][None].detach().requires_grad_() for name, at in own.items()}
        results = run(batch | alone | dict(seqlens_q=None), dout[None, index, :rows])
        part = {f"d{name}": together[f"d{name}"][at][None] for name, at in own.items()}
        require_same(results, part)


@pytest.mark.parametrize("data", ["shifted keys", "shifted values and tied scores"])
def test_errors_are_unbiased_on_data_unlike_noise(data, dtype, device, record_property):
    """With tied scores, two equal rows hold a head's whole error in dk and dv, so it takes many
    heads to average chance out. Over two, even the plain formula fails on one seed in 25."""
    arguments = Case(dtype, sq=512, h=16).arguments(device)
    q, k, v = (arguments[name].detach() for name in "qkv")
    if data == "shifted keys":
        k += 20
    else:
        v += 4
        q[..., 0] = 8
        k[:, 7, :, 0] = 12
        k[:, 400] = k[:, 7]
    dout = random_dout(arguments)
    results = check(arguments, dout)
    expected = accuracy.expect(for_reference(arguments), dout)
    plain = accuracy.evaluate(reference.attention, for_reference(arguments), dout)
    for name in ("out", "dq", "dk", "dv"):
        ours, theirs = (x[name].double() - expected[name].value for x in (results, plain))
        record_property(name, f"error {ours.abs().max():.3g}, plain {theirs.abs().max():.3g}")
        drift, allowed = ours.mean().item(), theirs.abs().mean().item() / 4
        assert abs(drift) <= allowed, f"{name} is off by {drift:.3g} on average"


def test_sums_over_heads_stay_in_float32(device):
    arguments = Case(h=8, hk=1, sq=1).arguments(device)
    dout = torch.tensor([256, 1, 1, 1, 1, 1, 1, 0]).to(arguments["q"])[:, None].expand(1, 1, 8, 64)
    require_same(run(arguments, dout), dict(dv=262))


@pytest.mark.parametrize("axis", ["b", "h", "sq"])
def test_sums_over_broadcast_bias_axes_stay_in_float32(axis, device):
    channel = torch.eye(64)[0]
    arguments = Case(h=1, sq=1, sk=2, bias="k").but(**{axis: 8}).arguments(device)
    arguments = filled(arguments, q=0, bias=0, v=torch.tensor([2, -2])[:, None, None] * channel)
    dout = torch.tensor([256, 1, 1, 1, 1, 1, 1, 0])[:, None] * channel
    results = run(arguments, dout.to(arguments["q"]).view(arguments["q"].shape))
    require_same(results, dict(dbias=[262, -262]))
