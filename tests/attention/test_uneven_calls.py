"""Calls whose work is lopsided, each of which has a path of its own on a GPU."""

import itertools
import math

import pytest
import torch
from cases import (
    FP8,
    FP16,
    FP32,
    Case,
    check,
    check_case,
    check_uneven,
    for_reference,
    integers,
    over,
    plan_of,
    random_dout,
    require,
    require_same,
    run,
    with_lengths,
)

import rapt
from rapt import accuracy

SPLIT = "split-KV of the sequences"
CHUNK = Case(h=4, hk=2, d=128, sq=70, sk=9008, causal=True, inference=True)
DECODE = Case(b=3, h=8, hk=2, d=128, sq=1, sk=3000, inference=True)


def with_packed_queries(arguments, lengths):
    q = torch.cat([x[:length] for x, length in zip(arguments["q"], lengths, strict=True)])
    offsets = integers([0, *itertools.accumulate(lengths)], q.device)
    return arguments | dict(q=q, cu_seqlens_q=offsets)


def part(results, sequences):
    return {name: x[sequences] for name, x in results.items()}


# Split-KV of a varlen batch.


@over(
    [
        CHUNK,
        CHUNK.but(page=16, sinks=True),
        CHUNK.but(page=16, cache_dtype=FP8, descale="bh"),
        CHUNK.but(d=64, h=3, hk=1, dtype=FP16, mask="bk", inference=False),
    ]
)
def test_a_few_long_sequences_are_split(case, gpu):
    for lengths in ([300, 9000, 0, 2500, 1025], [9008], [40, 70]):
        arguments = with_lengths(case, lengths, gpu)
        assert SPLIT in plan_of(arguments)
        check(arguments)
    rapt.check_errors()


@pytest.mark.parametrize("requests", [9, 300])
def test_a_long_prefill_among_single_queries_is_split(requests, gpu):
    keys = [4200, *(1 + 37 * i % 500 for i in range(requests - 2)), 3000]
    case = CHUNK.but(h=2, hk=1, d=64, sk=4208, page=16)
    arguments = with_lengths(case, keys[:1] + keys[-1:], gpu)
    arguments["page_table"] = arguments["page_table"][[0] * (requests - 1) + [1]]
    arguments["seqlens_k"] = integers(keys, gpu)
    arguments["q"] = torch.randn(requests, 70, 2, 64, device=gpu, dtype=torch.bfloat16)
    arguments = with_packed_queries(arguments, [64, *[1] * (requests - 2), 70])
    plan = plan_of(arguments)
    assert "decode" in plan
    assert SPLIT in plan
    check(arguments)


