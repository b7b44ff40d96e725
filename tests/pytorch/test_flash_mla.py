"""The stand-in for FlashMLA, against a formula that takes one query at a time."""

import contextlib

import pytest
import torch
from support import assert_near, integers

from rapt.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

HEADS, PAGES, PAGE = 16, 6, 16
SLOTS = PAGES * PAGE


def normal(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def sinks(device):
    values = torch.randn(HEADS, device=device) + 3
    values[0], values[1] = torch.inf, -torch.inf
    return values


def formula(q, keys, scale, sink=None):
    """The output, greatest score and LSE of one (H, D) query over (n, D) keys."""
    if not len(keys):
        ones = q.new_ones(len(q))
        return (
            q.new_zeros(len(q), 512).double(),
            -torch.inf * ones.double(),
            torch.inf * ones.double(),
        )
    scores = scale * q.double() @ keys.double().T
    lse = scores.logsumexp(1)
    share = 1 if sink is None else 1 / (1 + (sink - lse).exp())[:, None]
    return share * (scores.softmax(1) @ keys[:, :512].double()), scores.amax(1), lse


def stacked(rows, *shape):
    return [torch.stack(x).unflatten(0, shape) for x in zip(*rows, strict=True)]


def assert_results(out, statistics, expected_out, expected_statistics):
    assert_near(out, expected_out)
    for x, y in zip(statistics, expected_statistics, strict=True):
        assert x.is_contiguous()
        torch.testing.assert_close(x, y.float(), rtol=0, atol=2**-7)


def draw_lists(device, *shape):
    """With repeats, entries that name no slot, and a first list of only those."""
    lists = torch.randint(-9, SLOTS + 9, shape, dtype=torch.int32, device=device)
    lists[0, 0] = torch.where(lists[0, 0] > 40, 2**31 - 1, -1)
    return lists


def chosen(keys, entries, length):
    return keys[[x for x in entries.tolist()[:length] if 0 <= x < len(keys)]]


@contextlib.contextmanager
def never_waiting(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("causal", [False, True])
def test_dense_decoding(causal, device):
    q, cache = normal(device, 3, 2, HEADS, 576), normal(device, PAGES, PAGE, 1, 576)
    table, lengths = integers(device, 4, 1, 5, 0, 2, 3).view(3, 2), (21, 0, 1)
    sink, cache_seqlens = sinks(device) if causal else None, integers(device, *lengths)
    metadata = get_mla_metadata(cache_seqlens, 2 * HEADS, 1)
    with never_waiting(device):
        out, lse = flash_mla_with_kvcache(
            q, cache, table, cache_seqlens, 512, *metadata, causal=causal, attn_sink=sink
        )
    rows = [
        formula(
            q[b, i], cache[table[b]].flatten(0, 2)[: max(n - causal * (1 - i), 0)], 1 / 24, sink
        )
        for b, n in enumerate(lengths)
        for i in range(2)
    ]
    expected, _, expected_lse = stacked(rows, 3, 2)
    assert_results(out, [lse], expected, [expected_lse.mT])


@pytest.mark.parametrize("extras", [False, True])
def test_sparse_prefill(extras, device):
    q, kv = normal(device, 5, HEADS, 576), normal(device, SLOTS, 1, 576)
    lists, lengths = draw_lists(device, 5, 1, 40), (40, 0, 7, 99, 33) if extras else [40] * 5
    sink, topk_length = (sinks(device), integers(device, *lengths)) if extras else (None, None)
    with never_waiting(device):
        out, *statistics = flash_mla_sparse_fwd(q, kv, lists, 0.05, 512, sink, topk_length)
    rows = [formula(q[i], chosen(kv[:, 0], lists[i, 0], lengths[i]), 0.05, sink) for i in range(5)]
    expected, *expected_statistics = stacked(rows, 5)
    assert_results(out, statistics, expected, expected_statistics)


def make_cache(layout, device):
    """A cache whose pages have gaps unless it is "plain", and the (slots, D) keys that it holds."""
    if layout in ("plain", "gaps"):
        cache = normal(device, PAGES, PAGE + (layout == "gaps"), 1, 576)[:, :PAGE]
        return cache, cache.flatten(0, 2)
    groups, group = (4, 128) if layout == "V3.2" else (7, 64)
    narrow = (4 * torch.randn(PAGES, PAGE, groups * group, device=device)).to(torch.float8_e4m3fn)
    rotary = normal(device, PAGES, PAGE, 64)
    if layout == "V3.2":
        scales = torch.rand(PAGES, PAGE, groups, device=device) / 2
        pages = torch.cat([x.view(torch.uint8) for x in (narrow, scales, rotary)], 2).flatten(1)
    else:
        exponents = torch.randint(-4, 0, (PAGES, PAGE, 8), device=device)
        scales = exponents[..., :groups].float().exp2()
        tokens = torch.cat([x.view(torch.uint8) for x in (narrow, rotary)], 2)
        pages = torch.cat([tokens.flatten(1), (exponents + 127).byte().flatten(1)], 1)
    cache = torch.nn.functional.pad(pages, (0, 64))[:, :-64].unflatten(1, (PAGE, 1, -1))
    wide = (narrow.float() * scales.repeat_interleave(group, 2)).bfloat16()
    return cache.view(torch.float8_e4m3fn), torch.cat([wide, rotary], 2).flatten(0, 1)


@pytest.mark.parametrize(
    ("layout", "extra"),
    [("plain", True), ("gaps", False), ("V3.2", False), ("V3.2", True), ("V4", True)],
)
def test_sparse_decoding(layout, extra, device):
    (cache, keys), (more_cache, more_keys) = (make_cache(layout, device) for _ in range(2))
    q, sink = normal(device, 3, 2, HEADS, keys.shape[1]), sinks(device) if extra else None
    lists, more_lists = (draw_lists(device, 3, 2, 40) for _ in range(2))
    lengths, more_lengths = ((40, 0, 11), (17, 25, 0)) if extra else ([40] * 3, [0] * 3)
    more = (more_cache, more_lists, integers(device, *lengths), integers(device, *more_lengths))
    with never_waiting(device):
        out, lse = flash_mla_with_kvcache(
            *(q, cache, None, None, 512, *get_mla_metadata(), 0.05, False, "V" in layout),
            *(lists, sink, *(more if extra else ())),
        )

    def row(b, i):
        first = chosen(keys, lists[b, i], lengths[b])
        second = chosen(more_keys, more_lists[b, i], more_lengths[b])
        return formula(q[b, i], torch.cat([first, second]), 0.05, sink)

    expected, _, expected_lse = stacked([row(b, i) for b in range(3) for i in range(2)], 3, 2)
    assert_results(out, [lse], expected, [expected_lse.mT])


def test_only_the_listed_tokens_of_an_fp8_cache_are_read():
    page, keys = make_cache("V3.2", "cpu")
    cache = page[:1].expand(2**26, -1, -1, -1)  # It would take terabytes in bfloat16.
    page.view(torch.uint8)[0, 0] = 255  # NaN.
    q, lists = normal("cpu", 1, 1, HEADS, 576), torch.tensor([[[2**29 + 3, -1, 5]]])
    options = dict(is_fp8_kvcache=True, indices=lists)
    out, _ = flash_mla_with_kvcache(q, cache, None, None, 512, None, **options)
    assert_near(out[0, 0], formula(q[0, 0], keys[[3, 5]], 1 / 24)[0])


@pytest.mark.parametrize("is_fp8", [False, True])
def test_an_extra_cache_may_be_empty(is_fp8):
    cache, _ = make_cache("V3.2" if is_fp8 else "plain", "cpu")
    q, lists = normal("cpu", 1, 2, HEADS, 576), draw_lists("cpu", 1, 2, 8)
    arguments = (q, cache, None, None, 512, None, None, None, False, is_fp8, lists, None)
    expected = flash_mla_with_kvcache(*arguments)
    for extra in ((cache[:0], lists), (cache, lists[..., :0])):
        torch.testing.assert_close(flash_mla_with_kvcache(*arguments, *extra), expected)


LISTS = torch.zeros(1, 1, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("causal", dict(indices=LISTS, causal=True)),
        ("indices", dict(indices=LISTS[0])),
        ("indices", dict(indices=LISTS.float())),
        ("topk_length", dict(topk_length=LISTS[0, 0, :1])),
        ("topk_length", dict(indices=LISTS, topk_length=LISTS[0, 0])),
        ("extra_indices_in_kvcache", dict(extra_indices_in_kvcache=LISTS)),
        ("extra_k_cache", dict(indices=LISTS, extra_indices_in_kvcache=LISTS)),
        ("is_fp8_kvcache", dict(is_fp8_kvcache=True)),
        ("k_cache", dict(indices=LISTS, is_fp8_kvcache=True)),
        ("k_cache", dict(indices=LISTS, k_cache=torch.zeros(1, 4, 1, 656, dtype=torch.uint8))),
        ("block_table", dict(block_table=None)),
        ("head_dim_v", dict(head_dim_v=600)),
        ("attn_sink", dict(attn_sink=torch.zeros(1))),
    ],
)
def test_what_cannot_be_applied_raises(name, options):
    arguments = dict(q=normal("cpu", 1, 1, 2, 576), k_cache=normal("cpu", 1, 4, 1, 576))
    arguments |= dict(block_table=LISTS[0, :, :1], cache_seqlens=integers("cpu", 3), head_dim_v=512)
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=f"^{name}"):
        flash_mla_with_kvcache(**arguments | options, tile_scheduler_metadata=None)
