"""`rapt.append_kv` writes the right slots, and nothing else."""

import itertools
import math

import pytest
import torch
from cases import BF16, FP8, FP16, FP32, integers, require_values, restrided

import rapt
from rapt import reference


def offsets(counts, device):
    return integers([0, *itertools.accumulate(counts)], device)


def normal(device, dtype, *shape):
    return torch.randn(shape).to(device, dtype)


def call(device, lengths, counts, *, dtype=BF16, cache=None, page=None, d=64, dv=None, packed=True):
    """Arguments that append `counts` tokens to caches that hold `lengths` of 64 rows or so."""
    batch, pages = len(lengths), math.ceil(64 / (page or 64))
    rows = (sum(counts),) if packed else (batch, counts[0])
    slots = (batch * pages + 1, page) if page else (batch, 64)
    made = dict(seqlens_k=integers(lengths, device))
    for name, size in dict(k=d, v=dv or d).items():
        made[name] = normal(device, dtype, *rows, 3, size)
        made[f"{name}_cache"] = normal(device, cache or dtype, *slots, 3, size)
    if packed:
        made["cu_seqlens"] = offsets(counts, device)
    if page:
        made["page_table"] = torch.randperm(slots[0])[1:].view(batch, pages).to(device)
    return made


def rotary(device, pairs, dtype=FP32, positions=80):
    angles = torch.rand(positions, pairs) * 2 * math.pi
    return dict(
        rotary_cos=angles.cos().to(device, dtype), rotary_sin=angles.sin().to(device, dtype)
    )


def expected_results(arguments, bad=()):
    """What the call must leave, in float64 on the CPU. The queries of `bad` are NaN."""
    get = arguments.get

    def wide(name):
        return arguments[name].cpu().double()

    def rows(x, offsets_name, b):
        return x[b] if get(offsets_name) is None else x[slice(*get(offsets_name)[b : b + 2])]

    def turned(x, b, advance=True):
        if get("rotary_cos") is None:
            return x
        first = int(get("rotary_positions", get("seqlens_k"))[b])
        positions = first + torch.arange(len(x)) * advance
        cos, sin = wide("rotary_cos")[positions], wide("rotary_sin")[positions]
        return reference.rotate(x, cos[:, None], sin[:, None], get("rotary_interleaved", False))

    results = dict(k_cache=wide("k_cache"), v_cache=wide("v_cache"), lengths=wide("seqlens_k"))
    if "q" in arguments:
        results["q"] = wide("q") * math.nan
    batch, size = len(results["lengths"]), results["k_cache"].shape[1]
    results["lengths"][list(bad)] = -1
    for b in set(range(batch)) - set(bad):
        new = dict(
            k=turned(rows(wide("k"), "cu_seqlens", b), b), v=rows(wide("v"), "cu_seqlens", b)
        )
        slots = int(results["lengths"][b]) + torch.arange(len(new["k"]))
        results["lengths"][b] += len(slots)
        page = b if get("page_table") is None else get("page_table").cpu()[b, slots // size]
        for (name, x), descale in zip(new.items(), get("descale", (None,) * 2)[-2:], strict=True):
            if descale is not None and get("k").dtype != FP8:
                x = x / descale.cpu().expand(batch, 3)[b, :, None]
            limit = torch.finfo(get("k_cache").dtype).max
            results[f"{name}_cache"][page, slots % size] = x.clamp(-limit, limit)
        if "q" in arguments:
            q = turned(rows(wide("q"), "cu_seqlens_q", b), b, get("queries_advance", True))
            rows(results["q"], "cu_seqlens_q", b).copy_(q)
    return results


def check_append(arguments, bad=()):
    """Every element is the right value rounded once, give or take float32's arithmetic."""
    if bad and arguments["k"].device.type == "cpu":
        caches = [arguments[name].clone() for name in ("k_cache", "v_cache")]
        with pytest.raises(rapt.BadLengthsError, match=f"sequence {bad[0]}"):
            rapt.append_kv(**arguments)
        after = [arguments["k_cache"], arguments["v_cache"]]
        torch.testing.assert_close(after, caches, rtol=0, atol=0, equal_nan=True)
        return
    expected = expected_results(arguments, bad)
    before = arguments["seqlens_k"].clone()
    returned = rapt.append_kv(**arguments)
    lengths, q = returned if "q" in arguments else (returned, None)
    assert lengths.tolist() == expected.pop("lengths").tolist()
    assert torch.equal(arguments["seqlens_k"], before)
    computed = "rotary_cos" in arguments or "descale" in arguments
    for name, value in expected.items():
        actual = q if name == "q" else arguments[name]
        slack = 2**-21 * (value.abs() + 8) * computed
        low, high = ((value + x).float().to(actual.dtype).double() for x in (-slack, slack))
        actual = actual.cpu().double()
        wrong = ~(((low <= actual) & (actual <= high)) | value.isnan())
        assert not wrong.any(), f"{name}: {int(wrong.sum())} wrong from {wrong.nonzero()[0]}"
    if bad:
        assert q is None or q[list(bad)].isnan().all()
        with pytest.raises(rapt.BadLengthsError, match="append_kv"):
            rapt.check_errors()
    rapt.check_errors()


@pytest.mark.sanitize
@pytest.mark.parametrize("page", [None, 1, 7, 16])
@pytest.mark.parametrize("counts", [[1] * 4, [5] * 4, [0, 40, 1, 2]], ids=str)
def test_slots(page, counts, device):
    check_append(call(device, [0, 15, 59, 32], counts, page=page, packed=len(set(counts)) > 1))


@pytest.mark.parametrize(("d", "dv"), [(128, 64), (37, 5)])
@pytest.mark.parametrize(
    ("dtype", "cache"),
    [(FP16, FP16), (FP32, FP32), (FP8, FP8), (BF16, FP8), (FP16, FP8), (FP32, FP8)],
    ids=str,
)
def test_types_and_head_sizes(dtype, cache, d, dv, device):
    arguments = call(device, [3, 20], [9, 1], dtype=dtype, cache=cache, page=16, d=d, dv=dv)
    arguments["seqlens_k"] = arguments["seqlens_k"].long()
    check_append(arguments)
    if cache == FP8:
        scales = torch.rand(2, 3, device=device) / 100 + 0.001  # Some values pass 448.
        check_append(arguments | dict(descale=(None, scales, scales[0, 0])))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_value_rounds_as_in_pytorch(dtype, device):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 64, 8, 128)
    caches = [torch.empty(x.shape, dtype=FP8, device=device) for _ in "kv"]
    rapt.append_kv(*caches, *[x.to(device)] * 2, seqlens_k=integers([0], device))
    expected = x.float().clamp(-448, 448).to(FP8).float()
    torch.testing.assert_close(caches[0].cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dtype", "cache", "table", "pairs"),
    [(BF16, BF16, BF16, 32), (BF16, FP8, FP32, 8), (FP16, FP16, FP16, 3), (FP8, FP8, FP32, 16)],
    ids=str,
)
def test_rotary(interleaved, dtype, cache, table, pairs, device):
    arguments = call(device, [0, 15, 59], [7, 0, 2], dtype=dtype, cache=cache, page=7)
    arguments |= rotary(device, pairs, table) | dict(rotary_interleaved=interleaved)
    check_append(arguments)
    check_append(arguments | dict(q=normal(device, dtype, 3, 4, 6, 64), queries_advance=False))
    arguments |= dict(q=normal(device, dtype, 45, 6, 64), cu_seqlens_q=offsets([3, 2, 40], device))
    check_append(arguments | dict(rotary_positions=integers([70, 1, 40], device)))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), (0, 2, 3, 1)], ids=str)
