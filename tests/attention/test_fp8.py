"""fp8 queries, keys and values, and an fp8 cache under 16-bit queries."""

import math

import pytest
import torch
from cases import (
    BF16,
    FP8,
    FP16,
    Case,
    check,
    check_case,
    for_reference,
    over,
    plan_of,
    require,
    require_same,
    require_values,
    run,
    with_lengths,
)

import rapt
from rapt import accuracy

ALL_FP8 = Case(dtype=FP8, b=2, h=4, hk=2, d=128, descale="bh")
CACHE = ALL_FP8.but(dtype=BF16, cache_dtype=FP8, sq=1, sk=700, k_side="used")

# A GPU gives so few queries over many keys to the decode kernel, unless the call is deterministic.
on_both_kernels = pytest.mark.parametrize("deterministic", [False, True])


@over(
    [ALL_FP8.but(d=d) for d in (64, 128, 256)],
    [{}, dict(sq=1, sk=129), dict(sq=257, sk=31), dict(sq=700, causal=True)],
)
def test_lengths(case, device):
    check_case(case, device)


@over([ALL_FP8, CACHE], [dict(d=8), dict(d=40), dict(d=96), dict(d=192, dv=128), dict(d=512)])
def test_head_sizes(case, device):
    check_case(case, device)


@pytest.mark.sanitize
@over(
    [
        ALL_FP8.but(b=5, q_side="packed", k_side="gaps", causal=True),
        ALL_FP8.but(b=5, q_side="used", k_side="used", layout="bhsd"),
        ALL_FP8.but(b=5, sq=100, sk=400, k_side="used", page=16, causal=True),
    ]
)
def test_ragged_batches(case, device):
    check_case(case, device)


@over(
    [
        ALL_FP8.but(window=(90, 5), softcap=4.0, sinks=True),
        ALL_FP8.but(mask="qk", bias="hqk", alibi="h", dropout_p=0.2),
        ALL_FP8.but(d=64, hk=4, crowded=True, causal=True, descale=None),
        ALL_FP8.but(outer=2, descale="b", scale=-0.1),
        CACHE.but(dtype=FP16, descale="h", softcap=4.0),
        CACHE.but(dtype=FP16, sq=200, causal=True, descale="1"),
        CACHE.but(sq=200, k_side="packed", descale=None),
        CACHE.but(b=1, sk=9000),
    ]
)
def test_options(case, device):
    check_case(case, device)


@over([ALL_FP8, CACHE])
def test_each_scale_alone_and_in_every_shape(case, device):
    arguments = case.arguments(device)
    full = arguments["descale"][0]
    check(arguments | dict(descale=(full[0, 0], None, None)))
    check(arguments | dict(descale=(None, -full[0], None)))
    check(arguments | dict(descale=(None, None, full.mT)))
    check(arguments | dict(descale=(None, full * 0, full[:, :1])))


@over([ALL_FP8, CACHE.but(k_side="fixed"), CACHE.but(dtype=FP16, k_side="fixed")])
def test_tensors_that_fill_the_range_of_fp8(case, device):
    arguments = case.arguments(device)
    scales = []
    for name in "qkv":
        x = arguments[name]
        scale = x.float().abs().max() / 448 if x.dtype == FP8 else torch.ones((), device=device)
        arguments[name] = (x.float() / scale).clamp(-448, 448).to(x.dtype)
        scales.append(scale)
    check(arguments | dict(descale=scales))


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("dtype", [FP8, BF16, FP16], ids=str)
def test_every_value_is_read_exactly(dtype, rows, device):
    values = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(0)
    v = values.view(2, 1, 1, 128).to(device, FP8)
    q, k = (torch.zeros(2, n, 1, 128, device=device) for n in (rows, 1))
    out = run(dict(q=q.to(dtype), k=k.to(FP8), v=v))["out"]
    assert out.dtype == (BF16 if dtype == FP8 else dtype)
    require_same(dict(out=out), dict(out=v.float()))


@on_both_kernels
def test_a_long_flat_row_is_not_rounded_away(deterministic, device):
    q, k = (torch.zeros(1, n, 1, 128, device=device).to(FP8) for n in (200, 20000))
    v = torch.full(k.shape, 3.0, device=device).to(FP8)
    require_values(
        run(dict(q=q, k=k, v=v, deterministic=deterministic)), out=3, lse=math.log(20000)
    )


@on_both_kernels
@pytest.mark.parametrize("place", [0, 1999])
def test_one_key_far_above_the_rest(place, deterministic, device):
    arguments = ALL_FP8.but(sq=200, sk=2000, descale=None).arguments(device)
    q, k = arguments["q"].float(), arguments["k"].float()
    q[..., 0], k[..., 0] = 8, 0
    k[:, place, :, 0] = 10
    check(arguments | dict(q=q.to(FP8), k=k.to(FP8), deterministic=deterministic))


