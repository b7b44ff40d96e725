"""Decode and chunked prefill over contiguous and paged caches."""

import math

import pytest
import torch
from cases import (
    BF16,
    FP8,
    FP16,
    FP32,
    Case,
    check,
    check_case,
    for_reference,
    integers,
    over,
    paged,
    require,
    require_same,
    require_values,
    restrided,
    run,
    with_lengths,
)

import rapt
from rapt import accuracy, reference

DECODE = Case(b=5, h=8, hk=2, sq=1, sk=700, d=128, k_side="used", inference=True)
CHUNK = DECODE.but(b=3, h=4, sq=150, causal=True)
MIXED = CHUNK.but(b=7, q_side="packed")  # Its lengths include 0, 1 and 150.
STEPS = [DECODE, CHUNK, MIXED]


@over(STEPS, [dict(page=page) for page in (None, 1, 3, 16, 100, 256, 700)])
def test_page_sizes(case, device):
    check_case(case, device)


@pytest.mark.sanitize
@over([DECODE, MIXED], [dict(page=5), dict(page=16, cache_dtype=FP8, descale="bh")])
def test_small_caches(case, device):
    check_case(case.but(sk=200), device)


@over(
    [
        DECODE.but(b=1, sk=9000),
        DECODE.but(b=2, sk=5000, k_side="fixed"),
        DECODE.but(b=150, sk=130),
        DECODE.but(h=2),
        DECODE.but(h=14),
        DECODE.but(h=71, hk=1, d=64),
        DECODE.but(sq=3, causal=True),
        DECODE.but(sq=9, causal=True, q_side="used"),
        DECODE.but(sq=4, causal=True, q_side="gaps", index_dtype=torch.int64),
        DECODE.but(outer=2, b=3, layout="bhsd"),
    ],
    [{}, dict(page=16)],
)
def test_batches_and_groups(case, device):
    check_case(case, device)


@over(
    [DECODE, MIXED],
    [
        dict(d=8, dtype=FP16),
        dict(d=37, dv=20),
        dict(d=72, dtype=FP16),
        dict(d=192, dv=128),
        dict(d=256),
        dict(d=576, dv=512, hk=1, sk=200),
        dict(d=64, dtype=FP32),
    ],
)
def test_head_sizes_and_types(case, device):
    check_case(case.but(page=16), device)


@over(
    [DECODE.but(sq=2), MIXED],
    [
        dict(causal=False, window=(90, 5), q_offset="each", softcap=4.0, scale=-0.2),
        dict(window=(130, None), alibi="bh", sinks=True),
        dict(mask="bhqk", bias="hk", bias2="bqk"),
        dict(mask="bk", pattern="padding", dropout_p=0.3),
    ],
)
@pytest.mark.parametrize("cache", [{}, dict(page=7), dict(page=64, cache_dtype=FP8)], ids=str)
def test_score_options(case, cache, device):
    check_case(case.but(**cache), device)


def joined(k, v):
    return torch.stack([k, v], 1).unbind(1)


def stored(*order):
    return lambda k, v: (restrided(k, order), restrided(v, order))


CACHE_VIEWS = {
    "keys beside values": joined,
    "heads first": stored(0, 2, 1, 3),
    "slots first": stored(1, 0, 2, 3),
    "transposed": stored(0, 2, 3, 1),
    "unlike each other": lambda k, v: (restrided(k, (2, 0, 1, 3)), v),
    "misaligned": lambda *kv: [torch.cat([x[..., :1], x], -1)[..., 1:] for x in kv],
}


@over([DECODE, CHUNK], [{}, dict(page=16), dict(page=16, cache_dtype=FP8)])
def test_cache_strides(case, device, subtests):
    arguments = case.but(sk=200).arguments(device)
    expected = accuracy.expect(for_reference(arguments), None)
    k, v = (arguments[name] for name in "kv")
    bits = torch.uint8 if k.dtype == FP8 else k.dtype
    for name, view in CACHE_VIEWS.items():
        caches = (x.view(k.dtype) for x in view(k.view(bits), v.view(bits)))
        with subtests.test(name):
            require(run(arguments | dict(zip("kv", caches, strict=True))), expected)


@over([DECODE, CHUNK], [dict(page=16)])
def test_a_strided_table_whose_sequences_share_pages(case, device):
    arguments = with_lengths(case, [300, 300, 300], device)
    table = arguments["page_table"]
    table[1:, :10] = table[0, :10]
    check(arguments | dict(page_table=table.mT.contiguous().mT))
    check(arguments | dict(page_table=table[:1].expand(3, -1)))


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@over([DECODE, CHUNK], [{}, dict(page=16), dict(page=128), dict(page=16, cache_dtype=FP8)])
def test_unused_slots_are_never_read(garbage, case, device):
    lengths = [1, 65, 200]
    arguments = with_lengths(case.but(sk=256, page=case.page or 256), lengths, device)
    if not case.page:
        table = arguments.pop("page_table")
        arguments |= {name: reference.gather_pages(arguments[name], table) for name in "kv"}

    def with_unused(value):
        caches = {name: arguments[name].float().nan_to_num(value) for name in "kv"}
        return arguments | {name: x.to(arguments["k"].dtype) for name, x in caches.items()}

    require_same(run(with_unused(garbage)), check(with_unused(0)))
    rapt.check_errors()