def test_strides(order, device):
    arguments = call(device, [3, 20], [9, 9], page=16, packed=False) | rotary(device, 16)
    for name in ("k_cache", "v"):
        arguments[name] = restrided(arguments[name], order)
    arguments["page_table"] = arguments["page_table"].mT.contiguous().mT
    check_append(arguments)
    check_append(arguments | dict(k=normal(device, BF16, 2, 9, 3, 65)[..., 1:]))


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.usefixtures("much_memory")
def test_slots_beyond_32_bits(paged, device):
    storage = torch.empty(4 * 2**30 + 2**20, dtype=BF16, device=device)
    k_cache, v_cache = (
        storage.as_strided((5, 2, 64), (2**30, 64, 1), start).zero_() for start in (0, 128)
    )
    new = normal(device, BF16, 1, 1, 2, 64)
    table = dict(page_table=integers([[0, 1, 2, 3, 4]], device)) if paged else {}
    caches = [x[:, None] if paged else x[None] for x in (k_cache, v_cache)]
    for slot in (2, 4):
        rapt.append_kv(*caches, new, -new, seqlens_k=integers([slot], device), **table)
    expected = new[0] * integers([0, 0, 1, 0, 1], device)[:, None, None]
    require_values(dict(k=k_cache, v=v_cache), roundings=0, k=expected, v=-expected)


def test_many_sequences_and_one_long_one(device):
    cache = torch.zeros(70000, 2, 1, 8, dtype=BF16, device=device)
    new, lengths = normal(device, BF16, 70000, 1, 1, 8), torch.arange(70000, device=device) % 2
    assert torch.equal(rapt.append_kv(cache, cache + 0, new, new, seqlens_k=lengths), lengths + 1)
    assert torch.equal(cache[torch.arange(70000, device=device), lengths], new[:, 0])

    cache, new = cache.view(4, 35000, 1, 8), new[:35002, 0]
    packing = dict(seqlens_k=lengths[:4] * 0, cu_seqlens=offsets([1, 35000, 0, 1], device))
    rapt.append_kv(cache, cache + 0, new, new, **packing)
    assert torch.equal(cache[1], new[1:-1])