def test_a_graph_splits_by_the_lengths_of_each_replay(gpu):
    arguments = with_lengths(CHUNK, [100, 100, 100], gpu)
    assert SPLIT in plan_of(arguments)
    run(arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(arguments)
    for lengths in ([9000, 5, 4000], [70, 80, 90], [1, 9008, 9008]):
        arguments["seqlens_k"].copy_(torch.tensor(lengths))
        graph.replay()
        require(results, accuracy.expect(for_reference(arguments), None))


def test_a_bad_length_beside_a_sequence_that_is_split(gpu):
    arguments = with_lengths(CHUNK, [9000, 100], gpu)
    expected = accuracy.expect(for_reference(arguments), None)
    arguments["seqlens_k"][1] = 10_000
    results = run(arguments)
    with pytest.raises(rapt.BadLengthsError):
        rapt.check_errors()
    assert results["out"][1].isnan().all()
    for name, x in results.items():
        x[1] = expected[name].value[1]
    require(results, expected)


# Deterministic mode.


@over([DECODE, DECODE.but(dtype=FP32)], [dict(sq=16, sk=5000, causal=True, deterministic=True)])
def test_several_queries_do_not_depend_on_their_batch(case, gpu):
    queries, keys = [8, 1, 16, 0, 5, 4], [5000, 3000, 1500, 10, 900, 4100]
    arguments = with_lengths(case, keys, gpu)
    arguments["seqlens_q"] = integers(queries, gpu)
    assert rapt.explain(**arguments).count("by each sequence's own length") == 2
    together = check(arguments)["out"]
    for sequence in (0, 1, 2):
        rows = dict(q=queries[sequence], k=keys[sequence], v=keys[sequence])
        alone = {name: arguments[name][sequence, None, :count] for name, count in rows.items()}
        alone |= dict(causal=True, deterministic=True)
        require_same(dict(out=run(alone)["out"][0]), dict(out=together[sequence, : rows["q"]]))


@over([Case(h=32, hk=1, d=128, causal=True), Case(h=27, hk=1)], [dict(b=3, deterministic=True)])
def test_a_large_group_is_split_in_deterministic_backward(case, gpu):
    arguments = case.but(sq=700).arguments(gpu)
    assert "queries split" in rapt.explain(**arguments)
    dout = random_dout(arguments)
    first = check(arguments, dout)
    for _ in range(10):
        require_same(run(arguments, dout), first)
    alone = arguments | {name: arguments[name][-1:].detach().requires_grad_() for name in "qkv"}
    require_same(run(alone, dout[-1:]), part(first, slice(-1, None)))


# float32.


@over(
    [DECODE.but(dtype=FP32)],
    [
        dict(b=1, sk=9000),
        dict(sq=16, causal=True, k_side="used", q_side="used", sinks=True),
        dict(h=2, d=37, dv=100, k_side="used", page=7),
        dict(sq=2, d=256, dv=24, mask="bk", pattern="padding", bias="hqk", dropout_p=0.2),
        dict(h=2, d=64, sq=50, sk=90, softcap=4.0, alibi="h"),
    ],
)
def test_float32_is_read_as_it_is(case, device):
    if device.type == "cuda":
        plan = rapt.explain(**case.arguments(device))
        assert "float32 FMAs" in plan
        assert "to_hi_lo" not in plan
    check_case(case, device)


def test_short_float32_sequences_get_small_tiles(gpu):
    arguments = Case(dtype=FP32, b=300, h=3, sq=32, sk=150, d=32).arguments(gpu)
    assert "forward: tiles of 64 queries" in plan_of(arguments)
    check(arguments)


def test_zeros_in_the_values_do_not_select_the_wide_range_scheme(gpu):
    """The scheme is chosen for the whole call, and shows in the bits of the other sequence."""
    arguments = Case(dtype=FP32, b=2).arguments(gpu)
    dense = run(arguments)["out"][0]
    arguments["v"].detach()[1].relu_()
    results = check(arguments)
    assert torch.equal(results["out"][0], dense)


def test_small_elements_that_meet_the_only_nonzero_ones(device):
    """Each key is zero wherever the queries of its parity are large, and sees only those."""
    arguments = Case(dtype=FP32, mask="qk").arguments(device)
    parity = torch.arange(333, device=device) % 2
    few = (torch.arange(64, device=device) // 8 == parity[:, None])[:, None]
    arguments["q"].detach().mul_(torch.where(few, 2.0**-30, 1))
    arguments["k"].detach().mul_(torch.where(few, 2.0**30, 0))
    arguments["mask"][0, 0] = parity[:, None] == parity
    check(arguments, dout=None)


# The rest.


@over([DECODE.but(mask="bk"), DECODE.but(mask="bk", dtype=FP32)], [dict(k_side="fixed")])
def test_decoding_skips_the_tiles_that_a_mask_hides(case, device):
    arguments = case.arguments(device)
    keys = torch.arange(case.sk, device=device)
    visible = [keys < 513, keys // 64 % 3 == 1, keys < 0]
    arguments["mask"] = torch.stack(visible)[:, None, None]
    check(arguments)


@over([Case(FP8, b=2, h=4, hk=2, d=72, causal=True)], [dict(descale="bh"), dict(sq=150)])
def test_fp8_with_an_lse_is_widened(case, gpu):
    arguments = case.arguments(gpu)
    widened = "q, k and v are" if case.sq > 256 else "q is"
    assert f"{widened} widened to bfloat16" in plan_of(arguments)
    check(arguments)


def test_one_long_sequence_among_many_tiny_ones(gpu):
    lengths = [*[8] * 100, 1500, *[8] * 100, 40, 0, 130]
    arguments = Case(sq=sum(lengths), causal=True).arguments(gpu)
    arguments |= {name: arguments[name].detach()[0].requires_grad_() for name in "qkv"}
    offsets = integers([0, *itertools.accumulate(lengths)], gpu)
    arguments |= dict(cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    plan = plan_of(arguments)
    assert "short backward" in plan
    assert "\nbackward: tiles of 64 queries x 128 keys" in plan
    check_uneven(arguments, random_dout(arguments))


def test_a_pool_with_odd_rows_may_hold_far_more_than_is_used(device):
    arguments = with_lengths(DECODE.but(d=37, dv=20, page=16), [700, 0, 33], device)
    expected = accuracy.expect(for_reference(arguments), None)
    for name in "kv":
        arguments[name] = torch.nn.functional.pad(arguments[name], [0] * 7 + [500], value=math.nan)
    require(run(arguments), expected)