@over([DECODE, CHUNK], [dict(page=16), dict(page=1)])
@pytest.mark.usefixtures("much_memory")
def test_pages_beyond_32_bits(case, device):
    arguments = with_lengths(case.but(sk=3 * case.page), [3 * case.page], device)
    storage = torch.empty(4 * 2**30 + 2**20, dtype=BF16, device=device)
    far = {}
    for place, name in enumerate("kv"):
        x = arguments[name]
        far[name] = storage.as_strided(x.shape, (2**30, *x.stride()[1:]), place * 2**19).copy_(x)
    require(run(arguments | far), accuracy.expect(for_reference(arguments), None))


@over([DECODE, CHUNK], [dict(page=16)])
def test_empty_caches(case, device):
    arguments = with_lengths(case, [0, 0], device)
    no_pool = {name: arguments[name][:0] for name in "kv"}
    for changes in ({}, no_pool, dict(page_table=arguments["page_table"][:, :0])):
        require_values(run(arguments | changes), out=0, lse=-math.inf)
    nobody = {name: arguments[name][:0] for name in ("q", "seqlens_k", "page_table")}
    assert run(arguments | nobody)["out"].shape == nobody["q"].shape
    rapt.check_errors()


@over([DECODE.but(h=4, hk=1)], [{}, dict(page=16)])
def test_a_longest_query_of_one_does_not_mean_that_all_have_one(case, device):
    arguments = with_lengths(case, [40, 700, 9], device)
    check(arguments | dict(q=arguments["q"][:2, 0], cu_seqlens_q=integers([0, 1, 1, 2], device)))


def test_70000_requests(device):
    values = torch.randn(70000, 1, 1, 16).to(device, BF16)
    table = torch.randperm(70000, device=device)[:, None]
    out = rapt.attention(values.expand(-1, -1, 2, -1), values, values, page_table=table)
    require_values(dict(out=out), roundings=0, out=values[table[:, 0]])


@over([DECODE.but(b=1, sk=5000, k_side="fixed")], [{}, dict(page=20)])
def test_only_the_last_key_is_visible(case, device):
    arguments = case.but(page=None).arguments(device)
    last = arguments["v"][:, -1:].repeat_interleave(case.h // case.hk, 2)
    arguments["mask"] = (torch.arange(5000, device=device) == 4999).view(1, 1, 1, -1)
    results = run(paged(arguments, case.page) if case.page else arguments)
    require_values(results, roundings=0, out=last)


@over(
    [DECODE.but(d=64, hk=1), DECODE.but(d=64, hk=1, sq=40, causal=True)],
    [{}, dict(page=16), dict(page=16, cache_dtype=FP8)],
)
def test_a_request_does_not_depend_on_its_batch_or_capacity(case, device):
    request = with_lengths(case.but(sk=4096, deterministic=True), [3000], device)

    def served(batch, capacity, packed=False):
        lengths = torch.randint(1, 3000, (batch,), device=device)
        lengths[-1] = 3000
        q = torch.cat([torch.ones_like(request["q"])] * (batch - 1) + [request["q"]])
        arguments = dict(request, q=q, seqlens_k=lengths)
        if case.page:
            table = request["page_table"].expand(batch, -1)
            more = (capacity - 4096) // case.page
            arguments["page_table"] = torch.nn.functional.pad(table, (0, more), value=-1)
        else:
            for name in "kv":
                x = torch.nn.functional.pad(request[name], (0, 0, 0, 0, 0, capacity - 4096))
                arguments[name] = x.expand(batch, -1, -1, -1)
        if not packed:
            return {name: x[-1] for name, x in run(arguments).items()}
        # The other requests are prefills.
        arguments["q"] = torch.cat([q.new_ones(300 * (batch - 1), *q.shape[2:]), q[-1]])
        offsets = [*range(0, 300 * batch, 300), len(arguments["q"])]
        results = run(arguments | dict(cu_seqlens_q=integers(offsets, device)))
        return dict(out=results["out"][-case.sq :], lse=results["lse"][:, -case.sq :])

    alone = served(1, 4096)
    require_same(served(64 if case.sq == 1 else 9, 4096), alone)
    require_same(served(1, 65536), alone)
    require_same(served(3, 4096, packed=True), served(1, 4096, packed=True))


@over(STEPS, [{}, dict(page=16), dict(page=16, cache_dtype=FP8)])
def test_one_graph_serves_new_lengths_and_pages(case, gpu):
    def arguments_for(lengths, offsets):
        arguments = with_lengths(case.but(q_side="fixed"), [700, 700], gpu)
        arguments["seqlens_k"] = integers(lengths, gpu)
        if case.q_side == "packed":
            arguments |= dict(q=arguments["q"].flatten(0, 1), cu_seqlens_q=integers(offsets, gpu))
        return arguments

    arguments = arguments_for([5, 9], [0, 1, 2])
    run(arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(arguments)
    for lengths, offsets in [([700, 1], [0, 299, 300]), ([0, 333], [0, 0, 40])]:
        later = arguments_for(lengths, offsets)
        for name in later.keys() & {"seqlens_k", "cu_seqlens_q"}:
            arguments[name].copy_(later[name])
        if case.page:
            arguments["page_table"].copy_(arguments["page_table"].flip(0))
        graph.replay()
        require(results, accuracy.expect(for_reference(arguments), None))
    rapt.check_errors()