@on_both_kernels
def test_a_long_sum_of_values_with_a_large_mean_does_not_drift(deterministic, device):
    arguments = ALL_FP8.but(b=1, h=1, hk=1, sq=130, sk=20000, descale=None).arguments(device)
    arguments["v"] = (arguments["v"].float() + 4).to(FP8)
    check(arguments | dict(deterministic=deterministic))


@on_both_kernels
def test_an_attention_sink_does_not_flush_the_other_keys(deterministic, device):
    """Each of them weighs e^-14 of the first, and only they have values."""
    q, k, v = (torch.zeros(1, n, 1, 128, device=device) for n in (130, 8001, 8001))
    q[..., ::16], k[:, 0, :, ::16], v[:, 1:] = 1, 14 / 8, 64
    results = run(
        dict(q=q.to(FP8), k=k.to(FP8), v=v.to(FP8), scale=1.0, deterministic=deterministic)
    )
    others = 8000 * math.exp(-14)
    # Half a last place of an fp8 probability is worth 8 of the bfloat16 output.
    require_values(results, roundings=8, out=64 * others / (1 + others))


def with_terms_that_cancel(arguments):
    """The first and the last term of each q . k are 2^16 and -2^16. Unused keys stay NaN."""
    q, k = arguments["q"].float(), arguments["k"].float()
    q[..., 0] = q[..., -1] = 256
    k[..., 0], k[..., -1] = k[..., 0] * 0 + 256, -256
    return arguments | dict(q=q.to(FP8), k=k.to(FP8))


@over(
    [
        ALL_FP8,
        ALL_FP8.but(d=40, causal=True, descale=None, scale=-0.1),
        ALL_FP8.but(d=256, window=(90, 5), sinks=True),
        ALL_FP8.but(b=5, q_side="packed", k_side="gaps", causal=True),
        ALL_FP8.but(b=5, sq=200, sk=400, k_side="used", page=16, causal=True),
        ALL_FP8.but(d=64, outer=2, mask="qk", bias="hqk", layout="bhsd"),
        ALL_FP8.but(d=64, crowded=True, mask="bqk", pattern="blocks"),
        ALL_FP8.but(sq=20, sk=3000, deterministic=True),
    ]
)
def test_large_terms_that_cancel(case, device):
    arguments = with_terms_that_cancel(case.arguments(device))
    require(dict(out=rapt.attention(**arguments)), accuracy.expect(for_reference(arguments), None))


@over(
    [ALL_FP8.but(b=5, h=16, hk=8, sq=700, causal=True)],
    [{}, dict(window=(90, 0), sk=900), dict(dv=64), dict(q_side="packed", k_side="gaps")],
)
def test_large_terms_in_some_heads_of_many(case, gpu):
    """Each CTA of both kernels meets work tiles that are the other kernel's."""
    arguments = case.arguments(gpu)
    for name, large in with_terms_that_cancel(arguments).items():
        if name in ("q", "k"):
            x = arguments[name].float()
            heads = torch.arange(x.shape[-2], device=gpu) * case.hk // x.shape[-2] % 3 == 1
            arguments[name] = torch.where(heads[:, None], large.float(), x).to(FP8)
    require(dict(out=rapt.attention(**arguments)), accuracy.expect(for_reference(arguments), None))


def test_large_terms_that_cancel_under_a_function_that_magnifies_them(device):
    arguments = with_terms_that_cancel(ALL_FP8.but(descale=None).arguments(device))
    out = rapt.attention(**arguments | dict(scale=2**-16), score_mod=lambda s, *_: s * 2**12)
    require(dict(out=out), accuracy.expect(for_reference(arguments | dict(scale=2**-4)), None))


def check_at_each_bound(q, k, device, bounds=(6, 12, 24, 44, 85)):
    """For rows of q and k, and random values. Each of `bounds` is the largest |q| |k| * scale."""
    v = torch.randn(k.shape, generator=torch.Generator().manual_seed(1))
    arguments = {name: x[None, :, None].to(device, FP8) for name, x in dict(q=q, k=k, v=v).items()}
    for bound in bounds:
        arguments["scale"] = bound / float(q.norm(dim=1).max() * k.norm(dim=1).max())
        out = rapt.attention(**arguments, deterministic=True)
        require(dict(out=out), accuracy.expect(arguments, None))


def normal_rows(d):
    return torch.randn(512, d, generator=torch.Generator().manual_seed(d)).split([128, 384])