@pytest.mark.sanitize
@pytest.mark.parametrize("page", [None, 16])
def test_a_sequence_that_does_not_fit_is_not_written(page, device):
    check_append(call(device, [63, 62, -1, 2**31 - 1], [2] * 4, page=page), bad=[0, 2, 3])
    check_append(call(device, [64, 65], [0, 0], page=page), bad=[1])


@pytest.mark.sanitize
@pytest.mark.parametrize("wrong", [-1, 193, 2**32])
def test_a_bad_page_stops_its_whole_sequence(wrong, device):
    arguments = call(device, [5, 5, 5], [50, 50, 50], page=1)
    arguments["page_table"][0, 54] = wrong
    arguments["page_table"][1, [4, 55]] = wrong  # It writes to neither.
    check_append(arguments, bad=[0])


@pytest.mark.parametrize(("given", "bad"), [([0, 9, 4], [1]), ([0, 4, 11], [1]), ([-1, 4, 9], [0])])
def test_bad_offsets(given, bad, device):
    check_append(call(device, [0, 0], [5, 5]) | dict(cu_seqlens=integers(given, device)), bad)


def test_positions_past_the_rotary_tables(device):
    arguments = call(device, [28, 29, 27], [2, 2, 1]) | rotary(device, 8, positions=30)
    check_append(arguments, bad=[1])
    check_append(arguments | dict(q=normal(device, BF16, 3, 3, 3, 64)), bad=[0, 1])
    check_append(arguments | dict(rotary_positions=integers([0, 0, -1], device)), bad=[2])


def test_nothing_to_append(device):
    check_append(call(device, [3, 64], [0, 0], packed=False))
    check_append(call(device, [], [4], packed=False))


@pytest.mark.parametrize("cache", [BF16, FP8, FP32], ids=str)
def test_autocast_follows_the_cache(cache, device):
    arguments = call(device, [3], [2], dtype=FP32 if cache == FP32 else BF16, cache=cache)
    with torch.autocast(device.type, BF16):
        rapt.append_kv(**arguments | dict(k=arguments["k"].float()))
    assert torch.equal(arguments["k_cache"][0, 3:5].float(), arguments["k"].to(cache).float())


def test_a_backward_pass_notices_that_its_keys_were_overwritten(device):
    arguments = call(device, [3], [1])
    q = normal(device, BF16, 1, 1, 3, 64).requires_grad_()
    out = rapt.attention(q, arguments["k_cache"], arguments["v_cache"])
    rapt.append_kv(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_slips_raise_and_write_nothing(device, subtests):
    arguments = call(device, [3, 20], [4, 4], packed=False)
    k, cache, lengths = (arguments[name] for name in ("k", "k_cache", "seqlens_k"))
    tables, before = rotary(device, 8), cache.clone()
    slips = [
        (ValueError, dict(k=k[0]), r"k has shape \(4, 3, 64\).*cu_seqlens"),
        (ValueError, dict(k=k[None]), r"k has shape \(1, 2, 4, 3, 64\)"),
        (ValueError, dict(v=k[:, :3]), r"v has shape \(2, 3, 3, 64\)"),
        (ValueError, dict(k_cache=cache[:1]), r"k_cache has shape \(1, .*must be \(2, "),
        (ValueError, dict(v_cache=cache[..., :32]), r"v_cache has shape \(2, 64, 3, 32\)"),
        (ValueError, dict(k_cache=cache[:1].expand_as(cache)), "k_cache.*no stride may be 0"),
        (ValueError, dict(seqlens_k=lengths[:1]), r"seqlens_k has shape \(1,\)"),
        (ValueError, dict(page_table=lengths), r"page_table has shape \(2,\)"),
        (ValueError, dict(q=k), "rotary_cos is missing"),
        (ValueError, dict(rotary_cos=tables["rotary_cos"]), "rotary_sin is missing"),
        (ValueError, rotary(device, 33), r"rotary_cos has shape \(80, 33\).*32"),
        (ValueError, tables | dict(q=k[:1]), r"q has a batch of shape \(1,\)"),
        (ValueError, tables | dict(q=k[..., :32]), "q has head size 32"),
        (ValueError, dict(k=k.clone().requires_grad_()), "k requires a gradient.*no_grad"),
        (TypeError, dict(k=k.half(), v=k.half()), "k has dtype float16.*k_cache has bfloat16"),
        (TypeError, dict(v_cache=cache.to(FP8)), "v_cache has dtype float8_e4m3"),
        (TypeError, dict(seqlens_k=3), "seqlens_k must be a tensor"),
        (TypeError, dict(descale=(lengths.float(),) * 2), "descale is given.*bfloat16"),
        (TypeError, dict(descale=0.5), "descale must be a tuple"),
    ]
    for error, changes, message in slips:
        with subtests.test(message), pytest.raises(error, match=message):
            rapt.append_kv(**arguments | changes)
    assert torch.equal(cache, before)