@pytest.mark.parametrize("place", ["ends", "spread", "first"])
@pytest.mark.parametrize("small", [(7, 4.5), (72, 0.4375), (0.4375, 72)], ids=["both", "k", "q"])
@pytest.mark.parametrize(("d", "count"), [(64, 16), (128, 64), (256, 96)])
def test_small_terms_of_one_sign(d, count, small, place, device):
    """Beside `count` large terms, which cancel unless they come first, the MMAs cut most of each
    small one. The sign of those differs between keys. Two columns of noise vary the scores."""
    columns = torch.arange(d)
    is_large = dict(
        ends=(columns + count // 2) % d < count, spread=columns * count % d < count
    ).get(place, columns < count)
    noise_q, noise_k = normal_rows(d)
    q = torch.where(is_large, 104.0, small[0]).repeat(len(noise_q), 1)
    k = torch.where(is_large, 72.0, small[1] * noise_k[:, :1].sign())
    if place != "first":
        k[:, is_large & (columns >= d // 2)] *= -1
    noisy = columns[~is_large][-2:]
    q[:, noisy], k[:, noisy] = (8 * count**0.5 * x[:, noisy] for x in (noise_q, noise_k))
    check_at_each_bound(q, k, device)


UNCENTRED = dict(
    relu=lambda q, k: (q.relu(), k.relu()),
    absolute=lambda q, k: (q.abs(), k.abs()),
    offsets=lambda q, k: (q + 3 * q[0], k + 3 * q[0]),
    outliers=lambda q, k: (x.abs() + 20 * (torch.arange(x.shape[1]) % 50 == 1) for x in (q, k)),
    alike=lambda q, k: (q, q.repeat(3, 1) + 0.3 * k),
)


@pytest.mark.parametrize("kind", UNCENTRED)
@pytest.mark.parametrize("d", [64, 128, 256])
def test_data_whose_terms_are_mostly_positive(d, kind, device):
    check_at_each_bound(*UNCENTRED[kind](*normal_rows(d)), device)


def redone_heads(arguments):
    """Each [sequence, head] whose output is the same as when a huge last query has all redone."""
    plan_of(arguments)
    huge = arguments["q"].float()
    huge[:, -1] = 448
    same = rapt.attention(**arguments) == rapt.attention(**arguments | dict(q=huge.to(FP8)))
    return (same[:, :-64].float().mean((1, 3)) > 0.98).nonzero().tolist()


@pytest.mark.parametrize("fills_range", [False, True])
@over([ALL_FP8.but(d=d, sq=1000, descale=None) for d in (64, 128, 256)])
def test_ordinary_data_keeps_to_fp8_gemms(case, fills_range, gpu):
    arguments = case.arguments(gpu)
    q, k = (2 if case.d <= 128 else 1) * arguments["q"].float(), arguments["k"].float()
    by = [x.abs().max() / 448 if fills_range else x.new_ones(()) for x in (q, k)]
    arguments |= dict(q=(q / by[0]).to(FP8), k=(k / by[1]).to(FP8), descale=(*by, None))
    assert redone_heads(arguments) == []


@pytest.mark.parametrize("name", ["q", "k"])
@over([ALL_FP8.but(d=96, sq=300, sk=704, deterministic=True)], [{}, dict(page=16)])
def test_one_large_element_affects_only_its_own_sequence_and_key_head(name, case, gpu):
    arguments = with_lengths(case, [704, 700], gpu)
    before = rapt.attention(**arguments)
    for row, column in [(0, 0), (131, 50), (299 if name == "q" else 699, 95)]:
        x = arguments[name].float()
        place = (1, row)
        if name == "k" and case.page:
            place = (int(arguments["page_table"][1, row // case.page]), row % case.page)
        x[(*place, -1, column)] = -448
        changed = arguments | {name: x.to(FP8)}
        assert redone_heads(changed) == [[1, 2], [1, 3]]
        after = rapt.attention(**changed)
        assert torch.equal(after[0], before[0])
        assert torch.equal(after[1, :, :2], before[1, :, :2])


def test_a_graph_chooses_its_gemms_at_each_replay(gpu):
    ordinary = ALL_FP8.arguments(gpu)
    calls = [with_terms_that_cancel(ordinary), ordinary]
    expected = [rapt.attention(**arguments) for arguments in calls]
    held = {name: ordinary[name].clone() for name in "qk"}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = rapt.attention(**ordinary | held)
    for arguments, result in zip(calls, expected, strict=True):
        for name, x in held.items():
            x.copy_(arguments[name])
        graph.replay()
        assert torch.equal(out, result)


def test_autocast_leaves_fp8_alone(device):
    arguments = CACHE.arguments(device)
    with torch.autocast(device.type, BF16):
        results = run(arguments | dict(q=arguments["q"].float()))
    require_same(results, run(arguments))
